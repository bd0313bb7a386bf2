// The simulated device's time: streams of tasks, whose ends are calculated and not slept for.
//
// A task's end is known as soon as all that it depends on is known, which is mostly long before it
// comes. It is complete once the monotonic clock, which all ranks share, has passed that end.
// Every function may be called from any thread. Errors are std::runtime_error.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace sim
{

constexpr int64_t NEVER = INT64_MAX;

// controls.py describes these, and gives the defaults.
// clang-format off
#define SIM_SETTINGS(X) \
    X(scale) X(ns_per_flop) X(small_kernel_us) X(jitter) X(link_scale) X(link_latency_us) \
    X(link_ns_per_byte) X(spin) X(queue_depth) X(hccl) X(slow_elapsed_time) X(fail_events_after) \
    X(clock_offset_s) X(drift_ppm)
#define SIM_COUNTERS(X) \
    X(device_syncs) X(stream_syncs) X(event_syncs) X(item_syncs) X(copy_syncs) X(work_syncs) \
    X(elapsed_time_syncs) X(queue_waits) X(events_created) X(events_alive) X(events_recorded) \
    X(timing_events_recorded) X(event_queries) X(stream_queries) X(elapsed_times) \
    X(event_errors) X(works_alive) X(collectives) X(capture_violations) X(kernels) X(kernel_ns)
// clang-format on

using Counter = std::atomic<int64_t>;

#define X(name) std::atomic<double> name;
inline struct Settings {
    SIM_SETTINGS(X)
} settings;
#undef X

#define X(name) Counter name;
inline struct Counters {
    SIM_COUNTERS(X)
} counters;
#undef X

struct StreamKey {
    int device;
    int64_t id;
    auto operator<=>(const StreamKey &) const = default;
};

struct Task;
using TaskRef = std::shared_ptr<Task>;

// Where the members of a communicator meet. Its methods are called with the timeline locked.
struct Channel {
    virtual ~Channel() = default;
    // Tells the peers that this member has begun its next transfer.
    virtual void arrive(int64_t start_ns, int64_t length_ns) = 0;
    // When that transfer ends, or NEVER while a member is missing.
    virtual int64_t end_ns() = 0;

    TaskRef last; // a communicator runs one transfer at a time, whatever their streams
};

struct Task {
    int64_t length_ns = 0;
    int64_t launch_ns = 0;
    std::atomic<int64_t> end_ns = NEVER;
    TaskRef awaited;
    std::shared_ptr<Channel> channel;
    bool has_arrived = false;
    bool is_captured = false;
};

// What a capture has collected. Each function launches one task on the stream that it is given.
using Graph = std::vector<std::function<void(StreamKey)>>;

int64_t now_ns();
// What the device's own clock shows at a time of the host's.
int64_t device_clock_ns(int64_t host_ns);
void seed_jitter(uint64_t seed);

// These four wait for a slot if the queue is bounded. An infinite kernel never ends.
void launch_kernel(StreamKey stream, double unscaled_ns);
TaskRef launch_transfer(StreamKey stream, std::shared_ptr<Channel> channel, double length_ns);
TaskRef launch_marker(StreamKey stream);
void launch_wait(StreamKey stream, TaskRef awaited);

// To be called when a peer has arrived in a channel.
void advance();

bool is_complete(const TaskRef &task);
bool is_idle(StreamKey stream);
// Null if nothing has been launched on the stream.
TaskRef last_task(StreamKey stream);

// Host waits. Each adds one to `kind`, and fails during a capture.
bool wait_for_task(const TaskRef &task, Counter &kind, int64_t deadline_ns = NEVER);
void wait_for_stream(StreamKey stream, Counter &kind);
void wait_for_device(int device, Counter &kind);

void begin_capture(StreamKey stream);
// Fails if a forbidden call was made since begin_capture().
Graph end_capture();
bool is_capturing(StreamKey stream);
// Fails, and spoils the capture, if any thread is capturing: CUDA's global mode.
void forbid_in_capture(const char *call);

} // namespace sim
