/* Opens a process's memory, finds its interpreter, and keeps the list of its threads. */
#include "plugin/core/proc.h"
#include "plugin/sources/sampler/private.h"

#include <fcntl.h>
#include <stdio.h>

/* Code that a program makes and frees at run time may leave a wrong name in the cache. */
#define NAMES_TTL_NS (120 * SECOND_NS)

/* The descriptor is bound to one address space, so after an exec it reads nothing. */
static bool read_memory(void *context, uint64_t address, void *out, size_t size)
{
    const struct target *target = context;

    return address <= INT64_MAX &&
           pread(target->memory_fd, out, size, (off_t)address) == (ssize_t)size;
}

/* The targets of one sampler share a cache. */
static void select_memory(struct target *target)
{
    target->python.memory->read = read_memory;
    target->python.memory->context = target;
}

size_t target_read_file(const struct target *target, const char *name, char *out, size_t size)
{
    int fd = openat(target->folder_fd, name, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? 0 : read(fd, out, size - 1);

    close_if_open(fd);
    out[MAX(got, 0)] = '\0';
    return (size_t)MAX(got, 0);
}

/* Of libpython, or else of the program, which is the first file. */
static uint64_t find_base(const struct target *target)
{
    int fd = openat(target->folder_fd, "maps", O_RDONLY | O_CLOEXEC);
    FILE *maps = fd < 0 ? NULL : fdopen(fd, "r");
    uint64_t base = 0;
    char line[1024];

    if (!maps) {
        close_if_open(fd);
        return 0;
    }
    while (fgets(line, sizeof(line), maps)) {
        const char *file = strrchr(line, '/');

        if (!file || !strstr(line, "p 00000000 "))
            continue;
        bool is_library = !strncmp(file, "/libpython", strlen("/libpython")) &&
                          strncmp(file, "/libpython3.so", strlen("/libpython3.so")) != 0;
        if (is_library || !base)
            base = strtoull(line, NULL, 16);
        if (is_library)
            break;
    }
    fclose(maps);
    return base;
}

int target_open(struct target *target, struct memory *memory, pid_t pid, uid_t uid, uint64_t base)
{
    *target = (struct target){.pid = pid,
                              .uid = uid,
                              .folder_fd = proc_open(pid, "", O_PATH),
                              .base = base,
                              .python.memory = memory,
                              .forgot_ns = monotonic_ns(),
                              .syscall_fd = -1};
    target->memory_fd = openat(target->folder_fd, "mem", O_RDONLY | O_CLOEXEC);
    if (target->memory_fd < 0)
        return errno == EACCES || errno == EPERM ? -EACCES : -ENOENT;
    /* After the opening, so that it covers the address space that will be read. */
    if (uid && !(proc_belongs_to(pid, uid) && proc_is_dumpable_by(pid, uid)))
        return -EACCES;
    target->is_in_container = proc_own_thread_id(pid, 0);
    select_memory(target);
    if (base && !python_open(&target->python, memory, base))
        return 0;
    target->base = find_base(target);
    return python_open(&target->python, memory, target->base);
}

void target_close(struct target *target)
{
    python_forget(&target->python);
    buffer_free(&target->threads);
    buffer_free(&target->names.mounts);
    close_if_open(target->folder_fd);
    close_if_open(target->memory_fd);
    close_if_open(target->syscall_fd);
}

bool target_is_alive(const struct target *target)
{
    char byte;

    return pread(target->memory_fd, &byte, 1, (off_t)target->base) == 1;
}

/* Returns 0 unless it is one of the process's threads. */
static pid_t find_host_tid(const struct target *target, const struct python_thread *thread)
{
    struct buffer tids = {0};
    pid_t found = 0;
    char path[32];

    snprintf(path, sizeof(path), "task/%u", thread->tid);
    if (target->is_in_container)
        proc_list(target->pid, &tids);
    else if (!faccessat(target->folder_fd, path, F_OK, 0))
        found = (pid_t)thread->tid;
    BUFFER_EACH(const pid_t, tid, &tids)
        if (!found && proc_own_thread_id(target->pid, *tid) == (pid_t)thread->tid)
            found = *tid;
    buffer_free(&tids);
    /* After a fork, some versions still have the parent's id for the main thread. */
    return !found && thread->is_main ? target->pid : found;
}

static const struct target_thread *find_known(const struct target *target,
                                              const struct python_thread *thread)
{
    BUFFER_EACH(const struct target_thread, known, &target->threads)
        if (known->python.state == thread->state && known->python.tid == thread->tid &&
            known->python.ident == thread->ident)
            return known;
    return NULL;
}

void target_list_threads(struct target *target, int64_t max_age_ns)
{
    struct python_thread found[MAX_SAMPLED_THREADS];
    int64_t now_ns = monotonic_ns();
    struct buffer threads = {0};

    select_memory(target);
    if (now_ns - target->listed_ns < max_age_ns)
        return;
    if (now_ns - target->forgot_ns > NAMES_TTL_NS) {
        python_forget(&target->python);
        target->forgot_ns = now_ns;
    }
    size_t count = python_list_threads(&target->python, found, COUNT_OF(found));
    if (!count)
        return;
    target->listed_ns = now_ns;
    for (size_t i = 0; i < count; i++) {
        const struct target_thread *known = find_known(target, &found[i]);
        const struct target_thread thread =
            known ? *known
                  : (struct target_thread){.python = found[i],
                                           .tid = find_host_tid(target, &found[i])};

        if (thread.tid)
            buffer_append(&threads, &thread, sizeof(thread));
    }
    buffer_free(&target->threads);
    target->threads = threads;
}

struct target_thread *target_find_thread(const struct target *target, pid_t tid)
{
    BUFFER_EACH(struct target_thread, thread, &target->threads)
        if (thread->tid == tid)
            return thread;
    return NULL;
}
