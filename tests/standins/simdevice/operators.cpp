// The device's operators. Each computes its values at once on the CPU, and launches a kernel that
// is only time.
#include "operators.h"

#include "device.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <set>

namespace sim
{
namespace
{

// The fallback's copies to the CPU and back are no part of what is simulated.
thread_local bool is_in_fallback;

StreamKey stream_for(const at::Tensor &tensor)
{
    return key_of(current_stream(tensor.device().index()));
}

double small_kernel_ns()
{
    return settings.small_kernel_us * 1e3;
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> type,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format)
{
    c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_generic(size, device_allocator(),
                                     c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                     c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<at::ScalarType> type, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>)
{
    c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_strided_generic(size, stride, device_allocator(),
                                             c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                             c10::dtype_or_default(type));
}

const at::Tensor &resize(const at::Tensor &self, c10::IntArrayRef size,
                         std::optional<at::MemoryFormat> format)
{
    if (self.sizes() != size)
        self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    if (format)
        self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
    size_t bytes = at::detail::computeStorageNbytes(size, self.strides(), self.itemsize(),
                                                    self.storage_offset());
    if (bytes > self.storage().nbytes())
        resize_storage(self.storage(), bytes);
    return self;
}

// As with CUDA, a copy between the host and the device waits for the stream unless told not to.
at::Tensor copy_from(const at::Tensor &from, const at::Tensor &to, bool non_blocking)
{
    host_view(to).copy_(host_view(from));
    if (is_in_fallback)
        return to;
    StreamKey stream = stream_for(to.is_cpu() ? from : to);
    launch_kernel(stream, small_kernel_ns());
    if (!non_blocking && (from.is_cpu() || to.is_cpu()))
        wait_for_stream(stream, counters.copy_syncs);
    return to;
}

at::Tensor copy_from_and_resize(const at::Tensor &from, const at::Tensor &to)
{
    to.resize_(from.sizes());
    return copy_from(from, to, false);
}

at::Scalar local_scalar_dense(const at::Tensor &self)
{
    if (!is_in_fallback)
        wait_for_stream(stream_for(self), counters.item_syncs);
    return host_view(self).item();
}

void record_stream(at::Tensor &, at::Stream)
{
}

// For operators that only change a tensor's description, and so do not mind where its memory is.
void run_cpu_kernel(const c10::OperatorHandle &op, torch::jit::Stack *stack)
{
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

double flops_of(const std::string &name, c10::ArrayRef<c10::IValue> arguments)
{
    // The place of the left matrix among the arguments. The right one follows it.
    static const std::map<std::string, int> products = {
        {"aten::mm", 0}, {"aten::bmm", 0}, {"aten::addmm", 1}, {"aten::baddbmm", 1}};
    auto product = products.find(name);
    if (product == products.end())
        return 0;
    const at::Tensor &left = arguments[product->second].toTensor();
    const at::Tensor &right = arguments[product->second + 1].toTensor();
    return 2.0 * left.numel() * right.size(-1);
}

StreamKey stream_among(c10::ArrayRef<c10::IValue> arguments)
{
    for (const c10::IValue &argument : arguments) {
        if (argument.isTensor() && argument.toTensor().is_privateuseone())
            return stream_for(argument.toTensor());
    }
    return key_of(current_stream());
}

void fallback(const c10::OperatorHandle &op, torch::jit::Stack *stack)
{
    // The host needs their results, or the sizes of them.
    static const std::set<std::string> blocking = {"aten::nonzero", "aten::masked_select",
                                                   "aten::equal", "aten::_unique2"};
    if (is_in_fallback)
        return at::native::cpu_fallback(op, stack);

    const std::string &name = op.schema().name();
    auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    StreamKey stream = stream_among(arguments);
    double length_ns = small_kernel_ns() + flops_of(name, arguments) * settings.ns_per_flop;
    {
        is_in_fallback = true;
        auto leave = c10::make_scope_exit([] { is_in_fallback = false; });
        at::native::cpu_fallback(op, stack);
    }
    launch_kernel(stream, length_ns);
    if (blocking.contains(name))
        wait_for_stream(stream, counters.copy_syncs);
}

} // namespace

at::Tensor host_view(const at::Tensor &tensor)
{
    if (tensor.is_cpu())
        return tensor;
    return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                         at::TensorOptions(tensor.dtype()));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library)
{
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
    library.impl("resize_", resize);
    library.impl("_copy_from", copy_from);
    library.impl("_copy_from_and_resize", copy_from_and_resize);
    library.impl("_local_scalar_dense", local_scalar_dense);
    library.impl("record_stream", record_stream);
    for (const char *name :
         {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
          "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor",
          "is_set_to"})
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_cpu_kernel>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library)
{
    library.fallback(torch::CppFunction::makeFromBoxedFunction<fallback>());
}

} // namespace sim
