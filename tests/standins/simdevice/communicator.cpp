#include "communicator.h"

#include <climits>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <system_error>
#include <thread>
#include <unistd.h>

namespace sim
{

struct Arrival {
    std::atomic<int64_t> seq; // written last
    int64_t start_ns;
    int64_t length_ns;
};

// A member's last two arrivals. It cannot reach a third before every peer has read the first.
using Seat = Arrival[2];

struct Segment {
    std::atomic<uint32_t> doorbell; // a futex, which changes at each arrival
    Seat seats[];                   // one for each rank in each channel
};

namespace
{

class SharedChannel final : public Channel
{
  public:
    SharedChannel(std::shared_ptr<Segment> shared, Seat *first, int own, int count)
        : segment(std::move(shared)), seats(first), member(own), members(count)
    {
    }

    void arrive(int64_t start_ns, int64_t length_ns) override
    {
        Arrival &arrival = seats[member][++seq % 2];
        arrival.start_ns = start_ns;
        arrival.length_ns = length_ns;
        arrival.seq = seq;
        if (end_ns() == NEVER) // only the last to arrive has news
            return;
        segment->doorbell++;
        syscall(SYS_futex, &segment->doorbell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }

    int64_t end_ns() override
    {
        int64_t start_ns = 0, length_ns = 0;
        for (int other = 0; other < members; other++) {
            const Arrival &arrival = seats[other][seq % 2];
            if (arrival.seq != seq)
                return NEVER;
            start_ns = std::max(start_ns, arrival.start_ns);
            length_ns = std::max(length_ns, arrival.length_ns);
        }
        return start_ns + length_ns;
    }

  private:
    const std::shared_ptr<Segment> segment;
    Seat *const seats;
    const int member, members;
    int64_t seq = 0;
};

std::shared_ptr<Segment> map_segment(const std::string &path, size_t bytes)
{
    int fd = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        throw std::system_error(errno, std::generic_category(), path);
    void *memory = MAP_FAILED;
    if (ftruncate(fd, bytes) == 0)
        memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    int error = errno;
    close(fd);
    if (memory == MAP_FAILED)
        throw std::system_error(error, std::generic_category(), path);
    return {static_cast<Segment *>(memory), [bytes](Segment *mapped) { munmap(mapped, bytes); }};
}

} // namespace

Communicator::Communicator(const std::string &path, int own_rank, int members, int64_t limit_ns)
    : rank(own_rank), size(members), timeout_ns(limit_ns),
      segment(map_segment(path, sizeof(Segment) + (1 + size * size) * size * sizeof(Seat)))
{
}

void Communicator::start()
{
    std::thread([self = shared_from_this()] { self->run(); }).detach();
}

void Communicator::stop()
{
    is_stopped = true;
}

std::shared_ptr<Channel> Communicator::channel(int index, int member, int members)
{
    std::lock_guard lock(mutex);
    auto &found = channels[index];
    if (!found)
        found = std::make_shared<SharedChannel>(segment, segment->seats + index * size, member,
                                                members);
    return found;
}

std::shared_ptr<Channel> Communicator::collective_channel()
{
    return channel(0, rank, size);
}

std::shared_ptr<Channel> Communicator::peer_channel(int sender, int receiver)
{
    if (sender == receiver || std::min(sender, receiver) < 0 || std::max(sender, receiver) >= size)
        throw std::runtime_error("simccl: the peer is not another member of the group");
    return channel(1 + sender * size + receiver, rank == receiver, 2);
}

void Communicator::watch(TaskRef transfer, int64_t seq)
{
    std::lock_guard lock(mutex);
    watched.push_back({std::move(transfer), seq, now_ns() + timeout_ns});
    current.last_enqueued = seq;
}

Communicator::Status Communicator::status()
{
    std::lock_guard lock(mutex);
    return current;
}

void Communicator::look()
{
    std::lock_guard lock(mutex);
    for (; !watched.empty() && is_complete(watched.front().transfer); watched.pop_front())
        current.last_completed = watched.front().seq;
    if (!is_stopped && !watched.empty() && now_ns() > watched.front().deadline_ns) {
        fprintf(stderr, "simccl: rank %d: the watchdog caught a timeout of collective %lld\n", rank,
                (long long)watched.front().seq);
        abort();
    }
}

// Also stands in for the device, which goes on when a peer arrives whatever its host is doing.
void Communicator::run()
{
    pthread_setname_np(pthread_self(), "simccl_watchdog");
    const timespec nap = {0, 100'000'000};
    for (int64_t look_ns = 0;;) {
        uint32_t rung = segment->doorbell;
        advance();
        if (now_ns() >= look_ns) {
            look();
            look_ns = now_ns() + (settings.hccl ? 1'000'000'000 : nap.tv_nsec);
            std::lock_guard lock(mutex);
            if (is_stopped && watched.empty())
                return;
        }
        syscall(SYS_futex, &segment->doorbell, FUTEX_WAIT, rung, &nap, nullptr, 0);
    }
}

} // namespace sim
