/* Readers of /proc. None takes a lock that a stalled trainer could hold for long. */
#include "plugin/core/proc.h"

#include "proto/util/text.h"

#include <dirent.h>
#include <elf.h>
#include <fcntl.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PF_KTHREAD 0x00200000 /* among a task's flags */
#define MAX_DESCRIPTORS_SEARCHED 4096
/* As many processes as the probes can follow. Bounds the walk of a tree that keeps growing. */
#define MAX_DESCENDANTS ((size_t)32768)

struct path {
    char text[64];
};

static struct path path_of(pid_t pid, pid_t tid, const char *name)
{
    struct path path;

    if (tid)
        snprintf(path.text, sizeof(path.text), "/proc/%d/task/%d/%s", pid, tid, name);
    else
        snprintf(path.text, sizeof(path.text), "/proc/%d/%s", pid, name);
    return path;
}

int proc_open(pid_t pid, const char *name, int flags)
{
    return open(path_of(pid, 0, name).text, flags | O_CLOEXEC);
}

size_t proc_read(pid_t pid, pid_t tid, const char *name, void *out, size_t size)
{
    int fd = open(path_of(pid, tid, name).text, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? 0 : read(fd, out, size - 1);

    close_if_open(fd);
    ((char *)out)[MAX(got, 0)] = '\0';
    return (size_t)MAX(got, 0);
}

/* Appends the numbers of the line that starts with `key`, as int64_t. */
static size_t read_numbers(pid_t pid, pid_t tid, const char *name, const char *key,
                           struct buffer *numbers)
{
    FILE *file = fopen(path_of(pid, tid, name).text, "re");
    char *line = NULL, *end;
    size_t size = 0;

    while (file && getline(&line, &size, file) > 0) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        for (char *at = line + strlen(key);; at = end) {
            int64_t number = strtoll(at, &end, 10);

            if (end == at || !buffer_append(numbers, &number, sizeof(number)))
                break;
        }
        break;
    }
    free(line);
    if (file)
        fclose(file);
    return BUFFER_COUNT(numbers, int64_t);
}

static int64_t ticks_to_ns(const char *ticks)
{
    return strtoll(ticks, NULL, 10) * (SECOND_NS / sysconf(_SC_CLK_TCK));
}

bool proc_stat(pid_t pid, pid_t tid, struct proc_stat *stat)
{
    char text[1024], *field;

    proc_read(pid, tid, "stat", text, sizeof(text));
    char *open = strchr(text, '('), *rest = strrchr(text, ')');
    if (!open || !rest || rest < open || !rest[1])
        return false;
    *stat = (struct proc_stat){.state = rest[2]};
    memcpy(stat->comm, open + 1, MIN((size_t)(rest - open - 1), sizeof(stat->comm) - 1));
    for (int number = 2; (field = strsep(&rest, " ")); number++) {
        if (number == 4)
            stat->parent = (pid_t)strtol(field, NULL, 10);
        else if (number == 9)
            stat->is_kernel_thread = strtoul(field, NULL, 10) & PF_KTHREAD;
        else if (number == 14 || number == 15)
            stat->cpu_ns += ticks_to_ns(field);
        else if (number == 16 || number == 17)
            stat->children_cpu_ns += ticks_to_ns(field);
        else if (number == 20)
            stat->has_ended = stat->state == 'Z' && strtoul(field, NULL, 10) <= 1;
        else if (number == 22)
            stat->start_ticks = strtoull(field, NULL, 10);
    }
    return true;
}

pid_t proc_parent(pid_t pid)
{
    struct proc_stat stat;

    return proc_stat(pid, pid, &stat) ? stat.parent : 0;
}

static bool was_started_with_privileges(pid_t pid)
{
    Elf64_auxv_t vector[64];
    size_t count = proc_read(pid, 0, "auxv", vector, sizeof(vector)) / sizeof(vector[0]);

    for (size_t i = 0; i < count; i++)
        if (vector[i].a_type == AT_SECURE)
            return vector[i].a_un.a_val;
    return false;
}

bool proc_belongs_to(pid_t pid, uid_t uid)
{
    struct buffer ids = {0};
    bool same = read_numbers(pid, 0, "status", "Uid:", &ids) > 0;

    BUFFER_EACH(const int64_t, id, &ids)
        same &= *id == uid;
    buffer_free(&ids);
    return same && !was_started_with_privileges(pid);
}

/* The /proc files of a process that is not dumpable belong to root. */
bool proc_is_dumpable_by(pid_t pid, uid_t uid)
{
    struct stat status;

    return !stat(path_of(pid, 0, "maps").text, &status) && status.st_uid == uid;
}

/* The number at `index` on the line that starts with `key`, or -1 if there is none. */
static int64_t read_number(pid_t pid, const char *name, const char *key, size_t index)
{
    struct buffer numbers = {0};
    size_t count = read_numbers(pid, 0, name, key, &numbers);
    int64_t number = index < count ? ((int64_t *)numbers.data)[index] : -1;

    buffer_free(&numbers);
    return number;
}

bool proc_ids(pid_t pid, uid_t *uid, gid_t *gid)
{
    *uid = (uid_t)read_number(pid, "status", "Uid:", 1);
    *gid = (gid_t)read_number(pid, "status", "Gid:", 1);
    return *uid != (uid_t)-1 && *gid != (gid_t)-1;
}

pid_t proc_process_of(pid_t tid)
{
    return (pid_t)read_number(tid, "status", "Tgid:", 0);
}

void proc_groups(pid_t pid, struct buffer *groups)
{
    struct buffer ids = {0};

    read_numbers(pid, 0, "status", "Groups:", &ids);
    BUFFER_EACH(int64_t, id, &ids)
        buffer_append(groups, &(gid_t){(gid_t)*id}, sizeof(gid_t));
    buffer_free(&ids);
}

mode_t proc_umask(pid_t pid)
{
    char text[256];

    proc_read(pid, 0, "status", text, sizeof(text));
    const char *line = strstr(text, "\nUmask:");
    return line ? (mode_t)strtoul(line + strlen("\nUmask:"), NULL, 8) : 077;
}

pid_t proc_own_thread_id(pid_t pid, pid_t tid)
{
    struct buffer ids = {0};
    size_t count = read_numbers(pid, tid, "status", "NSpid:", &ids);
    pid_t own = count > 1 ? (pid_t)((int64_t *)ids.data)[count - 1] : 0;

    buffer_free(&ids);
    return own;
}

int64_t proc_io_bytes(pid_t pid)
{
    int64_t read = read_number(pid, "io", "rchar:", 0);
    int64_t written = read_number(pid, "io", "wchar:", 0);

    return MAX(read, 0) + MAX(written, 0);
}

bool proc_sleeps_on_futex(pid_t pid, pid_t tid)
{
    char function[128];

    proc_read(pid, tid, "wchan", function, sizeof(function));
    return strstr(function, "futex");
}

int64_t proc_clock_offset_ns(pid_t pid)
{
    struct buffer parts = {0};
    int64_t offset_ns = 0;

    if (read_numbers(pid, 0, "timens_offsets", "monotonic", &parts) == 2)
        offset_ns = ((int64_t *)parts.data)[0] * SECOND_NS + ((int64_t *)parts.data)[1];
    buffer_free(&parts);
    return offset_ns;
}

bool proc_has_descriptor(pid_t pid, const char *link_prefix)
{
    DIR *listing = opendir(path_of(pid, 0, "fd").text);
    ssize_t length = (ssize_t)strlen(link_prefix);
    bool found = false;
    char link[64];

    for (int i = 0; listing && !found && i < MAX_DESCRIPTORS_SEARCHED; i++) {
        const struct dirent *entry = readdir(listing);

        if (!entry)
            break;
        found = readlinkat(dirfd(listing), entry->d_name, link, sizeof(link)) >= length &&
                !memcmp(link, link_prefix, (size_t)length);
    }
    if (listing)
        closedir(listing);
    return found;
}

static bool mounts_hide_processes(const char *mounts)
{
    FILE *file = setmntent(mounts, "re");
    struct mntent mount;
    bool hides = !file;
    char text[4096];

    /* The last mount on /proc is the one that shows. */
    while (file && getmntent_r(file, &mount, text, sizeof(text)))
        if (!strcmp(mount.mnt_dir, "/proc"))
            hides = strcmp(mount.mnt_type, "proc") != 0 || hasmntopt(&mount, "hidepid");
    if (file)
        endmntent(file);
    return hides;
}

bool proc_hides_others_from(pid_t pid)
{
    return proc_own_thread_id(pid, 0) || mounts_hide_processes("/proc/self/mounts") ||
           mounts_hide_processes(path_of(pid, 0, "mounts").text);
}

void proc_list(pid_t pid, struct buffer *ids)
{
    DIR *listing = opendir(pid ? path_of(pid, 0, "task").text : "/proc");
    uint64_t number;

    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (text_to_number(entry->d_name, INT32_MAX, &number))
            buffer_append(ids, &(pid_t){(pid_t)number}, sizeof(pid_t));
    if (listing)
        closedir(listing);
}

static void add_children(pid_t pid, struct buffer *numbers)
{
    struct buffer tids = {0};

    proc_list(pid, &tids);
    BUFFER_EACH(const pid_t, tid, &tids)
        read_numbers(pid, *tid, "children", "", numbers);
    buffer_free(&tids);
}

void proc_descendants(pid_t pid, struct buffer *pids)
{
    struct buffer found = {0};

    if (access("/proc/thread-self/children", F_OK)) {
        proc_list(0, pids);
        return;
    }
    add_children(pid, &found);
    for (size_t i = 0; i < MIN(BUFFER_COUNT(&found, int64_t), MAX_DESCENDANTS); i++) {
        pid = (pid_t)((int64_t *)found.data)[i];
        buffer_append(pids, &pid, sizeof(pid));
        add_children(pid, &found);
    }
    buffer_free(&found);
}
