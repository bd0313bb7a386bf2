/* Page faults, swap, reclaim and compaction, each provoked in one rank and not in another. */
#include "tests/bpf/rig.h"

#include <sched.h>
#include <sys/swap.h>
#include <sys/sysinfo.h>

#define GUEST_SWAP "/dev/nvme0n2"

static struct child *trainer, *other_rank;
static struct usage other_work;

/* They share a CPU, so that nothing keyed by the CPU could tell them apart. */
static void start_ranks(void)
{
    other_rank = start_trainer(usable_cpu(0));
    trainer = start_trainer(usable_cpu(0));
    /* It takes the faults of its code and stack now. */
    begin(other_rank, DO_CYCLE, 1);
    await_turns(other_rank, 3);
    release(other_rank);
}

static struct usage trace_action(enum action action, int64_t amount)
{
    struct usage work;

    start_trace();
    begin(other_rank, DO_CYCLE, 1);
    await_turns(other_rank, 2);
    work = perform(trainer, action, amount);
    other_work = release(other_rank);
    stop_trace();
    assert_true(sum_records(QUERY(other_rank, RANKSCOPE_OFF_CPU, 0, &other_work)).count);
    return work;
}

static int64_t count_of(const struct child *child, enum rankscope_kind kind,
                        const struct usage *during)
{
    return sum_records(QUERY(child, kind, 0, during)).count;
}

static int64_t faults_of(const struct usage *usage)
{
    return usage->used.minor_faults + usage->used.major_faults;
}

static int64_t vmstat(const char *prefix)
{
    return sum_column(read_text("/proc/vmstat"), prefix, 1);
}

/* Spans nest, so their own times together must be the time that any of them covers. */
static void assert_counted_once(const char *what, const struct usage *work)
{
    int64_t covered_ns = 0, own_ns = 0, reached_ns = 0;
    const struct rankscope_activity *span;

    for (size_t at = 0; (span = next_record(QUERY(trainer, .during = work), &at));) {
        covered_ns += MAX(span->end_ns, reached_ns) - MAX(span->start_ns, reached_ns);
        reached_ns = MAX(span->end_ns, reached_ns);
        if (span->kind != RANKSCOPE_OFF_CPU)
            own_ns += (int64_t)span->own_ns;
        else
            own_ns +=
                span->nested ? (int64_t)(span->run_delay_ns + span->throttled_ns) : length_of(span);
    }
    assert_agrees(what, own_ns, covered_ns, 1);
}

static void each_minor_fault_is_a_page_fault(void **state)
{
    struct usage work;

    start_ranks();
    perform(trainer, DO_MAP, 2000 * (int64_t)getpagesize());
    work = trace_action(DO_WRITE, 0);

    assert_in_range(work.used.minor_faults, 2000, 2500); /* a sanitizer adds some */
    assert_agrees("minor faults", count_of(trainer, RANKSCOPE_PAGE_FAULT, &work), faults_of(&work),
                  0.5);
    assert_in_range(count_of(other_rank, RANKSCOPE_PAGE_FAULT, &other_work), 0,
                    faults_of(&other_work) + 2);
    assert_counted_once("own time, minor faults", &work);
}

static void a_major_faults_wait_for_the_disk_is_counted_once(void **state)
{
    const struct rankscope_activity *span;
    int64_t blocked_ns = 0;
    struct usage work;

    start_ranks();
    make_data_file(256 * (size_t)getpagesize(), 256 * (size_t)getpagesize());
    perform(trainer, DO_MAP_FILE, 256 * (int64_t)getpagesize());
    work = trace_action(DO_READ, 0);

    assert_in_range(work.used.major_faults, 256, 270);
    assert_agrees("major faults", count_of(trainer, RANKSCOPE_PAGE_FAULT, &work), faults_of(&work),
                  1);
    assert_int_equal(count_of(trainer, RANKSCOPE_SWAP, NULL), 0);
    for (size_t at = 0;
         (span = next_record(QUERY(trainer, RANKSCOPE_OFF_CPU, RANKSCOPE_IO, &work), &at));) {
        assert_true(span->nested);
        blocked_ns += length_of(span) - (int64_t)span->run_delay_ns;
    }
    assert_in_range(blocked_ns, 1,
                    sum_records(QUERY(trainer, RANKSCOPE_PAGE_FAULT, 0, &work)).own_ns);
    assert_counted_once("own time, major faults", &work);
}

static void reclaim_at_a_cgroups_limit_is_its_ranks(void **state)
{
    const struct cgroup *group = cgroup_new("memory");
    struct usage work;

    start_ranks();
    make_data_file(0, 32 * MIB);
    cgroup_limit_memory(group, 16 * MIB);
    cgroup_set(group, "cgroup.procs", trainer->pid);
    work = trace_action(DO_READ_FILE, 32 * MIB);

    assert_in_range(count_of(trainer, RANKSCOPE_RECLAIM, &work), 4, INT_MAX);
    assert_int_equal(count_of(other_rank, RANKSCOPE_RECLAIM, NULL), 0);
    if (group->is_v2)
        assert_agrees("cgroup reclaims", count_of(trainer, RANKSCOPE_RECLAIM, NULL),
                      sum_column(read_text("%s/memory.events", group->path), "max", 1), 2);
    assert_counted_once("own time, cgroup reclaim", &work);
}

/* A low limit pushes the mapping out. It is lifted again, so that reading back needs no reclaim. */
static void check_swap(const char *what, enum action mapping)
{
    const struct cgroup *group;
    struct usage work;

    need_guest("turns swap on");
    assert_true(!swapon(GUEST_SWAP, 0) || errno == EBUSY);
    write_text("/proc/sys/vm/page-cluster", "0");
    group = cgroup_new("memory");
    start_ranks();
    cgroup_set(group, "cgroup.procs", trainer->pid);
    perform(trainer, mapping, 2 * MIB);
    perform(trainer, DO_WRITE, 0);
    UNTIL((cgroup_set(group, "memory.high", 0),
           sum_column(read_text("%s/memory.current", group->path), "", 0) < (int64_t)MIB));
    cgroup_set(group, "memory.high", INT64_MAX);
    work = trace_action(DO_READ, 0);

    assert_in_range(work.used.major_faults, 200, 600);
    assert_agrees(what, count_of(trainer, RANKSCOPE_SWAP, &work), work.used.major_faults, 1);
    assert_int_equal(count_of(other_rank, RANKSCOPE_SWAP, NULL), 0);
    assert_counted_once("own time, swap", &work);
}

static int clear_swap(void **state)
{
    rig_clear(state);
    return in_guest() ? swapoff(GUEST_SWAP) : 0;
}

static void each_page_read_back_from_swap_is_a_swap(void **state)
{
    check_swap("swap-ins, private", DO_MAP);
}

static void shared_memory_comes_back_from_swap_too(void **state)
{
    check_swap("swap-ins, shared", DO_MAP_SHARED);
}

/* kswapd would keep up with the reader, so it is given the reader's CPU and the least weight. */
static void direct_reclaim_is_charged_to_the_rank_that_ran_out(void **state)
{
    struct sysinfo machine;
    struct usage work;
    cpu_set_t cpus;
    int64_t stalls;
    pid_t kswapd;

    need_guest("fills the machine's memory");
    kswapd = find_kernel_thread("kswapd0");
    CPU_ZERO(&cpus);
    CPU_SET(usable_cpu(0), &cpus);
    assert_false(sched_setaffinity(kswapd, sizeof(cpus), &cpus));
    assert_false(sched_setscheduler(kswapd, SCHED_IDLE, &(struct sched_param){0}));
    start_ranks();
    sysinfo(&machine);
    make_data_file(0, machine.totalram);
    stalls = -vmstat("allocstall_");
    work = trace_action(DO_READ_FILE, (int64_t)(machine.freeram + 16 * MIB));
    stalls += vmstat("allocstall_");

    /* The counter is the whole machine's, and the monitor needs memory too. */
    assert_agrees("direct reclaims", count_of(trainer, RANKSCOPE_RECLAIM, NULL), stalls, 25);
    assert_int_equal(count_of(other_rank, RANKSCOPE_RECLAIM, &other_work), 0);
    assert_counted_once("own time, direct reclaim", &work);
}

static void compaction_is_charged_to_the_rank_that_does_it(void **state)
{
    int64_t scanned, zones = 0;
    struct usage work;

    need_guest("compacts the machine's memory");
    start_ranks();
    scanned = -vmstat("compact_migrate_scanned");
    work = trace_action(DO_COMPACT, 0);
    scanned += vmstat("compact_migrate_scanned");

    for (const char *row = read_text("/proc/buddyinfo"); *row; row++)
        zones += *row == '\n';
    assert_true(scanned > 0);
    assert_agrees("compacted zones", count_of(trainer, RANKSCOPE_COMPACTION, &work), zones, 0);
    assert_int_equal(count_of(other_rank, RANKSCOPE_COMPACTION, NULL), 0);
    assert_counted_once("own time, compaction", &work);
}

int main(int count, char **arguments)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(each_minor_fault_is_a_page_fault),
        RIG_TEST(a_major_faults_wait_for_the_disk_is_counted_once),
        RIG_TEST(reclaim_at_a_cgroups_limit_is_its_ranks),
        cmocka_unit_test_teardown(each_page_read_back_from_swap_is_a_swap, clear_swap),
        cmocka_unit_test_teardown(shared_memory_comes_back_from_swap_too, clear_swap),
        RIG_TEST(compaction_is_charged_to_the_rank_that_does_it),
        RIG_TEST(direct_reclaim_is_charged_to_the_rank_that_ran_out),
    };

    return RIG_RUN(tests, arguments);
}
