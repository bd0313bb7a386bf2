/* The probes without a monitor: which hooks attach, whom they follow, batches, and quotas. */
#include "tests/bpf/machine.h"

#include "bpf/probes.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOVES 40
#define ENTRY_QUOTA 16
#define FEW_PAGES 10    /* less than a batch */
#define MANY_PAGES 4000 /* more than a ring */
#define ALICE 61001
#define BOB 61002

struct owner {
    char name[16];
    pid_t tid;
    int64_t own_spans, other_records;
    int64_t from_ns, to_ns, faults; /* between those times */
};

static struct probes *probes;
static error_text error;

static void on_activity(void *context, const activity_t *activity)
{
    struct owner *owner = context;

    if (activity->kind == RANKSCOPE_OFF_CPU && (pid_t)activity->tid == owner->tid &&
        !strcmp(activity->comm, owner->name))
        owner->own_spans++;
    else
        owner->other_records++;
    owner->faults += activity->kind == RANKSCOPE_PAGE_FAULT &&
                     activity->start_ns >= owner->from_ns && activity->end_ns <= owner->to_ns;
}

static int open_probes(void **state)
{
    const struct probe_settings settings = {
        .scheduler = true, .memory = true, .sum_below_ns = MS_NS};
    const struct probes_options options = {
        .ring_bytes = 64 * KIB, .on_activity = on_activity, .entries_per_user = ENTRY_QUOTA};

    /* If it fails, each test says why. */
    if (!probes_new(&probes, &options, &error))
        probes_configure(probes, &settings);
    return 0;
}

static int close_probes(void **state)
{
    probes_free(probes);
    return 0;
}

static void every_hook_attaches(void **state)
{
    need_probes(probes, error.text);
    for (int i = 0; i < HOOK_COUNT; i++)
        need_probes(probes_hooks(probes)[i].works, probes_hooks(probes)[i].reason);
}

static int64_t runs_of(pid_t tid)
{
    return sum_column(read_text("/proc/%d/schedstat", tid), "", 2);
}

static void move_to(int cpu)
{
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    assert_return_code(sched_setaffinity(0, sizeof(cpus), &cpus), errno);
}

/* A CPU's migration thread runs whenever a running thread must leave that CPU. */
static void a_kernel_thread_is_followed_by_name_and_an_impostor_is_not(void **state)
{
    static struct owner owners[2];
    const int cpus[] = {usable_cpu(0), usable_cpu(1)};
    int64_t runs[2];
    int leases[2];

    need_probes(probes, error.text);
    for (int i = 0; i < 2; i++) {
        snprintf(owners[i].name, sizeof(owners[i].name), "migration/%d", cpus[i]);
        owners[i].tid = find_kernel_thread(owners[i].name);
        runs[i] = -runs_of(owners[i].tid);
        leases[i] = probes_lease(probes, &owners[i], 0, (uint32_t)i, &error);
        assert_true(leases[i] >= 0);
        /* The last lease to ask for a name gets it. */
        assert_int_equal(probes_follow_kernel_thread(probes, leases[0], owners[i].name), 0);
        assert_int_equal(probes_follow_kernel_thread(probes, leases[i], owners[i].name), 0);
    }
    prctl(PR_SET_NAME, owners[0].name);
    for (int move = 0; move < MOVES; move++)
        move_to(cpus[move % 2]);
    probes_consume(probes, false);

    /* The migration thread need not run if we have just been preempted. */
    for (int i = 0; i < 2; i++) {
        runs[i] += runs_of(owners[i].tid);
        assert_in_range(owners[i].own_spans, MOVES / 4, runs[i]);
        assert_int_equal(owners[i].other_records, 0);
        probes_release(probes, leases[i]);
    }
}

static int64_t faults_so_far(void)
{
    struct rusage usage;

    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt + usage.ru_majflt;
}

/* Makes the owner count only these faults. Returns how many Linux counted around them. */
static int64_t touch_pages(struct owner *owner, size_t pages)
{
    size_t page = (size_t)getpagesize();
    volatile char *memory =
        mmap(NULL, pages * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int64_t faults = -faults_so_far();

    assert_true(memory != MAP_FAILED);
    madvise((void *)memory, pages * page, MADV_NOHUGEPAGE);
    owner->from_ns = monotonic_ns();
    for (size_t i = 0; i < pages; i++)
        memory[i * page] = 1;
    owner->to_ns = monotonic_ns();
    faults += faults_so_far();
    munmap((void *)memory, pages * page);
    return faults;
}

static void a_running_threads_last_faults_go_to_who_followed_it_then(void **state)
{
    static struct owner owners[2];
    int64_t faults[2];
    int leases[2];

    need_probes(probes, error.text);
    for (int i = 0; i < 2; i++)
        leases[i] = probes_lease(probes, &owners[i], 0, (uint32_t)i, &error);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(probes_follow(probes, leases[i], getpid()), 0);
        faults[i] = touch_pages(&owners[i], FEW_PAGES);
    }
    probes_flush(probes, leases[1]);
    probes_consume(probes, false);
    for (int i = 0; i < 2; i++) {
        assert_in_range(owners[i].faults, FEW_PAGES, faults[i]);
        probes_release(probes, leases[i]);
    }
}

static void each_fault_of_a_lost_batch_is_counted(void **state)
{
    static struct owner owner;
    int64_t faults = -faults_so_far(), lost;
    int lease;

    need_probes(probes, error.text);
    lease = probes_lease(probes, &owner, 0, 0, &error);
    assert_int_equal(probes_follow(probes, lease, getpid()), 0);
    touch_pages(&owner, MANY_PAGES);
    probes_flush(probes, lease);
    probes_consume(probes, false);
    lost = (int64_t)probes_take_lost(probes, lease);
    probes_release(probes, lease);
    faults += faults_so_far();

    assert_in_range(owner.faults, 1, MANY_PAGES - 1);
    /* Interrupts and switches are lost too, but not so many. */
    assert_in_range(owner.faults + lost, MANY_PAGES, 4 * faults);
}

static pid_t fork_sleeper(void)
{
    pid_t pid = fork();

    if (!pid) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        pause();
    }
    assert_return_code(pid, errno);
    return pid;
}

static void end_sleeper(pid_t pid)
{
    kill(pid, SIGKILL);
    waitpid(pid, NULL, 0);
}

static void a_user_whose_entry_quota_is_used_up_does_not_affect_another(void **state)
{
    static struct owner alice, bob;
    pid_t children[2 * ENTRY_QUOTA], bob_pid = fork_sleeper();
    int64_t deadline_ns = monotonic_ns() + 60 * SECOND_NS;
    int alice_lease, bob_lease, followed = 0;

    need_probes(probes, error.text);
    alice_lease = probes_lease(probes, &alice, ALICE, 0, &error);
    bob_lease = probes_lease(probes, &bob, BOB, 0, &error);
    assert_int_equal(probes_follow(probes, alice_lease, getpid()), 0);
    for (size_t i = 0; i < COUNT_OF(children); i++)
        followed += probes_owner_of(probes, children[i] = fork_sleeper()) == &alice;
    assert_in_range(followed, 1, ENTRY_QUOTA - 1);
    assert_true(probes_take_lost(probes, alice_lease) >= COUNT_OF(children) - (size_t)followed);
    assert_int_equal(probes_follow(probes, alice_lease, children[COUNT_OF(children) - 1]), -EDQUOT);
    assert_int_equal(probes_follow(probes, bob_lease, bob_pid), 0);
    assert_int_equal(probes_take_lost(probes, bob_lease), 0);

    for (size_t i = 0; i < COUNT_OF(children); i++)
        end_sleeper(children[i]);
    while (probes_follow(probes, alice_lease, getpid())) {
        assert_true(monotonic_ns() < deadline_ns);
        usleep(10000);
        probes_consume(probes, false);
    }
    end_sleeper(bob_pid);
    probes_release(probes, alice_lease);
    probes_release(probes, bob_lease);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_hook_attaches),
        cmocka_unit_test(a_kernel_thread_is_followed_by_name_and_an_impostor_is_not),
        cmocka_unit_test(a_running_threads_last_faults_go_to_who_followed_it_then),
        cmocka_unit_test(each_fault_of_a_lost_batch_is_counted),
        cmocka_unit_test(a_user_whose_entry_quota_is_used_up_does_not_affect_another),
    };

    return cmocka_run_group_tests(tests, open_probes, close_probes);
}
