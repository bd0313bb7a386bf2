/* An embedded monitor, real trainers under it, and a trace of them through the client library. */
#pragma once

#include "tests/bpf/machine.h"
#include "tests/bpf/orders.h"

#include <rankscope/activity.h>

#define RIG_TEST(test) cmocka_unit_test_teardown(test, rig_clear)
/* A program's one argument, if it has one, is a pattern for the names of the tests to run. */
#define RIG_RUN(tests, arguments)                                                                  \
    (cmocka_set_test_filter((arguments)[1]), cmocka_run_group_tests(tests, rig_open, rig_close))

int rig_open(void **state);
int rig_close(void **state);
/* Ends the test's processes, and removes its trace, data file and cgroups. */
int rig_clear(void **state);

struct child {
    pid_t pid;
    int rank; /* -1: a bystander */
    int orders, answers;
    bool reaped;
    struct counters before;
};

/* What a child's main thread used during one action, by the kernel's own counters. */
struct usage {
    int64_t start_ns, end_ns;
    struct counters used;
};

/* Both return when the child is ready, and pinned. Ranks count from 0, in order of starting. */
struct child *start_trainer(int cpu);
struct child *start_bystander(const char *name, int cpu);
/* Returns when the action has begun. */
void begin(struct child *child, enum action action, int64_t amount);
struct usage await(struct child *child);
/* Ends an action that runs until released. */
struct usage release(struct child *child);
struct usage perform(struct child *child, enum action action, int64_t amount);
/* Returns when it has left its CPU and does not want one. */
void await_absence(const struct child *child);
/* The columns of /proc/PID/schedstat. */
enum schedstat_column {
    SCHEDSTAT_CPU_NS,
    SCHEDSTAT_RUN_DELAY_NS,
    SCHEDSTAT_TURNS
};
int64_t schedstat(const struct child *child, enum schedstat_column column);
/* Returns when it has had so many more turns on its CPU. */
void await_turns(const struct child *child, int count);
/* Returns its wait status. */
int await_exit(struct child *child);

/* Makes the children's data file, none of it cached: `written` bytes, then a hole up to `size`. */
void make_data_file(size_t written, size_t size);

/* In full detail. Stopping fails the test if any record was lost. */
void start_trace(void);
void start_trace_with_stacks(void);
/* Adds the records that have come so far, unsorted, and returns whether more may follow. */
bool read_trace(void);
void stop_trace(void);
/* The steal time of the first usable CPU, from the start of the trace to its stop. */
int64_t stolen_in_trace_ns(void);

/* Selects records of a trainer's main thread. What is left out matches everything. */
struct query {
    const struct child *of;
    enum rankscope_kind kind;
    enum rankscope_thread_state state;
    const struct usage *during;
};

struct totals {
    int64_t count, length_ns, own_ns, run_delay_ns, throttled_ns;
    const struct rankscope_activity *longest;
};

#define QUERY(...) (&(const struct query){.of = __VA_ARGS__})

/* In order of starting. `*position` begins at 0. */
const struct rankscope_activity *next_record(const struct query *query, size_t *position);
struct totals sum_records(const struct query *query);
/* Fails the test if there is none. */
const struct rankscope_activity *longest(const struct query *query);
/* For how long the selected spans say that this process held the CPU, under this name. */
int64_t held_ns(const struct query *query, pid_t pid, const char *comm);

static inline int64_t length_of(const struct rankscope_activity *span)
{
    return span->end_ns - span->start_ns;
}
