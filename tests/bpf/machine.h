/* What the tests ask of the machine: rights, the files of /proc and /sys, and control groups. */
#pragma once

#include "proto/util/base.h"

#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <unistd.h>

#undef fail /* cmocka has one too */
#include <cmocka.h>

/* Only a broken test waits this long, even under emulation on a busy host. */
#define TIMEOUT_NS (120 * SECOND_NS)

#define UNTIL(condition)                                                                           \
    for (int64_t limit_ns = monotonic_ns() + TIMEOUT_NS; !(condition); usleep(5000))               \
        if (monotonic_ns() > limit_ns)                                                             \
    fail_test("timed out waiting for %s", #condition)

_Noreturn void fail_test(const char *format, ...) PRINTF_LIKE(1, 2);
/* Skips the test aloud, or fails it where CI is set. */
void need(bool present, const char *what);
void need_probes(bool working, const char *why_not);
bool in_guest(void);
/* Skips the test aloud anywhere but in a guest of scripts/run-guest. */
void need_guest(const char *because);
/* Prints both figures, which must be above 0 and within `percent` of the kernel's. */
void assert_agrees(const char *what, int64_t ours, int64_t kernels, double percent);

/* The first, second... CPU that this process may use. */
int usable_cpu(int index);
/* The time that a hypervisor has taken from a CPU, in whole clock ticks. */
int64_t stolen_ns(int cpu);

/* The text is valid until the next call; it is "" if the file cannot be read. */
const char *read_text(const char *path_format, ...) PRINTF_LIKE(1, 2);
void write_text(const char *path, const char *format, ...) PRINTF_LIKE(2, 3);
/* Adds up, over the lines that begin with `prefix`, the number in a column; the first is 0. */
int64_t sum_column(const char *text, const char *prefix, int column);
pid_t find_kernel_thread(const char *name);

struct cgroup {
    char path[PATH_MAX];
    bool is_v2;
};

/* Beneath this process's own. With a NULL controller, in the unified hierarchy. */
const struct cgroup *cgroup_new(const char *controller);
/* A child with the same controller, after which the parent can hold no process itself. */
const struct cgroup *cgroup_new_child(const struct cgroup *parent, const char *controller);
void cgroup_set(const struct cgroup *group, const char *file, int64_t value);
/* A quota or a limit of 0 lifts it. */
void cgroup_limit_cpu(const struct cgroup *group, int quota_us, int period_us);
void cgroup_limit_memory(const struct cgroup *group, size_t bytes);
int64_t cgroup_cpu_stat(const struct cgroup *group, const char *key);
int64_t cgroup_throttled_ns(const struct cgroup *group);
/* Their processes must have ended. */
void cgroups_remove(void);
