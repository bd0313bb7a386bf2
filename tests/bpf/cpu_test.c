/* Who or what took a rank's CPU, and for how long, against the scheduler's own counters. */
#include "tests/bpf/rig.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>

#define QUOTA_US 10000
#define PERIOD_US 50000
#define THROTTLED_PERIODS 25
#define ATTEMPTS 4

/*
 * The scheduler reads its clock a moment before the probes read theirs. A busy host may take a
 * virtual CPU away for milliseconds in between, so times that disagree are measured afresh. Any
 * other mistake fails at once.
 */
#define MEASURE(agreement)                                                                         \
    for (int attempt = 1; !(agreement); attempt++) {                                               \
        if (attempt == ATTEMPTS)                                                                   \
            fail_test("%d measurements disagreed with the kernel", attempt);                       \
        print_message("that is too far off; measuring again\n");                                   \
        rig_clear(NULL);                                                                           \
    }

static int64_t wall_ns(const struct usage *usage)
{
    return usage->end_ns - usage->start_ns;
}

/* Time that a hypervisor took from a CPU, which the clock of the thread on it leaves out. */
static int64_t stolen_ns(int cpu)
{
    char row[16];

    snprintf(row, sizeof(row), "cpu%d ", cpu);
    return sum_column(read_text("/proc/stat"), row, 8) * SECOND_NS / sysconf(_SC_CLK_TCK);
}

static bool check_running(void)
{
    struct child *trainer = start_trainer(usable_cpu(0));
    int64_t stolen = -stolen_ns(usable_cpu(0)), running_ns;
    struct usage work;

    start_trace();
    begin(trainer, DO_CYCLE, 10 * MS_NS);
    UNTIL(sum_column(read_text("/proc/%d/schedstat", trainer->pid), "", 0) >
          trainer->before.cpu_ns + SECOND_NS);
    work = release(trainer);
    stolen += stolen_ns(usable_cpu(0));
    stop_trace();

    running_ns = wall_ns(&work) - tally(QUERY(trainer, RANKSCOPE_OFF_CPU, 0, &work)).length_ns;
    return agrees("time on the CPU", running_ns, work.used.cpu_ns,
                  3 + 100.0 * (double)stolen / (double)work.used.cpu_ns);
}

static void time_on_the_cpu_agrees_with_the_threads_clock(void **state)
{
    MEASURE(check_running());
}

static bool check_run_delay(const char *what, enum action action, int turns)
{
    struct child *trainer = start_trainer(usable_cpu(0));
    struct tally spans;
    struct usage work;

    begin(start_bystander("spinner", usable_cpu(0)), DO_SPIN, 0);
    begin(start_bystander("spinner", usable_cpu(0)), DO_SPIN, 0);
    start_trace();
    begin(trainer, action, 2 * MS_NS);
    await_turns(trainer, turns);
    work = release(trainer);
    stop_trace();

    spans = tally(QUERY(trainer, RANKSCOPE_OFF_CPU, 0, &work));
    assert_agrees("off-CPU spans", spans.count, work.used.turns, 2);
    assert_int_equal(spans.throttled_ns, 0);
    return agrees(what, spans.run_delay_ns, work.used.run_delay_ns, 3);
}

static void run_delay_after_preemption_agrees_with_schedstat(void **state)
{
    MEASURE(check_run_delay("run delay, preempted", DO_SPIN, 60));
}

static void run_delay_after_waking_agrees_with_schedstat(void **state)
{
    MEASURE(check_run_delay("run delay, waking", DO_CYCLE, 150));
}

static bool check_holders(void)
{
    static const char *const names[] = {"small", "medium", "large"};
    struct child *trainer = start_trainer(usable_cpu(0)), *innocent = start_trainer(usable_cpu(1));
    struct child *holders[COUNT_OF(names)];
    struct usage work, held[COUNT_OF(names)];
    const struct query *preempted = QUERY(trainer, RANKSCOPE_OFF_CPU, RANKSCOPE_PREEMPTED, &work);
    const struct rankscope_activity *span;
    int followed_by_large = 0;
    bool agreed = true;

    for (size_t i = 0; i < COUNT_OF(names); i++)
        holders[i] = start_bystander(names[i], usable_cpu(0));
    start_trace();
    begin(trainer, DO_SPIN, 0);
    begin(innocent, DO_CYCLE, 0);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        begin(holders[i], DO_BURN, (int64_t)(i + 1) * 150 * MS_NS);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        held[i] = await(holders[i]);
    work = release(trainer);
    stop_trace();

    /* A holder never slept, and the trainer always wanted the CPU. */
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        agreed &= agrees("a holder's share", held_ns(preempted, holders[i]->pid, names[i]),
                         wall_ns(&held[i]) - held[i].used.run_delay_ns, 10);
        assert_int_equal(held_ns(QUERY(innocent), holders[i]->pid, names[i]), 0);
    }
    for (size_t at = 0; (span = next_record(preempted, &at));)
        followed_by_large +=
            (pid_t)span->next_pid == holders[2]->pid && !strcmp(span->next_comm, "large");
    assert_true(followed_by_large);
    return agreed;
}

static void each_holder_of_the_cpu_is_named_with_its_share(void **state)
{
    MEASURE(check_holders());
}

/* The quota comes and goes within one action, so that all of cpu.stat's time falls in it. */
static bool check_throttling(const char *what, bool on_parent, enum action action, bool contended)
{
    struct child *trainer = start_trainer(usable_cpu(0)), *innocent = start_trainer(usable_cpu(1));
    const struct cgroup *limited = cgroup_new("cpu");
    struct tally spans;
    struct usage work;

    cgroup_set(on_parent ? cgroup_new_child(limited, "cpu") : limited, "cgroup.procs",
               trainer->pid);
    if (contended)
        begin(start_bystander("spinner", usable_cpu(0)), DO_SPIN, 0);
    start_trace();
    begin(innocent, DO_CYCLE, 0);
    begin(trainer, action, 3 * MS_NS);
    cgroup_limit_cpu(limited, QUOTA_US, PERIOD_US);
    UNTIL(cgroup_cpu_stat(limited, "nr_throttled") >= THROTTLED_PERIODS);
    cgroup_limit_cpu(limited, 0, 0);
    work = release(trainer);
    stop_trace();

    spans = tally(QUERY(trainer, RANKSCOPE_OFF_CPU, 0, &work));
    assert_int_equal(tally(QUERY(innocent)).throttled_ns, 0);
    if (!agrees(what, spans.throttled_ns, cgroup_throttled_ns(limited), 10))
        return false;
    if (action != DO_SPIN)
        return true;
    assert_true(tally(QUERY(trainer, RANKSCOPE_OFF_CPU, RANKSCOPE_THROTTLED)).count);
    return agrees("throttled time and run delay", spans.throttled_ns + spans.run_delay_ns,
                  work.used.run_delay_ns, 3);
}

static void throttled_time_agrees_with_cpu_stat(void **state)
{
    MEASURE(check_throttling("throttled", false, DO_SPIN, false));
}

static void throttling_by_a_parents_quota_agrees_with_cpu_stat(void **state)
{
    MEASURE(check_throttling("throttled by a parent", true, DO_SPIN, false));
}

static void throttling_is_told_from_contention(void **state)
{
    MEASURE(check_throttling("throttled beside a spinner", false, DO_SPIN, true));
}

static void throttling_of_a_rank_that_also_sleeps_agrees_with_cpu_stat(void **state)
{
    MEASURE(check_throttling("throttled between sleeps", true, DO_CYCLE, false));
}

/* The second rank sleeps on the same CPU, so the interrupts are not its own. */
static struct tally provoke_interrupts(enum action action, int64_t amount, struct usage *work)
{
    struct child *trainer = start_trainer(usable_cpu(0)), *innocent = start_trainer(usable_cpu(0));
    struct tally interrupts;

    start_trace();
    await_absence(innocent);
    *work = perform(trainer, action, amount);
    stop_trace();

    interrupts = tally(QUERY(trainer, RANKSCOPE_IRQ, 0, work));
    assert_in_range(interrupts.own_ns, 1, interrupts.length_ns);
    assert_in_range(interrupts.own_ns, 1,
                    wall_ns(work) - tally(QUERY(trainer, RANKSCOPE_OFF_CPU, 0, work)).length_ns);
    assert_int_equal(tally(QUERY(innocent, RANKSCOPE_IRQ, 0, work)).count, 0);
    return interrupts;
}

static void each_timer_is_a_hard_interrupt(void **state)
{
    struct usage work;
    struct tally interrupts = provoke_interrupts(DO_AWAIT_TIMERS, 1000, &work);

    assert_in_range(work.used.result, 100, interrupts.count);
}

/* The kernel leaves a few to ksoftirqd, and the thread then waits for them. */
static void each_packet_is_a_soft_interrupt(void **state)
{
    struct usage work;
    struct tally interrupts = provoke_interrupts(DO_SEND_PACKETS, 1000, &work);

    assert_in_range(1000 - work.used.turns, 100, interrupts.count);
}

/* Rows with a number are devices. The interrupts between CPUs have no portable tracepoint. */
static int64_t count_interrupts(int cpu)
{
    int64_t count = sum_column(read_text("/proc/softirqs"), "", cpu + 1);
    const char *hard = read_text("/proc/interrupts");

    for (char digit[] = "0"; *digit <= '9'; ++*digit)
        count += sum_column(hard, digit, cpu + 1);
    return count + sum_column(hard, "LOC:", cpu + 1);
}

static void run_in_real_time(const struct child *child)
{
    assert_false(sched_setscheduler(child->pid, SCHED_FIFO, &(struct sched_param){1}));
}

static bool check_disk_interrupts(void)
{
    struct child *trainer = start_trainer(1);
    struct usage work;
    int64_t count;

    make_data_file(2 * MIB, 2 * MIB);
    perform(trainer, DO_MAP_FILE, 2 * MIB);
    run_in_real_time(trainer);
    start_trace();
    count = -count_interrupts(1);
    work = perform(trainer, DO_PREFETCH, 0);
    count += count_interrupts(1);
    stop_trace();
    return agrees("interrupts", tally(QUERY(trainer, RANKSCOPE_IRQ, 0, &work)).count, count, 10);
}

static void interrupts_of_a_busy_disk_agree_with_proc(void **state)
{
    need_guest("needs a CPU to itself");
    MEASURE(check_disk_interrupts());
}

int main(int count, char **arguments)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(time_on_the_cpu_agrees_with_the_threads_clock),
        RIG_TEST(run_delay_after_preemption_agrees_with_schedstat),
        RIG_TEST(run_delay_after_waking_agrees_with_schedstat),
        RIG_TEST(each_holder_of_the_cpu_is_named_with_its_share),
        RIG_TEST(throttled_time_agrees_with_cpu_stat),
        RIG_TEST(throttling_by_a_parents_quota_agrees_with_cpu_stat),
        RIG_TEST(throttling_is_told_from_contention),
        RIG_TEST(throttling_of_a_rank_that_also_sleeps_agrees_with_cpu_stat),
        RIG_TEST(each_timer_is_a_hard_interrupt),
        RIG_TEST(each_packet_is_a_soft_interrupt),
        RIG_TEST(interrupts_of_a_busy_disk_agree_with_proc),
    };

    return RIG_RUN(tests, arguments);
}
