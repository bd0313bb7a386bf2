#include "timeline.h"

#include <chrono>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <random>
#include <sched.h>
#include <stdexcept>
#include <utility>

namespace sim
{
namespace
{

struct Queue {
    std::deque<TaskRef> unresolved; // tasks whose ends are not known yet
    std::deque<TaskRef> in_flight;  // tasks that may not be complete yet
    int64_t resolved_until_ns = 0;
};

struct Timeline {
    std::mutex mutex; // guards the other members, and all of a task but its end
    std::condition_variable resolved;
    std::map<StreamKey, Queue> queues;
    std::mt19937_64 random;
    std::optional<StreamKey> capturing;
    std::string spoiled_by;
    Graph graph;
};

// Never freed, as threads may still use it while the process exits.
Timeline &timeline = *new Timeline;

int64_t jittered(double length_ns)
{
    if (std::isinf(length_ns))
        return NEVER;
    double factor = 1 + settings.jitter * std::uniform_real_distribution<>(-1, 1)(timeline.random);
    return std::llround(length_ns * factor);
}

int64_t end_of(Task &task, int64_t previous_end_ns)
{
    int64_t start_ns = std::max(task.launch_ns, previous_end_ns);
    if (task.awaited)
        start_ns = std::max(start_ns, task.awaited->end_ns.load());
    if (start_ns == NEVER || task.length_ns == NEVER)
        return NEVER;
    if (!task.channel)
        return start_ns + task.length_ns;
    if (!std::exchange(task.has_arrived, true))
        task.channel->arrive(start_ns, task.length_ns);
    return task.channel->end_ns();
}

bool resolve_queue(Queue &queue)
{
    bool has_moved = false;
    while (!queue.unresolved.empty()) {
        Task &task = *queue.unresolved.front();
        int64_t end_ns = end_of(task, queue.resolved_until_ns);
        if (end_ns == NEVER)
            break;
        task.end_ns = queue.resolved_until_ns = end_ns;
        task.awaited.reset();
        task.channel.reset();
        queue.unresolved.pop_front();
        has_moved = true;
    }
    return has_moved;
}

void resolve_all()
{
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        for (auto &[key, queue] : timeline.queues)
            has_moved |= resolve_queue(queue);
        if (has_moved)
            timeline.resolved.notify_all();
    }
}

// It yields now and then, as the ranks share CPUs here and would each have their own on a real
// host.
void spin_until(const Task &task, int64_t deadline_ns)
{
    for (unsigned round = 1; now_ns() < std::min(task.end_ns.load(), deadline_ns); round++) {
        if (round % 512 == 0)
            sched_yield();
    }
}

void sleep_until(const Task &task, int64_t deadline_ns)
{
    std::unique_lock lock(timeline.mutex);
    for (int64_t until_ns; now_ns() < (until_ns = std::min(task.end_ns.load(), deadline_ns));) {
        if (until_ns == NEVER)
            timeline.resolved.wait(lock);
        else
            timeline.resolved.wait_for(lock, std::chrono::nanoseconds(until_ns - now_ns()));
    }
}

void block_until(const Task &task, int64_t deadline_ns = NEVER)
{
    if (settings.spin)
        spin_until(task, deadline_ns);
    else
        sleep_until(task, deadline_ns);
}

void wait_for_slot(Queue &queue, std::unique_lock<std::mutex> &lock)
{
    for (;;) {
        while (!queue.in_flight.empty() && is_complete(queue.in_flight.front()))
            queue.in_flight.pop_front();
        if (!settings.queue_depth || queue.in_flight.size() < settings.queue_depth)
            return;
        TaskRef oldest = queue.in_flight.front();
        counters.queue_waits++;
        lock.unlock();
        block_until(*oldest);
        lock.lock();
    }
}

TaskRef submit(StreamKey stream, TaskRef task, std::unique_lock<std::mutex> &lock)
{
    if (timeline.capturing == stream) {
        task->is_captured = true;
        return task;
    }
    Queue &queue = timeline.queues[stream];
    wait_for_slot(queue, lock);
    if (task->channel)
        task->awaited = std::exchange(task->channel->last, task);
    task->launch_ns = now_ns();
    queue.in_flight.push_back(task);
    queue.unresolved.push_back(task);
    resolve_queue(queue); // nothing can depend on a new task yet
    return task;
}

std::vector<TaskRef> last_tasks(const std::function<bool(StreamKey)> &is_wanted)
{
    std::lock_guard lock(timeline.mutex);
    std::vector<TaskRef> tasks;
    for (auto &[key, queue] : timeline.queues) {
        if (is_wanted(key) && !queue.in_flight.empty())
            tasks.push_back(queue.in_flight.back());
    }
    return tasks;
}

void wait_for_streams(const std::function<bool(StreamKey)> &is_wanted, Counter &kind)
{
    forbid_in_capture("a synchronization");
    kind++;
    for (const TaskRef &task : last_tasks(is_wanted))
        block_until(*task);
}

} // namespace

int64_t now_ns()
{
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int64_t device_clock_ns(int64_t host_ns)
{
    return host_ns +
           std::llround(settings.clock_offset_s * 1e9 + host_ns * settings.drift_ppm / 1e6);
}

void seed_jitter(uint64_t seed)
{
    std::lock_guard lock(timeline.mutex);
    timeline.random.seed(seed);
}

void launch_kernel(StreamKey stream, double unscaled_ns)
{
    std::unique_lock lock(timeline.mutex);
    if (timeline.capturing == stream) {
        timeline.graph.push_back([=](StreamKey on) { launch_kernel(on, unscaled_ns); });
        return;
    }
    auto task = std::make_shared<Task>();
    task->length_ns = jittered(unscaled_ns * settings.scale);
    counters.kernels++;
    if (task->length_ns != NEVER)
        counters.kernel_ns += task->length_ns;
    submit(stream, task, lock);
}

TaskRef launch_transfer(StreamKey stream, std::shared_ptr<Channel> channel, double length_ns)
{
    std::unique_lock lock(timeline.mutex);
    if (timeline.capturing == stream)
        timeline.graph.push_back([=](StreamKey on) { launch_transfer(on, channel, length_ns); });
    auto task = std::make_shared<Task>();
    task->length_ns = jittered(length_ns * settings.link_scale);
    task->channel = std::move(channel);
    return submit(stream, task, lock);
}

TaskRef launch_marker(StreamKey stream)
{
    std::unique_lock lock(timeline.mutex);
    return submit(stream, std::make_shared<Task>(), lock);
}

void launch_wait(StreamKey stream, TaskRef awaited)
{
    std::unique_lock lock(timeline.mutex);
    if (awaited->is_captured) // a graph has one stream here, so it is in order already
        return;
    auto task = std::make_shared<Task>();
    task->awaited = std::move(awaited);
    submit(stream, task, lock);
}

void advance()
{
    std::lock_guard lock(timeline.mutex);
    resolve_all();
}

bool is_complete(const TaskRef &task)
{
    return task->end_ns <= now_ns();
}

TaskRef last_task(StreamKey stream)
{
    auto tasks = last_tasks([=](StreamKey key) { return key == stream; });
    return tasks.empty() ? nullptr : tasks[0];
}

bool is_idle(StreamKey stream)
{
    TaskRef task = last_task(stream);
    return !task || is_complete(task);
}

bool wait_for_task(const TaskRef &task, Counter &kind, int64_t deadline_ns)
{
    forbid_in_capture("a synchronization");
    if (task->is_captured)
        throw std::runtime_error("sim: cannot wait for what was recorded in a capture");
    kind++;
    block_until(*task, deadline_ns);
    return is_complete(task);
}

void wait_for_stream(StreamKey stream, Counter &kind)
{
    wait_for_streams([=](StreamKey key) { return key == stream; }, kind);
}

void wait_for_device(int device, Counter &kind)
{
    wait_for_streams([=](StreamKey key) { return key.device == device; }, kind);
}

void begin_capture(StreamKey stream)
{
    std::lock_guard lock(timeline.mutex);
    if (timeline.capturing)
        throw std::runtime_error("sim: a capture is already under way");
    timeline.capturing = stream;
    timeline.spoiled_by.clear();
}

Graph end_capture()
{
    std::lock_guard lock(timeline.mutex);
    timeline.capturing.reset();
    Graph graph = std::exchange(timeline.graph, {});
    if (!timeline.spoiled_by.empty())
        throw std::runtime_error("sim: the capture was invalidated by " + timeline.spoiled_by);
    return graph;
}

bool is_capturing(StreamKey stream)
{
    std::lock_guard lock(timeline.mutex);
    return timeline.capturing == stream;
}

void forbid_in_capture(const char *call)
{
    std::lock_guard lock(timeline.mutex);
    if (!timeline.capturing)
        return;
    counters.capture_violations++;
    timeline.spoiled_by = call;
    throw std::runtime_error(std::string("sim: ") + call + " is not permitted during a capture");
}

} // namespace sim
