// Gives PyTorch the device: its streams, its events and its memory.
#include "device.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>
#include <mutex>

namespace sim
{
namespace
{

constexpr int POOL_STREAMS = 32;

thread_local c10::DeviceIndex current_device;
thread_local c10::StreamId current_stream_ids[DEVICE_COUNT];

c10::DeviceIndex checked_index(c10::DeviceIndex device)
{
    TORCH_CHECK(device < DEVICE_COUNT, "sim: there is no device ", int(device));
    return device < 0 ? current_device : device;
}

c10::Stream stream_of(c10::DeviceIndex device, c10::StreamId id)
{
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(DEVICE_TYPE, checked_index(device)), id);
}

struct Event {
    bool has_timing;
    int device;
    std::atomic<TaskRef> marker;
};

// Only timing events fail, so that PyTorch's own use of events goes on.
void fail_if_due(bool has_timing)
{
    double calls_left = settings.fail_events_after;
    if (!has_timing || calls_left < 0)
        return;
    if (calls_left > 0) {
        settings.fail_events_after = calls_left - 1;
        return;
    }
    counters.event_errors++;
    TORCH_CHECK(false, "sim: unspecified failure of an event");
}

TaskRef marker_to_read(void *handle, const char *call)
{
    auto *event = static_cast<Event *>(handle);
    forbid_in_capture(call);
    fail_if_due(event->has_timing);
    TaskRef marker = event->marker;
    TORCH_CHECK(!marker->is_captured, "sim: ", call, " of an event that was recorded in a capture");
    return marker;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override
    {
        return DEVICE_TYPE;
    }
    c10::DeviceIndex deviceCount() const noexcept override
    {
        return DEVICE_COUNT;
    }
    c10::Device getDevice() const override
    {
        return {DEVICE_TYPE, current_device};
    }
    void setDevice(c10::Device device) const override
    {
        current_device = checked_index(device.index());
    }

    void uncheckedSetDevice(c10::Device device) const noexcept override
    {
        if (device.has_index())
            current_device = device.index();
    }

    c10::Device exchangeDevice(c10::Device device) const override
    {
        c10::Device previous = getDevice();
        setDevice(device);
        return previous;
    }

    c10::Stream getStream(c10::Device device) const override
    {
        return current_stream(device.index());
    }
    c10::Stream getDefaultStream(c10::Device device) const override
    {
        return stream_of(device.index(), 0);
    }
    c10::Stream getNewStream(c10::Device device, int) const override
    {
        return new_stream(device.index());
    }

    c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override
    {
        static std::atomic<unsigned> turn;
        return stream_of(device.index(), 1 + turn++ % POOL_STREAMS);
    }

    c10::Stream exchangeStream(c10::Stream stream) const override
    {
        c10::Stream previous = current_stream(stream.device_index());
        current_stream_ids[previous.device_index()] = stream.id();
        return previous;
    }

    bool queryStream(const c10::Stream &stream) const override
    {
        forbid_in_capture("a query");
        counters.stream_queries++;
        return is_idle(key_of(stream));
    }

    bool isStreamCapturing(const c10::Stream &stream) const override
    {
        return is_capturing(key_of(stream));
    }
    void synchronizeStream(const c10::Stream &stream) const override
    {
        wait_for_stream(key_of(stream), counters.stream_syncs);
    }
    void synchronizeDevice(c10::DeviceIndex device) const override
    {
        wait_for_device(checked_index(device), counters.device_syncs);
    }

    void record(void **handle, const c10::Stream &stream, c10::DeviceIndex device,
                c10::EventFlag flag) const override
    {
        TORCH_CHECK(device == -1 || device == stream.device_index(), "sim: an event of device ",
                    int(device), " cannot be recorded on device ", int(stream.device_index()));
        bool has_timing = flag == c10::EventFlag::BACKEND_DEFAULT;
        fail_if_due(has_timing);
        TaskRef marker = launch_marker(key_of(stream));
        if (!*handle) {
            *handle = new Event{has_timing, stream.device_index(), {}};
            counters.events_created++;
            counters.events_alive++;
        }
        static_cast<Event *>(*handle)->marker = marker;
        counters.events_recorded++;
        counters.timing_events_recorded += has_timing;
        counters.capture_violations += marker->is_captured;
    }

    void destroyEvent(void *handle, c10::DeviceIndex) const noexcept override
    {
        counters.events_alive -= handle != nullptr;
        delete static_cast<Event *>(handle);
    }

    void block(void *handle, const c10::Stream &stream) const override
    {
        launch_wait(key_of(stream), static_cast<Event *>(handle)->marker);
    }

    bool queryEvent(void *handle) const override
    {
        counters.event_queries++;
        return is_complete(marker_to_read(handle, "a query"));
    }

    void synchronizeEvent(void *handle) const override
    {
        wait_for_task(marker_to_read(handle, "a synchronization"), counters.event_syncs);
    }

    // c10::Event has already queried both events, and raised if one is incomplete.
    double elapsedTime(void *first, void *second, c10::DeviceIndex) const override
    {
        counters.elapsed_times++;
        TaskRef start = marker_to_read(first, "a timing"), end = marker_to_read(second, "a timing");
        int device = static_cast<Event *>(first)->device;
        TORCH_CHECK(device == static_cast<Event *>(second)->device,
                    "sim: the events are of different devices");
        if (settings.slow_elapsed_time)
            wait_for_device(device, counters.elapsed_time_syncs);
        TORCH_CHECK(is_complete(start) && is_complete(end), "sim: an event is not complete");
        // The vendors give milliseconds as a 32-bit float.
        return float((device_clock_ns(end->end_ns) - device_clock_ns(start->end_ns)) / 1e6);
    }
};

// The memory is zeroed, so that what a collective does not fill is still finite.
struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override
    {
        void *data = bytes ? calloc(1, bytes) : nullptr;
        TORCH_CHECK(data || !bytes, "sim: out of memory");
        return {data, data, free, c10::Device(DEVICE_TYPE, current_device)};
    }

    c10::DeleterFnPtr raw_deleter() const override
    {
        return free;
    }
    void copy_data(void *to, const void *from, size_t bytes) const override
    {
        default_copy_data(to, from, bytes);
    }
};

struct Hooks final : at::PrivateUse1HooksInterface {
    bool isBuilt() const override
    {
        return true;
    }
    bool isAvailable() const override
    {
        return true;
    }
    bool hasPrimaryContext(c10::DeviceIndex) const override
    {
        return true;
    }
    c10::DeviceIndex deviceCount() const override
    {
        return DEVICE_COUNT;
    }
    c10::DeviceIndex getCurrentDevice() const override
    {
        return current_device;
    }
    c10::Allocator *getPinnedMemoryAllocator() const override
    {
        return c10::GetCPUAllocator();
    }
    void resizePrivateUse1Bytes(const c10::Storage &storage, size_t bytes) const override
    {
        resize_storage(storage, bytes);
    }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

[[maybe_unused]] const bool is_registered = [] {
    c10::SetAllocator(DEVICE_TYPE, device_allocator());
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    return true;
}();

} // namespace

c10::Stream current_stream(c10::DeviceIndex device)
{
    return stream_of(device, current_stream_ids[checked_index(device)]);
}

c10::Stream new_stream(c10::DeviceIndex device)
{
    static std::atomic<c10::StreamId> last_id = POOL_STREAMS;
    return stream_of(device, ++last_id);
}

StreamKey key_of(const c10::Stream &stream)
{
    return {checked_index(stream.device_index()), stream.id()};
}

c10::Allocator *device_allocator()
{
    static auto *allocator = new Allocator;
    return allocator;
}

void resize_storage(const c10::Storage &storage, size_t bytes)
{
    c10::DataPtr data = device_allocator()->allocate(bytes);
    data.unsafe_set_device(storage.device());
    if (size_t kept = std::min(bytes, storage.nbytes()))
        memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
}

} // namespace sim
