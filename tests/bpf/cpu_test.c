/* Who or what took a rank's CPU, and for how long, against the scheduler's own counters. */
#include "tests/bpf/rig.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>

#define QUOTA_US 10000
#define PERIOD_US 50000
#define THROTTLED_PERIODS 25

/*
 * The scheduler reads its clock a moment before the probes read theirs. If the host takes the
 * virtual CPU away in between, the two figures differ by that pause, which is some milliseconds. So
 * each test adds up enough time that one pause is far inside its tolerance, and allows for the
 * steal time that the kernel has counted. QEMU's emulation reports none, so tests run longer there.
 */
static int64_t scaled(int64_t amount)
{
    return in_guest() ? 3 * amount : amount;
}

static void assert_times_agree(const char *what, int64_t ours_ns, int64_t kernels_ns,
                               double percent)
{
    double stolen_percent = 100.0 * (double)stolen_in_trace_ns() / (double)MAX(kernels_ns, 1);

    assert_agrees(what, ours_ns, kernels_ns, percent + stolen_percent);
}

static int64_t wall_ns(const struct usage *usage)
{
    return usage->end_ns - usage->start_ns;
}

static void time_on_the_cpu_agrees_with_the_threads_clock(void **state)
{
    struct child *trainer = start_trainer(usable_cpu(0));
    int64_t running_ns;
    struct usage work;

    start_trace();
    begin(trainer, DO_CYCLE, 10 * MS_NS);
    UNTIL(schedstat(trainer, SCHEDSTAT_CPU_NS) > trainer->before.cpu_ns + scaled(SECOND_NS));
    work = release(trainer);
    stop_trace();

    running_ns =
        wall_ns(&work) - sum_records(QUERY(trainer, RANKSCOPE_OFF_CPU, 0, &work)).length_ns;
    assert_times_agree("time on the CPU", running_ns, work.used.cpu_ns, 3);
}

static void check_run_delay(const char *what, enum action action, int turns)
{
    struct child *trainer = start_trainer(usable_cpu(0));
    struct totals spans;
    struct usage work;

    begin(start_bystander("spinner", usable_cpu(0)), DO_SPIN, 0);
    begin(start_bystander("spinner", usable_cpu(0)), DO_SPIN, 0);
    start_trace();
    begin(trainer, action, 2 * MS_NS);
    await_turns(trainer, turns);
    UNTIL(schedstat(trainer, SCHEDSTAT_RUN_DELAY_NS) >
          trainer->before.run_delay_ns + scaled(SECOND_NS));
    work = release(trainer);
    stop_trace();

    spans = sum_records(QUERY(trainer, RANKSCOPE_OFF_CPU, 0, &work));
    assert_agrees("off-CPU spans", spans.count, work.used.turns, 2);
    assert_int_equal(spans.throttled_ns, 0);
    assert_times_agree(what, spans.run_delay_ns, work.used.run_delay_ns, 3);
}

static void run_delay_after_preemption_agrees_with_schedstat(void **state)
{
    check_run_delay("run delay, preempted", DO_SPIN, 60);
}

static void run_delay_after_waking_agrees_with_schedstat(void **state)
{
    check_run_delay("run delay, waking", DO_CYCLE, 150);
}

static void each_holder_of_the_cpu_is_named_with_its_share(void **state)
{
    static const char *const names[] = {"small", "medium", "large"};
    struct child *trainer = start_trainer(usable_cpu(0)),
                 *other_rank = start_trainer(usable_cpu(1));
    struct child *holders[COUNT_OF(names)];
    struct usage work, held[COUNT_OF(names)];
    const struct query *preempted = QUERY(trainer, RANKSCOPE_OFF_CPU, RANKSCOPE_PREEMPTED, &work);
    const struct rankscope_activity *span;
    int followed_by_large = 0;

    for (size_t i = 0; i < COUNT_OF(names); i++)
        holders[i] = start_bystander(names[i], usable_cpu(0));
    start_trace();
    begin(trainer, DO_SPIN, 0);
    begin(other_rank, DO_CYCLE, 0);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        begin(holders[i], DO_BURN, (int64_t)(i + 1) * scaled(300 * MS_NS));
    for (size_t i = 0; i < COUNT_OF(names); i++)
        held[i] = await(holders[i]);
    work = release(trainer);
    stop_trace();

    /* A holder never slept, and the trainer always wanted the CPU. */
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        assert_times_agree("a holder's share", held_ns(preempted, holders[i]->pid, names[i]),
                           wall_ns(&held[i]) - held[i].used.run_delay_ns, 10);
        assert_int_equal(held_ns(QUERY(other_rank), holders[i]->pid, names[i]), 0);
    }
    for (size_t at = 0; (span = next_record(preempted, &at));)
        followed_by_large +=
            (pid_t)span->next_pid == holders[2]->pid && !strcmp(span->next_comm, "large");
    assert_true(followed_by_large);
}

/* The quota comes and goes within one action, so that all of cpu.stat's time falls in it. */
static void check_throttling(const char *what, bool on_parent, enum action action, bool contended)
{
    struct child *trainer = start_trainer(usable_cpu(0)),
                 *other_rank = start_trainer(usable_cpu(1));
    const struct cgroup *limited = cgroup_new("cpu");
    struct totals spans;
    struct usage work;

    cgroup_set(on_parent ? cgroup_new_child(limited, "cpu") : limited, "cgroup.procs",
               trainer->pid);
    if (contended)
        begin(start_bystander("spinner", usable_cpu(0)), DO_SPIN, 0);
    start_trace();
    begin(other_rank, DO_CYCLE, 0);
    begin(trainer, action, 3 * MS_NS);
    cgroup_limit_cpu(limited, QUOTA_US, PERIOD_US);
    UNTIL(cgroup_cpu_stat(limited, "nr_throttled") >= scaled(THROTTLED_PERIODS));
    cgroup_limit_cpu(limited, 0, 0);
    work = release(trainer);
    stop_trace();

    spans = sum_records(QUERY(trainer, RANKSCOPE_OFF_CPU, 0, &work));
    assert_int_equal(sum_records(QUERY(other_rank)).throttled_ns, 0);
    assert_times_agree(what, spans.throttled_ns, cgroup_throttled_ns(limited), 10);
    if (action != DO_SPIN)
        return;
    assert_true(sum_records(QUERY(trainer, RANKSCOPE_OFF_CPU, RANKSCOPE_THROTTLED)).count);
    assert_times_agree("throttled time and run delay", spans.throttled_ns + spans.run_delay_ns,
                       work.used.run_delay_ns, 3);
}

static void throttled_time_agrees_with_cpu_stat(void **state)
{
    check_throttling("throttled", false, DO_SPIN, false);
}

static void throttling_by_a_parents_quota_agrees_with_cpu_stat(void **state)
{
    check_throttling("throttled by a parent", true, DO_SPIN, false);
}

static void throttling_is_told_from_contention(void **state)
{
    check_throttling("throttled beside a spinner", false, DO_SPIN, true);
}

static void throttling_of_a_rank_that_also_sleeps_agrees_with_cpu_stat(void **state)
{
    check_throttling("throttled between sleeps", true, DO_CYCLE, false);
}

/* The second rank sleeps on the same CPU, so the interrupts are not its own. */
static struct totals provoke_interrupts(enum action action, int64_t amount, struct usage *work)
{
    struct child *trainer = start_trainer(usable_cpu(0)),
                 *other_rank = start_trainer(usable_cpu(0));
    struct totals interrupts;

    start_trace();
    await_absence(other_rank);
    *work = perform(trainer, action, amount);
    stop_trace();

    interrupts = sum_records(QUERY(trainer, RANKSCOPE_IRQ, 0, work));
    assert_in_range(interrupts.own_ns, 1, interrupts.length_ns);
    assert_in_range(interrupts.own_ns, 1,
                    wall_ns(work) -
                        sum_records(QUERY(trainer, RANKSCOPE_OFF_CPU, 0, work)).length_ns);
    assert_int_equal(sum_records(QUERY(other_rank, RANKSCOPE_IRQ, 0, work)).count, 0);
    return interrupts;
}

static void each_timer_is_a_hard_interrupt(void **state)
{
    struct usage work;
    struct totals interrupts = provoke_interrupts(DO_AWAIT_TIMERS, 1000, &work);

    assert_in_range(work.used.result, 100, interrupts.count);
}

/* The kernel leaves a few to ksoftirqd, and the thread then waits for them. */
static void each_packet_is_a_soft_interrupt(void **state)
{
    struct usage work;
    struct totals interrupts = provoke_interrupts(DO_SEND_PACKETS, 1000, &work);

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

static void interrupts_of_a_busy_disk_agree_with_proc(void **state)
{
    struct child *trainer;
    struct usage work;
    int64_t count;

    need_guest("needs a CPU to itself");
    trainer = start_trainer(1);
    make_data_file(2 * MIB, 2 * MIB);
    perform(trainer, DO_MAP_FILE, 2 * MIB);
    run_in_real_time(trainer);
    start_trace();
    count = -count_interrupts(1);
    work = perform(trainer, DO_PREFETCH, 0);
    count += count_interrupts(1);
    stop_trace();
    assert_agrees("interrupts", sum_records(QUERY(trainer, RANKSCOPE_IRQ, 0, &work)).count, count,
                  10);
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
