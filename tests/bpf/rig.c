/* Runs the monitor and the children, and keeps the trace. */
#include "tests/bpf/rig.h"

#include "proto/util/buffer.h"

#include <fcntl.h>
#include <libgen.h>
#include <linux/magic.h>
#include <poll.h>
#include <rankscope/client.h>
#include <rankscope/monitor.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <sys/wait.h>

#define CHECK(call)                                                                                \
    do {                                                                                           \
        if (call)                                                                                  \
            fail_test("%s", rig.error.text);                                                       \
    } while (0)

struct record {
    int rank;
    struct rankscope_activity activity;
};

static struct {
    struct rankscope_monitor *monitor;
    struct rankscope_client *client;
    struct rankscope_error error;
    char folder[256], socket[300], data_path[300], job[32];
    struct child idle_trainer, children[8];
    int child_count, trainer_count, test_count;
    int64_t stolen_at_start_ns, stolen_at_stop_ns;
    struct buffer records;
    struct arena memory; /* what the records point to */
} rig;

static void on_log(void *context, enum rankscope_log_level level, const char *line)
{
    fprintf(stderr, "monitor: %s\n", line);
}

static struct counters read_answer(const struct child *child)
{
    struct pollfd answers = {.fd = child->answers, .events = POLLIN};
    struct counters counters;

    if (poll(&answers, 1, TIMEOUT_NS / MS_NS) != 1 ||
        read(child->answers, &counters, sizeof(counters)) != sizeof(counters))
        fail_test("pid %d, of rank %d, did not answer", child->pid, child->rank);
    return counters;
}

/* With posix_spawn(), because nng does not let a child of fork() live. */
static void spawn(struct child *child, const char *name, int cpu, int rank)
{
    char self[PATH_MAX] = "", program[PATH_MAX], cpu_text[16], rank_text[16];
    char *arguments[] = {
        program, (char *)name, cpu_text, rig.data_path, rank < 0 ? NULL : rank_text, NULL};
    posix_spawn_file_actions_t files;
    int orders[2], answers[2];

    assert_true(readlink("/proc/self/exe", self, sizeof(self) - 1) > 0);
    snprintf(program, sizeof(program), "%s/trainer", dirname(self));
    snprintf(cpu_text, sizeof(cpu_text), "%d", cpu);
    snprintf(rank_text, sizeof(rank_text), "%d", rank);
    assert_false(pipe2(orders, O_CLOEXEC) | pipe2(answers, O_CLOEXEC));
    *child = (struct child){.rank = rank, .orders = orders[1], .answers = answers[0]};
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, orders[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, answers[1], STDOUT_FILENO);
    assert_int_equal(posix_spawn(&child->pid, program, &files, NULL, arguments, environ), 0);
    posix_spawn_file_actions_destroy(&files);
    close(orders[0]);
    close(answers[1]);
    read_answer(child);
}

static void end_child(struct child *child)
{
    if (child->pid && !child->reaped && !kill(child->pid, SIGKILL))
        await_exit(child);
    close(child->orders);
    close(child->answers);
}

static void name_next_job(void)
{
    snprintf(rig.job, sizeof(rig.job), "test-%d", rig.test_count++);
    setenv("RANKSCOPE_JOB", rig.job, true);
    arena_init(&rig.memory, SIZE_MAX / 2);
}

int rig_open(void **state)
{
    const struct rankscope_monitor_options options = {
        .size = sizeof(options),
        .settings =
            (const char *const[]){"bpf=required", "log_level=warning", "triggers=off", NULL},
        .log = on_log,
    };
    const char *temporary = getenv("TMPDIR");

    snprintf(rig.folder, sizeof(rig.folder), "%s/rankscope-XXXXXX",
             temporary ? temporary : "/var/tmp");
    if (!mkdtemp(rig.folder))
        return -1;
    snprintf(rig.socket, sizeof(rig.socket), "%s/monitor.sock", rig.folder);
    snprintf(rig.data_path, sizeof(rig.data_path), "%s/data", rig.folder);
    setenv("RANKSCOPE_SOCKET", rig.socket, true);
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGPIPE, SIG_IGN);
    /*
     * If the monitor fails, each test says why. An idle trainer keeps the hooks attached between
     * tests: attaching patches the kernel's code, which QEMU gets wrong while the other CPU runs
     * it.
     */
    if (!rankscope_monitor_start(&rig.monitor, &options, &rig.error))
        spawn(&rig.idle_trainer, "idle", usable_cpu(0), 0);
    name_next_job();
    return 0;
}

int rig_close(void **state)
{
    rankscope_monitor_stop(rig.monitor);
    if (rig.monitor)
        end_child(&rig.idle_trainer);
    return rmdir(rig.folder);
}

int rig_clear(void **state)
{
    rankscope_client_close(rig.client);
    rig.client = NULL;
    while (rig.child_count)
        end_child(&rig.children[--rig.child_count]);
    rig.trainer_count = 0;
    unlink(rig.data_path);
    buffer_free(&rig.records);
    arena_release(&rig.memory);
    name_next_job();
    cgroups_remove();
    return 0;
}

static struct child *start_child(const char *name, int cpu, int rank)
{
    struct child *child = &rig.children[rig.child_count];

    need_probes(rig.monitor, rig.error.text);
    assert_true(rig.child_count++ < (int)COUNT_OF(rig.children));
    spawn(child, name, cpu, rank);
    return child;
}

struct child *start_trainer(int cpu)
{
    return start_child("trainer", cpu, rig.trainer_count++);
}

struct child *start_bystander(const char *name, int cpu)
{
    return start_child(name, cpu, -1);
}

void begin(struct child *child, enum action action, int64_t amount)
{
    const struct order order = {action, amount};

    assert_int_equal(write(child->orders, &order, sizeof(order)), sizeof(order));
    child->before = read_answer(child);
}

struct usage await(struct child *child)
{
    const struct counters *before = &child->before, after = read_answer(child);

    return (struct usage){
        .start_ns = before->unix_ns,
        .end_ns = after.unix_ns,
        .used.cpu_ns = after.cpu_ns - before->cpu_ns,
        .used.run_delay_ns = after.run_delay_ns - before->run_delay_ns,
        .used.turns = after.turns - before->turns,
        .used.minor_faults = after.minor_faults - before->minor_faults,
        .used.major_faults = after.major_faults - before->major_faults,
        .used.result = after.result,
    };
}

struct usage release(struct child *child)
{
    assert_int_equal(write(child->orders, "", 1), 1);
    return await(child);
}

struct usage perform(struct child *child, enum action action, int64_t amount)
{
    begin(child, action, amount);
    return await(child);
}

/* The state in /proc/PID/stat changes before the task leaves its CPU; this file only afterwards. */
static bool is_absent(pid_t pid)
{
    const char *call = read_text("/proc/%d/syscall", pid);

    return *call && strcmp(call, "running\n") != 0;
}

void await_absence(const struct child *child)
{
    UNTIL(is_absent(child->pid));
}

int64_t schedstat(const struct child *child, enum schedstat_column column)
{
    return sum_column(read_text("/proc/%d/schedstat", child->pid), "", (int)column);
}

void await_turns(const struct child *child, int count)
{
    int64_t goal = schedstat(child, SCHEDSTAT_TURNS) + count;

    UNTIL(schedstat(child, SCHEDSTAT_TURNS) >= goal);
}

int await_exit(struct child *child)
{
    int status = 0;

    UNTIL(waitpid(child->pid, &status, WNOHANG) == child->pid);
    child->reaped = true;
    return status;
}

void make_data_file(size_t written, size_t size)
{
    static char block[64 * KIB];
    struct statfs system;
    int fd;

    need(!statfs(rig.folder, &system) && system.f_type != TMPFS_MAGIC, "$TMPDIR on a disk");
    fd = open(rig.data_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    memset(block, 'x', sizeof(block));
    for (size_t done = 0; done < written; done += sizeof(block))
        assert_int_equal(write(fd, block, sizeof(block)), sizeof(block));
    assert_false(ftruncate(fd, (off_t)size) || fsync(fd));
    assert_false(posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED));
    close(fd);
}

static void open_trace(bool stacks)
{
    const struct rankscope_client_options options = {.size = sizeof(options),
                                                     .timeout_ms = TIMEOUT_NS / MS_NS};
    const struct rankscope_trace_request request = {
        .size = sizeof(request),
        .until_stopped = true,
        .full_detail = true,
        .stacks = stacks,
        .job = rig.job,
    };

    CHECK(rankscope_client_open(&rig.client, &options, &rig.error));
    CHECK(rankscope_trace_start(rig.client, &request, &rig.error));
    rig.stolen_at_start_ns = stolen_ns(usable_cpu(0));
}

void start_trace(void)
{
    open_trace(false);
}

void start_trace_with_stacks(void)
{
    open_trace(true);
}

static const char *keep_text(const char *text)
{
    return text && *text ? arena_text(&rig.memory, text) : "";
}

static int keep_record(void *context, const struct rankscope_trainer *trainer,
                       const struct rankscope_activity *activity)
{
    struct record record = {(int)trainer->rank, *activity};
    struct rankscope_holder *holders =
        arena_alloc(&rig.memory, activity->holder_count * sizeof(*holders));

    for (uint32_t i = 0; i < activity->holder_count; i++) {
        holders[i] = activity->holders[i];
        holders[i].comm = keep_text(holders[i].comm);
    }
    record.activity.holders = holders;
    record.activity.comm = keep_text(activity->comm);
    record.activity.next_comm = keep_text(activity->next_comm);
    record.activity.waker_comm = keep_text(activity->waker_comm);
    record.activity.user_stack = keep_text(activity->user_stack);
    record.activity.kernel_stack = keep_text(activity->kernel_stack);
    return buffer_append(&rig.records, &record, sizeof(record)) ? 0 : -ENOMEM;
}

static int by_start(const void *left, const void *right)
{
    const struct record *a = left, *b = right;

    return (a->activity.start_ns > b->activity.start_ns) -
           (a->activity.start_ns < b->activity.start_ns);
}

/* Every test thereby checks that no rank is charged with another child's events. */
static void check_owner(const struct record *record)
{
    for (const struct child *child = rig.children; child < rig.children + rig.child_count; child++)
        if ((pid_t)record->activity.pid == child->pid)
            assert_int_equal(record->rank, child->rank);
}

bool read_trace(void)
{
    const struct rankscope_page *page;

    CHECK(rankscope_trace_next(rig.client, &page, &rig.error));
    CHECK(rankscope_page_read(page, keep_record, NULL, &rig.error));
    assert_int_equal(page->lost, 0);
    return !page->last;
}

void stop_trace(void)
{
    rig.stolen_at_stop_ns = stolen_ns(usable_cpu(0));
    CHECK(rankscope_trace_stop(rig.client, &rig.error));
    while (read_trace())
        continue;
    assert_true(rig.records.size);
    qsort(rig.records.data, BUFFER_COUNT(&rig.records, struct record), sizeof(struct record),
          by_start);
    for (size_t i = 0; i < BUFFER_COUNT(&rig.records, struct record); i++)
        check_owner((struct record *)rig.records.data + i);
}

int64_t stolen_in_trace_ns(void)
{
    return rig.stolen_at_stop_ns - rig.stolen_at_start_ns;
}

static bool matches(const struct query *query, const struct rankscope_activity *record)
{
    return (pid_t)(record->kind == RANKSCOPE_EXIT ? record->pid : record->tid) == query->of->pid &&
           (query->kind ? record->kind == query->kind : record->kind >= RANKSCOPE_OFF_CPU) &&
           (!query->state || record->state == query->state) &&
           (!query->during || (record->start_ns >= query->during->start_ns &&
                               record->start_ns < query->during->end_ns));
}

const struct rankscope_activity *next_record(const struct query *query, size_t *position)
{
    while (*position < BUFFER_COUNT(&rig.records, struct record)) {
        const struct record *record = (struct record *)rig.records.data + (*position)++;

        if (matches(query, &record->activity))
            return &record->activity;
    }
    return NULL;
}

struct totals sum_records(const struct query *query)
{
    const struct rankscope_activity *span;
    struct totals sum = {0};

    for (size_t at = 0; (span = next_record(query, &at));) {
        sum.count++;
        sum.length_ns += length_of(span);
        sum.own_ns += (int64_t)span->own_ns;
        sum.run_delay_ns += (int64_t)span->run_delay_ns;
        sum.throttled_ns += (int64_t)span->throttled_ns;
        if (!sum.longest || length_of(span) > length_of(sum.longest))
            sum.longest = span;
    }
    return sum;
}

const struct rankscope_activity *longest(const struct query *query)
{
    const struct rankscope_activity *span = sum_records(query).longest;

    if (!span)
        fail_test("rank %d has no record of kind %d and state %d", query->of->rank, query->kind,
                  query->state);
    return span;
}

int64_t held_ns(const struct query *query, pid_t pid, const char *comm)
{
    const struct rankscope_activity *span;
    int64_t sum_ns = 0;

    for (size_t at = 0; (span = next_record(query, &at));)
        for (uint32_t i = 0; i < span->holder_count; i++)
            if ((pid_t)span->holders[i].pid == pid && !strcmp(span->holders[i].comm, comm))
                sum_ns += (int64_t)span->holders[i].held_ns;
    return sum_ns;
}
