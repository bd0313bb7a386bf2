// One rank's end of a group: the shared memory in which its members meet, and its watchdog.
#pragma once

#include "timeline.h"

#include <deque>
#include <mutex>

namespace sim
{

class Communicator : public std::enable_shared_from_this<Communicator>
{
  public:
    struct Status {
        int64_t last_enqueued = -1;
        int64_t last_completed = -1; // as of the watchdog's last look
    };

    // Every member gives the same path, and the first creates the file.
    Communicator(const std::string &path, int rank, int size, int64_t timeout_ns);

    // Starts a thread that keeps the communicator alive until stop().
    void start();
    void stop();

    std::shared_ptr<Channel> collective_channel();
    std::shared_ptr<Channel> peer_channel(int sender, int receiver);

    // The watchdog aborts the process if the transfer is not complete within the timeout.
    void watch(TaskRef transfer, int64_t seq);
    Status status();

  private:
    struct Watched {
        TaskRef transfer;
        int64_t seq;
        int64_t deadline_ns;
    };

    std::shared_ptr<Channel> channel(int index, int member, int members);
    void run();
    void look();

    const int rank, size;
    const int64_t timeout_ns;
    std::shared_ptr<struct Segment> segment;
    std::atomic<bool> is_stopped = false;

    std::mutex mutex; // guards the members below
    std::map<int, std::shared_ptr<Channel>> channels;
    std::deque<Watched> watched;
    Status current;
};

} // namespace sim
