// The c10d backend "simccl", whose streams and Works behave as ProcessGroupNCCL's or HCCL's.
//
// No values pass between ranks: each gets the result that it would if its peers had its own inputs.
#include "backend.h"

#include "device.h"
#include "operators.h"

#include <c10/core/StreamGuard.h>

namespace sim
{
namespace
{

using Tensors = std::vector<at::Tensor>;
using WorkRef = c10::intrusive_ptr<c10d::Work>;
using c10d::OpType;

class Work final : public c10d::Work
{
  public:
    Work(int rank, OpType type, uint64_t number, c10::Stream stream, TaskRef task, Tensors results)
        : c10d::Work(rank, type), seq(number), device(stream.device()), transfer(std::move(task)),
          outputs(std::move(results))
    {
        // The future is complete at once. Its events order a consumer's stream after the transfer.
        c10::StreamGuard guard(stream);
        future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                          std::vector{device});
        future->markCompleted(outputs);
        counters.works_alive++;
    }

    ~Work() override
    {
        counters.works_alive--;
    }

    bool isCompleted() override
    {
        forbid_in_capture("a query");
        counters.event_queries++;
        return is_complete(transfer);
    }

    void synchronize() override
    {
        launch_wait(key_of(current_stream(device.index())), transfer);
    }

    bool wait(std::chrono::milliseconds timeout) override
    {
        synchronize();
        if (opType_ == OpType::BARRIER && settings.hccl) {
            wait_for_device(device.index(), counters.work_syncs);
        } else if (opType_ == OpType::BARRIER) {
            wait_for_stream(key_of(current_stream(device.index())), counters.work_syncs);
        } else if (timeout != kNoTimeout && !settings.hccl) {
            int64_t deadline_ns = now_ns() + std::chrono::nanoseconds(timeout).count();
            TORCH_CHECK(wait_for_task(transfer, counters.work_syncs, deadline_ns),
                        "simccl: the wait for collective ", seq, " timed out");
        }
        return true;
    }

    bool isSuccess() const override
    {
        return true;
    }
    Tensors result() override
    {
        return outputs;
    }
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override
    {
        return future;
    }
    uint64_t getSequencenumber() const override
    {
        return seq;
    }

  private:
    const uint64_t seq;
    const c10::Device device;
    const TaskRef transfer;
    const Tensors outputs;
    c10::intrusive_ptr<c10::ivalue::Future> future;
};

size_t bytes_of(const Tensors &tensors)
{
    size_t bytes = 0;
    for (const at::Tensor &tensor : tensors)
        bytes += tensor.nbytes();
    return bytes;
}

class Backend final : public c10d::Backend
{
  public:
    Backend(std::shared_ptr<Group> shared, int rank, int size)
        : c10d::Backend(rank, size), group(std::move(shared))
    {
        group->communicator->start();
    }

    ~Backend() override
    {
        group->communicator->stop();
    }
    void shutdown() override
    {
        group->communicator->stop();
    }
    void abort() override
    {
        group->communicator->stop();
    }
    const std::string getBackendName() const override
    {
        return "simccl";
    }
    void setSequenceNumberForGroup() override
    {
    }
    uint64_t getSequenceNumberForGroup() override
    {
        return collective_seq;
    }

    WorkRef broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) override
    {
        return collective(OpType::BROADCAST, tensors, bytes_of(tensors), options.asyncOp);
    }

    WorkRef allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) override
    {
        for (const at::Tensor &tensor : tensors)
            reduce_values(tensor, options.reduceOp);
        return collective(OpType::ALLREDUCE, tensors, 2 * bytes_of(tensors), options.asyncOp);
    }

    WorkRef allreduce_coalesced(Tensors &tensors,
                                const c10d::AllreduceCoalescedOptions &options) override
    {
        return allreduce(tensors, options);
    }

    WorkRef reduce(Tensors &tensors, const c10d::ReduceOptions &options) override
    {
        if (rank_ == options.rootRank)
            reduce_values(tensors.at(0), options.reduceOp);
        return collective(OpType::REDUCE, tensors, bytes_of(tensors), options.asyncOp);
    }

    WorkRef allgather(std::vector<Tensors> &outputs, Tensors &inputs,
                      const c10d::AllgatherOptions &options) override
    {
        for (const at::Tensor &output : outputs.at(0))
            copy_values(output, inputs.at(0));
        return collective(OpType::ALLGATHER, outputs[0], bytes_of(outputs[0]), options.asyncOp);
    }

    WorkRef _allgather_base(at::Tensor &output, at::Tensor &input,
                            const c10d::AllgatherOptions &options) override
    {
        gather_values(output, input);
        return collective(OpType::_ALLGATHER_BASE, {output}, output.nbytes(), options.asyncOp);
    }

    WorkRef allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::AllgatherOptions &options) override
    {
        for (size_t at = 0; at < outputs.size(); at++)
            gather_values(outputs[at], inputs.at(at));
        return collective(OpType::COALESCED, outputs, bytes_of(outputs), options.asyncOp);
    }

    WorkRef scatter(Tensors &outputs, std::vector<Tensors> &inputs,
                    const c10d::ScatterOptions &options) override
    {
        if (rank_ == options.rootRank)
            copy_values(outputs.at(0), inputs.at(0).at(rank_));
        return collective(OpType::SCATTER, outputs, size_ * bytes_of(outputs), options.asyncOp);
    }

    WorkRef reduce_scatter(Tensors &outputs, std::vector<Tensors> &inputs,
                           const c10d::ReduceScatterOptions &options) override
    {
        copy_values(outputs.at(0), inputs.at(0).at(rank_));
        reduce_values(outputs[0], options.reduceOp);
        return collective(OpType::REDUCE_SCATTER, outputs, bytes_of(inputs[0]), options.asyncOp);
    }

    WorkRef _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                 const c10d::ReduceScatterOptions &options) override
    {
        scatter_values(output, input, options.reduceOp);
        return collective(OpType::_REDUCE_SCATTER_BASE, {output}, input.nbytes(), options.asyncOp);
    }

    WorkRef reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::ReduceScatterOptions &options) override
    {
        for (size_t at = 0; at < outputs.size(); at++)
            scatter_values(outputs[at], inputs.at(at), options.reduceOp);
        return collective(OpType::COALESCED, outputs, bytes_of(inputs), options.asyncOp);
    }

    WorkRef alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &,
                          std::vector<int64_t> &, const c10d::AllToAllOptions &options) override
    {
        copy_values(output, input);
        return collective(OpType::ALLTOALL_BASE, {output}, input.nbytes(), options.asyncOp);
    }

    WorkRef barrier(const c10d::BarrierOptions &options) override
    {
        int device = options.device_ids.empty() ? -1 : options.device_ids[0];
        at::Tensor token = at::empty({1}, at::TensorOptions(c10::Device(DEVICE_TYPE, device)));
        WorkRef work = collective(OpType::BARRIER, {token}, 0, options.asyncOp);
        if (!work)
            wait_for_stream(key_of(current_stream(device)), counters.work_syncs);
        return work;
    }

    WorkRef send(Tensors &tensors, int receiver, int) override
    {
        auto channel = group->communicator->peer_channel(rank_, receiver);
        return launch(OpType::SEND, ++p2p_seq, channel, tensors, bytes_of(tensors), true);
    }

    WorkRef recv(Tensors &tensors, int sender, int) override
    {
        auto channel = group->communicator->peer_channel(sender, rank_);
        return launch(OpType::RECV, ++p2p_seq, channel, tensors, bytes_of(tensors), true);
    }

  private:
    static void copy_values(const at::Tensor &output, const at::Tensor &input)
    {
        if (output.numel() == input.numel())
            host_view(output).copy_(host_view(input).reshape(output.sizes()).clone());
    }

    void reduce_values(const at::Tensor &tensor, const c10d::ReduceOp &op) const
    {
        if (op.op_ == c10d::ReduceOp::SUM && tensor.scalar_type() != at::kBool)
            host_view(tensor).mul_(size_);
    }

    void gather_values(const at::Tensor &output, const at::Tensor &input) const
    {
        TORCH_CHECK(output.numel() == size_ * input.numel(), "simccl: the output has a wrong size");
        copy_values(output, host_view(input).flatten().repeat({size_}));
    }

    void scatter_values(const at::Tensor &output, const at::Tensor &input,
                        const c10d::ReduceOp &op) const
    {
        TORCH_CHECK(input.numel() == size_ * output.numel(), "simccl: the input has a wrong size");
        copy_values(output, host_view(input).reshape({size_, output.numel()})[rank_]);
        reduce_values(output, op);
    }

    WorkRef collective(OpType type, const Tensors &outputs, size_t bytes, bool is_async)
    {
        auto channel = group->communicator->collective_channel();
        return launch(type, ++collective_seq, channel, outputs, bytes, is_async);
    }

    c10::Stream own_stream(Channel *channel, c10::DeviceIndex device)
    {
        std::lock_guard lock(mutex);
        auto found = streams.find({channel, device});
        if (found == streams.end())
            found = streams.emplace(std::pair(channel, device), new_stream(device)).first;
        return found->second;
    }

    WorkRef launch(OpType type, uint64_t seq, const std::shared_ptr<Channel> &channel,
                   const Tensors &outputs, size_t bytes, bool is_async)
    {
        TORCH_CHECK(outputs.at(0).is_privateuseone(), "simccl: tensors must be on the sim device");
        c10::Stream stream = current_stream(outputs[0].device().index());
        bool has_work = is_async || settings.hccl;
        if (has_work && !is_capturing(key_of(stream))) {
            TaskRef inputs_ready = launch_marker(key_of(stream));
            stream = own_stream(channel.get(), stream.device_index());
            launch_wait(key_of(stream), inputs_ready);
        }
        double length_ns = settings.link_latency_us * 1e3 + bytes * settings.link_ns_per_byte;
        TaskRef transfer = launch_transfer(key_of(stream), channel, length_ns * group->link_scale);
        counters.collectives++;
        if (!transfer->is_captured)
            group->communicator->watch(transfer, seq);
        if (!has_work)
            return nullptr;
        return c10::make_intrusive<Work>(rank_, type, seq, stream, transfer, outputs);
    }

    const std::shared_ptr<Group> group;
    std::atomic<uint64_t> collective_seq = 0, p2p_seq = 0;
    std::mutex mutex; // guards `streams`
    std::map<std::pair<Channel *, c10::DeviceIndex>, c10::Stream> streams;
};

} // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(std::shared_ptr<Group> group, int rank, int size)
{
    return c10::make_intrusive<Backend>(std::move(group), rank, size);
}

} // namespace sim
