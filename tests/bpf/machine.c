/* Rights, the files of /proc and /sys, and control groups of either version. */
#include "tests/bpf/machine.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define CGROUPS "/sys/fs/cgroup"

static struct cgroup groups[4];
static size_t group_count;

void fail_test(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vprint_error(format, arguments);
    va_end(arguments);
    print_error("\n");
    _fail(__FILE__, __LINE__);
    abort();
}

void need(bool present, const char *what)
{
    if (present)
        return;
    if (getenv("CI"))
        fail_test("CI is set, and this test needs %s", what);
    print_message("skipped: this test needs %s\n", what);
    skip();
}

void need_probes(bool working, const char *why_not)
{
    char what[600];

    snprintf(what, sizeof(what), "the probes (%s)", why_not);
    need(working, what);
}

bool in_guest(void)
{
    return getenv("RANKSCOPE_TEST_GUEST");
}

void need_guest(const char *because)
{
    if (in_guest())
        return;
    print_message("skipped: it %s, so it runs only in `scripts/check --kernels`\n", because);
    skip();
}

void assert_agrees(const char *what, int64_t ours, int64_t kernels, double percent)
{
    double off = kernels > 0 ? 100.0 * (double)(ours - kernels) / (double)kernels : 0;

    print_message("measured: %s: %" PRId64 " against %" PRId64 " (%+.2f%%)\n", what, ours, kernels,
                  off);
    if (kernels <= 0 || off > percent || off < -percent)
        fail_test("%s: they must be above 0 and agree within %g%%", what, percent);
}

int usable_cpu(int index)
{
    cpu_set_t cpus;

    assert_return_code(sched_getaffinity(0, sizeof(cpus), &cpus), errno);
    need(CPU_COUNT(&cpus) > index, "two CPUs");
    for (int cpu = 0;; cpu++)
        if (CPU_ISSET(cpu, &cpus) && !index--)
            return cpu;
}

int64_t stolen_ns(int cpu)
{
    char row[16];

    snprintf(row, sizeof(row), "cpu%d ", cpu);
    return sum_column(read_text("/proc/stat"), row, 8) * (SECOND_NS / sysconf(_SC_CLK_TCK));
}

const char *read_text(const char *path_format, ...)
{
    static char text[MIB];
    char path[PATH_MAX];
    va_list arguments;
    FILE *file;

    va_start(arguments, path_format);
    vsnprintf(path, sizeof(path), path_format, arguments);
    va_end(arguments);
    file = fopen(path, "re");
    text[file ? fread(text, 1, sizeof(text) - 1, file) : 0] = '\0';
    if (file)
        fclose(file);
    return text;
}

void write_text(const char *path, const char *format, ...)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC), written;
    va_list arguments;

    va_start(arguments, format);
    written = fd < 0 ? -1 : vdprintf(fd, format, arguments);
    va_end(arguments);
    if (written < 0)
        fail_test("cannot write to %s: %s", path, strerror(errno));
    close(fd);
}

int64_t sum_column(const char *text, const char *prefix, int column)
{
    int64_t sum = 0;

    for (const char *at = text; *at; at = strchrnul(at, '\n')) {
        at += strspn(at, " \n");
        if (strncmp(at, prefix, strlen(prefix)) != 0)
            continue;
        for (int i = 0; i < column; i++) {
            at += strcspn(at, " \t\n");
            at += strspn(at, " \t");
        }
        sum += *at == '\n' ? 0 : strtoll(at, NULL, 10);
    }
    return sum;
}

pid_t find_kernel_thread(const char *name)
{
    DIR *folder = opendir("/proc");
    const struct dirent *entry;
    char wanted[64];
    pid_t pid = 0;

    snprintf(wanted, sizeof(wanted), "(%s)", name);
    while (!pid && folder && (entry = readdir(folder)))
        if (strstr(read_text("/proc/%s/stat", entry->d_name), wanted) &&
            !*read_text("/proc/%s/cmdline", entry->d_name))
            pid = (pid_t)strtol(entry->d_name, NULL, 10);
    if (folder)
        closedir(folder);
    need(pid, "a /proc that shows kernel threads");
    return pid;
}

static const char *path_in(const struct cgroup *group, const char *file)
{
    static char path[PATH_MAX];

    assert_in_range(snprintf(path, sizeof(path), "%s/%s", group->path, file), 1, PATH_MAX - 1);
    return path;
}

static bool lists(const char *list, const char *word)
{
    for (size_t length; *list; list += length + !!list[length]) {
        length = strcspn(list, ", \n");
        if (length == strlen(word) && !strncmp(list, word, length))
            return true;
    }
    return false;
}

static bool find_own_cgroup(struct cgroup *own, const char *controller)
{
    const char *unified = access(CGROUPS "/unified", F_OK) ? "" : "unified";
    char lines[PATH_MAX], *rest = lines, *path;

    snprintf(lines, sizeof(lines), "%.*s", PATH_MAX - 1, read_text("/proc/self/cgroup"));
    while ((path = strsep(&rest, "\n")) && *path) {
        const char *controllers;

        strsep(&path, ":");
        controllers = strsep(&path, ":");
        own->is_v2 = !*controllers;
        snprintf(own->path, sizeof(own->path), CGROUPS "/%s%s", own->is_v2 ? unified : controllers,
                 path);
        if (!controller ? own->is_v2
                        : lists(own->is_v2 ? read_text("%s/cgroup.subtree_control", own->path)
                                           : controllers,
                                controller))
            return true;
    }
    return false;
}

static const struct cgroup *make_beneath(const struct cgroup *parent)
{
    struct cgroup *group = &groups[group_count];
    char name[64];

    assert_true(group_count < COUNT_OF(groups));
    snprintf(name, sizeof(name), "rankscope-test-%d-%zu", getpid(), group_count);
    snprintf(group->path, sizeof(group->path), "%s", path_in(parent, name));
    group->is_v2 = parent->is_v2;
    need(!mkdir(group->path, 0755), "the right to make a cgroup beneath its own");
    group_count++;
    return group;
}

const struct cgroup *cgroup_new(const char *controller)
{
    struct cgroup own = {0};

    need(find_own_cgroup(&own, controller), "a cgroup whose children have the controller");
    return make_beneath(&own);
}

const struct cgroup *cgroup_new_child(const struct cgroup *parent, const char *controller)
{
    if (parent->is_v2)
        write_text(path_in(parent, "cgroup.subtree_control"), "+%s", controller);
    return make_beneath(parent);
}

void cgroup_set(const struct cgroup *group, const char *file, int64_t value)
{
    write_text(path_in(group, file), "%" PRId64, value);
}

void cgroup_limit_cpu(const struct cgroup *group, int quota_us, int period_us)
{
    if (group->is_v2) {
        write_text(path_in(group, "cpu.max"), quota_us ? "%d %d" : "max", quota_us, period_us);
        return;
    }
    if (quota_us)
        cgroup_set(group, "cpu.cfs_period_us", period_us);
    cgroup_set(group, "cpu.cfs_quota_us", quota_us ? quota_us : -1);
}

void cgroup_limit_memory(const struct cgroup *group, size_t bytes)
{
    cgroup_set(group, group->is_v2 ? "memory.max" : "memory.limit_in_bytes",
               bytes ? (int64_t)bytes : INT64_MAX);
}

int64_t cgroup_cpu_stat(const struct cgroup *group, const char *key)
{
    return sum_column(read_text("%s/cpu.stat", group->path), key, 1);
}

int64_t cgroup_throttled_ns(const struct cgroup *group)
{
    return group->is_v2 ? cgroup_cpu_stat(group, "throttled_usec") * US_NS
                        : cgroup_cpu_stat(group, "throttled_time");
}

void cgroups_remove(void)
{
    while (group_count) {
        const char *path = groups[--group_count].path;

        UNTIL(!rmdir(path));
    }
}
