/*
 * The kernel tests' trainer: takes orders on standard input, and answers with its counters.
 *   trainer NAME CPU DATA_FILE [RANK]     without a rank it is a bystander, and never registers
 */
#include "proto/util/base.h"
#include "tests/bpf/orders.h"

#include <err.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <netinet/in.h>
#include <poll.h>
#include <rankscope/agent.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : err(99, "%s", #condition))

static const char *data_path;
static int schedstat_fd;
static size_t page_bytes, mapped_bytes;
static char *mapped;
static volatile sig_atomic_t timer_fired;

static void read_schedstat(struct counters *counters)
{
    char text[96] = "", *at;

    MUST(pread(schedstat_fd, text, sizeof(text) - 1, 0) > 0);
    strtoll(text, &at, 10);
    counters->run_delay_ns = strtoll(at, &at, 10);
    counters->turns = strtoll(at, &at, 10);
}

/* Tries until it has kept its CPU throughout, so that the counters are of one instant. */
static struct counters read_counters(void)
{
    struct counters counters = {0}, after;
    struct rusage usage;

    do {
        read_schedstat(&counters);
        getrusage(RUSAGE_THREAD, &usage);
        counters.cpu_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
        counters.unix_ns = clock_ns(CLOCK_REALTIME);
        read_schedstat(&after);
    } while (after.turns != counters.turns);
    counters.minor_faults = usage.ru_minflt;
    counters.major_faults = usage.ru_majflt;
    return counters;
}

static void answer(int64_t result)
{
    struct counters counters = read_counters();

    counters.result = result;
    MUST(write(STDOUT_FILENO, &counters, sizeof(counters)) == sizeof(counters));
}

static void await_release(void)
{
    MUST(read(STDIN_FILENO, &(char){0}, 1) == 1);
}

static struct timespec timespec_of(int64_t ns)
{
    return (struct timespec){ns / SECOND_NS, ns % SECOND_NS};
}

static void sleep_for(int64_t ns)
{
    const struct timespec time = timespec_of(ns);

    nanosleep(&time, NULL);
}

static void burn(int64_t ns)
{
    for (int64_t end_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID) + ns;
         clock_ns(CLOCK_THREAD_CPUTIME_ID) < end_ns;)
        for (volatile int i = 0; i < 10000; i++)
            continue;
}

static void cycle(int64_t burn_ns, int64_t sleep_ns)
{
    while (!poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 0)) {
        burn(burn_ns);
        if (sleep_ns)
            sleep_for(sleep_ns);
    }
    await_release();
}

static void wait_on_futex(int64_t ns)
{
    const struct timespec time = timespec_of(ns);
    uint32_t word = 0;

    MUST(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &time) < 0 && errno == ETIMEDOUT);
}

static int sleep_in_child(void *ns)
{
    sleep_for(*(int64_t *)ns);
    return 0;
}

/* The child shares our memory, so that we take no fault on its account. */
static void wait_in_vfork(int64_t ns)
{
    static char stack[256 * KIB] __attribute__((aligned(16)));
    pid_t child =
        clone(sleep_in_child, stack + sizeof(stack), CLONE_VM | CLONE_VFORK | SIGCHLD, &ns);

    MUST(child > 0 && waitpid(child, NULL, 0) == child);
}

static int open_data(int flags)
{
    int fd = open(data_path, O_RDONLY | flags);

    MUST(fd >= 0);
    return fd;
}

static void map(size_t bytes, int flags, int fd)
{
    mapped_bytes = bytes;
    mapped = mmap(NULL, bytes, fd < 0 ? PROT_READ | PROT_WRITE : PROT_READ, flags, fd, 0);
    MUST(mapped != MAP_FAILED);
    madvise(mapped, bytes, MADV_NOHUGEPAGE);
    madvise(mapped, bytes, MADV_RANDOM);
    if (fd >= 0)
        close(fd);
}

static void touch(bool writing)
{
    for (volatile char *page = mapped; page < mapped + mapped_bytes; page += page_bytes)
        if (writing)
            *page = 1;
        else
            (void)*page;
}

static void read_file(int64_t bytes, int flags, size_t piece)
{
    static char buffer[256 * KIB] __attribute__((aligned(4096)));
    int fd = open_data(flags);

    for (int64_t done = 0; done < bytes; done += (int64_t)piece)
        MUST(read(fd, buffer, piece) > 0);
    close(fd);
}

static void prefetch(void)
{
    for (char *page = mapped; page < mapped + mapped_bytes; page += page_bytes) {
        unsigned char present = 0;

        MUST(!madvise(page, page_bytes, MADV_WILLNEED));
        while (!(present & 1))
            MUST(!mincore(page, page_bytes, &present));
    }
}

/* The first wait takes every fault that the second would, and so none follows the failed one. */
static void wait_after_bad_access(int64_t ns)
{
    void *forbidden = mmap(NULL, page_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    wait_in_vfork(0);
    MUST(syscall(SYS_getcwd, forbidden, page_bytes) < 0 && errno == EFAULT);
    wait_in_vfork(ns);
}

static void compact(void)
{
    int fd = open("/proc/sys/vm/compact_memory", O_WRONLY);

    MUST(fd >= 0 && write(fd, "1", 1) == 1);
    close(fd);
}

static void on_timer(int number)
{
    timer_fired = true;
}

static int64_t await_timers(int64_t count)
{
    int64_t undisturbed = 0;

    signal(SIGALRM, on_timer);
    while (count--) {
        struct counters before, after;

        read_schedstat(&before);
        timer_fired = false;
        MUST(!setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 100}, NULL));
        while (!timer_fired)
            continue;
        read_schedstat(&after);
        undisturbed += before.turns == after.turns;
    }
    return undisturbed;
}

/* The loopback device delivers each in a soft interrupt, before send() returns. */
static void send_packets(int64_t count)
{
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *address = (struct sockaddr *)&own;
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    socklen_t size = sizeof(own);

    MUST(!bind(fd, address, size) && !getsockname(fd, address, &size));
    MUST(!connect(fd, address, size));
    while (count--)
        MUST(send(fd, "x", 1, 0) == 1 && recv(fd, &(char){0}, 1, 0) == 1);
    close(fd);
}

static int64_t run_action(enum action action, int64_t amount)
{
    /* clang-format off */
    switch (action) {
    case DO_SPIN: cycle(200 * US_NS, 0); break;
    case DO_BURN: burn(amount); break;
    case DO_CYCLE: cycle(amount, MS_NS); break;
    case DO_SLEEP: sleep_for(amount); break;
    case DO_LISTEN: await_release(); break;
    case DO_LOCK: wait_on_futex(amount); break;
    case DO_VFORK: wait_in_vfork(amount); break;
    case DO_MAP: map(amount, MAP_PRIVATE | MAP_ANONYMOUS, -1); break;
    case DO_MAP_SHARED: map(amount, MAP_SHARED | MAP_ANONYMOUS, -1); break;
    case DO_MAP_FILE: map(amount, MAP_SHARED, open_data(0)); break;
    case DO_WRITE: touch(true); break;
    case DO_READ: touch(false); break;
    case DO_READ_FILE: read_file(amount, 0, 256 * KIB); break;
    case DO_READ_DIRECT: read_file(amount, O_DIRECT, page_bytes); break;
    case DO_PREFETCH: prefetch(); break;
    case DO_BAD_ACCESS: wait_after_bad_access(amount); break;
    case DO_COMPACT: compact(); break;
    case DO_AWAIT_TIMERS: return await_timers(amount);
    case DO_SEND_PACKETS: send_packets(amount); break;
    case DO_EXIT: _exit((int)amount);
    }
    /* clang-format on */
    return 0;
}

static void join_job(const char *rank)
{
    const struct rankscope_identity identity = {
        .size = sizeof(identity),
        .given = RANKSCOPE_GIVEN_RANK,
        .rank = (uint32_t)strtoul(rank, NULL, 10),
        .timeout_ms = 60000,
    };
    struct rankscope_error error;

    if (rankscope_register(&identity, &error))
        errx(99, "%s", error.text);
}

int main(int count, char **arguments)
{
    struct order order;
    cpu_set_t cpus;

    MUST(count == 4 || count == 5);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, arguments[1]);
    CPU_ZERO(&cpus);
    CPU_SET(strtoul(arguments[2], NULL, 10), &cpus);
    MUST(!sched_setaffinity(0, sizeof(cpus), &cpus));
    data_path = arguments[3];
    page_bytes = (size_t)getpagesize();
    schedstat_fd = open("/proc/thread-self/schedstat", O_RDONLY);
    if (count == 5)
        join_job(arguments[4]);
    answer(0);
    while (read(STDIN_FILENO, &order, sizeof(order)) == sizeof(order)) {
        answer(0);
        answer(run_action(order.action, order.amount));
    }
    return 0;
}
