/* Why a thread left its CPU, who woke it, and how a trainer ended. */
#include "tests/bpf/rig.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>

#define PAUSE_NS (200 * MS_NS)
#define HOLD_NS (50 * MS_NS)

/* The action's longest span in that state. The second rank spins, and must have none. */
static const struct rankscope_activity *
provoke(enum action action, int64_t amount, enum rankscope_thread_state state, struct usage *work)
{
    struct child *trainer = start_trainer(usable_cpu(0)),
                 *other_rank = start_trainer(usable_cpu(1));
    const struct rankscope_activity *span;
    struct usage spun;

    start_trace();
    perform(other_rank, DO_BURN, MS_NS);
    begin(other_rank, DO_SPIN, 0);
    *work = perform(trainer, action, amount);
    spun = release(other_rank);
    stop_trace();

    assert_int_equal(sum_records(QUERY(other_rank, RANKSCOPE_OFF_CPU, state, &spun)).count, 0);
    span = longest(QUERY(trainer, RANKSCOPE_OFF_CPU, state, work));
    assert_true(span->end_ns <= work->end_ns);
    assert_string_equal(span->comm, "trainer");
    assert_int_equal(span->cpu, usable_cpu(0));
    assert_false(span->unfinished);
    return span;
}

/*
 * The timer starts before the thread leaves its CPU. The span is shorter than the pause by however
 * long the thread ran, was preempted or lost its virtual CPU in between, and the kernel counts
 * each.
 */
static const struct rankscope_activity *provoke_pause(enum action action,
                                                      enum rankscope_thread_state state)
{
    struct usage work;
    const struct rankscope_activity *span = provoke(action, PAUSE_NS, state, &work);
    int64_t waking_ns = (int64_t)span->run_delay_ns;
    int64_t preempted_ns = MAX(work.used.run_delay_ns - waking_ns, 0);
    int64_t late_ns = work.used.cpu_ns + preempted_ns + stolen_in_trace_ns();

    assert_in_range(length_of(span) - waking_ns + late_ns, PAUSE_NS * 9 / 10, TIMEOUT_NS);
    return span;
}

static void a_sleep_is_sleeping_and_its_timer_is_no_waker(void **state)
{
    const struct rankscope_activity *span = provoke_pause(DO_SLEEP, RANKSCOPE_SLEEPING);

    assert_false(span->on_lock);
    assert_int_equal(span->waker_pid, 0);
}

static void a_futex_wait_is_on_a_lock(void **state)
{
    assert_true(provoke_pause(DO_LOCK, RANKSCOPE_SLEEPING)->on_lock);
}

static void a_read_from_the_disk_is_io(void **state)
{
    struct usage work;

    make_data_file(MIB, MIB);
    assert_false(provoke(DO_READ_DIRECT, 512 * KIB, RANKSCOPE_IO, &work)->nested);
}

static void an_uninterruptible_wait_is_blocked(void **state)
{
    assert_false(provoke_pause(DO_VFORK, RANKSCOPE_BLOCKED)->nested);
}

static void a_wait_after_a_failed_fault_is_not_inside_that_fault(void **state)
{
    assert_false(provoke_pause(DO_BAD_ACCESS, RANKSCOPE_BLOCKED)->nested);
}

/* Lets a child that has left its CPU stay away, and gives a time for which it surely did. */
static struct usage hold(const struct child *child)
{
    struct usage held = {0};

    await_absence(child);
    held.start_ns = clock_ns(CLOCK_REALTIME);
    usleep(HOLD_NS / US_NS);
    held.end_ns = clock_ns(CLOCK_REALTIME);
    return held;
}

static const struct rankscope_activity *span_around(const struct child *child,
                                                    const struct usage *held)
{
    int64_t middle_ns = held->start_ns + (held->end_ns - held->start_ns) / 2;
    const struct rankscope_activity *span;

    for (size_t at = 0; (span = next_record(QUERY(child, RANKSCOPE_OFF_CPU), &at));) {
        if (span->start_ns > middle_ns || span->end_ns < middle_ns)
            continue;
        assert_in_range(length_of(span) - (int64_t)span->run_delay_ns, HOLD_NS * 99 / 100,
                        TIMEOUT_NS);
        return span;
    }
    fail_test("rank %d has no span for the time that it was away", child->rank);
}

static void sigstop_is_stopped(void **state)
{
    struct child *trainer = start_trainer(usable_cpu(0));
    struct usage held;

    start_trace();
    begin(trainer, DO_SPIN, 0);
    kill(trainer->pid, SIGSTOP);
    UNTIL(waitpid(trainer->pid, NULL, WUNTRACED | WNOHANG) == trainer->pid);
    held = hold(trainer);
    kill(trainer->pid, SIGCONT);
    release(trainer);
    stop_trace();
    assert_int_equal(span_around(trainer, &held)->state, RANKSCOPE_STOPPED);
}

static void the_cgroup_freezer_is_stopped(void **state)
{
    struct child *trainer = start_trainer(usable_cpu(0));
    const struct cgroup *group = cgroup_new(NULL);
    struct usage held;

    cgroup_set(group, "cgroup.procs", trainer->pid);
    start_trace();
    begin(trainer, DO_SPIN, 0);
    cgroup_set(group, "cgroup.freeze", 1);
    UNTIL(sum_column(read_text("%s/cgroup.events", group->path), "frozen", 1));
    held = hold(trainer);
    cgroup_set(group, "cgroup.freeze", 0);
    release(trainer);
    stop_trace();
    assert_int_equal(span_around(trainer, &held)->state, RANKSCOPE_STOPPED);
}

static void the_writer_of_a_pipe_is_its_readers_waker(void **state)
{
    struct child *trainer = start_trainer(usable_cpu(0));
    const struct rankscope_activity *span;
    struct usage held;

    start_trace();
    begin(trainer, DO_LISTEN, 0);
    held = hold(trainer);
    release(trainer);
    stop_trace();

    span = span_around(trainer, &held);
    assert_int_equal(span->state, RANKSCOPE_SLEEPING);
    assert_int_equal(span->waker_pid, getpid());
    assert_int_equal(span->waker_tid, gettid());
    assert_string_equal(span->waker_comm, "states_test");
}

static void a_hung_thread_has_an_unfinished_span(void **state)
{
    struct child *hung = start_trainer(usable_cpu(0)), *other_rank = start_trainer(usable_cpu(1));
    const struct rankscope_activity *span;
    struct usage held;

    begin(hung, DO_LOCK, 10 * TIMEOUT_NS);
    begin(other_rank, DO_SPIN, 0);
    await_absence(hung);
    start_trace();
    held = hold(hung);
    stop_trace();

    span = span_around(hung, &held);
    assert_true(span->unfinished);
    assert_true(span->on_lock);
    assert_int_equal(span->state, RANKSCOPE_SLEEPING);
    assert_int_equal(sum_records(QUERY(other_rank, RANKSCOPE_OFF_CPU, RANKSCOPE_SLEEPING)).count,
                     0);
}

static bool has_named_read(struct child *trainer)
{
    const struct rankscope_activity *span;

    begin(trainer, DO_LISTEN, 0);
    hold(trainer);
    release(trainer);
    read_trace();
    for (size_t at = 0; (span = next_record(QUERY(trainer, RANKSCOPE_OFF_CPU), &at));)
        if (strstr(span->kernel_stack, "pipe_read") && strstr(span->user_stack, "read"))
            return true;
    return false;
}

/* The monitor does not wait for a symbolizer that is slow to start, so early spans may lack names.
 */
static void a_long_span_has_both_stacks_by_name(void **state)
{
    struct child *trainer = start_trainer(usable_cpu(0));

    start_trace_with_stacks();
    UNTIL(has_named_read(trainer));
    stop_trace();
}

static void assert_ended(const struct child *child, int status, int signal, bool oom_killed)
{
    const struct rankscope_activity *end = longest(QUERY(child, RANKSCOPE_EXIT));

    assert_int_equal(sum_records(QUERY(child, RANKSCOPE_EXIT)).count, 1);
    assert_int_equal(end->status, status);
    assert_int_equal(end->signal, signal);
    assert_int_equal(end->oom_killed, oom_killed);
}

static void an_exit_has_its_status_or_its_signal(void **state)
{
    struct child *failed = start_trainer(usable_cpu(0)), *ended = start_trainer(usable_cpu(0));
    struct child *killed = start_trainer(usable_cpu(0)), *alive = start_trainer(usable_cpu(0));

    start_trace();
    begin(failed, DO_EXIT, 7);
    kill(ended->pid, SIGTERM);
    kill(killed->pid, SIGKILL);
    await_exit(failed);
    await_exit(ended);
    await_exit(killed);
    stop_trace();

    assert_ended(failed, 7, 0, false);
    assert_ended(ended, 0, SIGTERM, false);
    assert_ended(killed, 0, SIGKILL, false);
    assert_int_equal(sum_records(QUERY(alive, RANKSCOPE_EXIT)).count, 0);
}

static void an_oom_kill_is_told_from_another_sigkill(void **state)
{
    struct child *greedy = start_trainer(usable_cpu(0)), *killed = start_trainer(usable_cpu(0));
    const struct cgroup *group = cgroup_new("memory");

    cgroup_limit_memory(group, 8 * MIB);
    cgroup_set(group, group->is_v2 ? "memory.swap.max" : "memory.swappiness", 0);
    cgroup_set(group, "cgroup.procs", greedy->pid);
    start_trace();
    perform(greedy, DO_MAP, 64 * MIB);
    begin(greedy, DO_WRITE, 0);
    assert_int_equal(WTERMSIG(await_exit(greedy)), SIGKILL);
    kill(killed->pid, SIGKILL);
    await_exit(killed);
    stop_trace();

    assert_ended(greedy, 0, SIGKILL, true);
    assert_ended(killed, 0, SIGKILL, false);
}

int main(int count, char **arguments)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_sleep_is_sleeping_and_its_timer_is_no_waker),
        RIG_TEST(a_futex_wait_is_on_a_lock),
        RIG_TEST(a_read_from_the_disk_is_io),
        RIG_TEST(an_uninterruptible_wait_is_blocked),
        RIG_TEST(a_wait_after_a_failed_fault_is_not_inside_that_fault),
        RIG_TEST(sigstop_is_stopped),
        RIG_TEST(the_cgroup_freezer_is_stopped),
        RIG_TEST(the_writer_of_a_pipe_is_its_readers_waker),
        RIG_TEST(a_hung_thread_has_an_unfinished_span),
        RIG_TEST(a_long_span_has_both_stacks_by_name),
        RIG_TEST(an_exit_has_its_status_or_its_signal),
        RIG_TEST(an_oom_kill_is_told_from_another_sigkill),
    };

    return RIG_RUN(tests, arguments);
}
