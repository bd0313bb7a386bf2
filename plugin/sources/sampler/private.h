/* What the files of this folder share. All of it runs on a sampler's thread. */
#pragma once

#include "decoders/python/python.h"
#include "plugin/sources/sampler/sampler.h"
#include "proto/util/buffer.h"

#define MAX_SAMPLED_THREADS 256

struct target_thread {
    struct python_thread python;
    pid_t tid; /* the host's */
    int64_t sampled_ns;
};

/* Looking up a wait's name is costly, so the answers are kept. */
struct wait_names {
    uint64_t socket; /* an inode */
    char peer[64];
    int64_t next_peer_ns, next_mounts_ns;
    struct buffer mounts; /* each one's folder and type, with their NULs */
};

/* One process. Its descriptors stay bound to it, whatever later gets its pid. */
struct target {
    pid_t pid;
    uid_t uid;
    int folder_fd, memory_fd; /* in /proc */
    uint64_t base;            /* of the interpreter's ELF file */
    bool is_in_container;
    struct python python;
    struct buffer threads; /* of struct target_thread */
    int64_t listed_ns, forgot_ns;
    int syscall_fd; /* of its main thread */
    struct wait_names names;
};

/*
 * target.c. `base` is where to look first, or 0. Returns -ENOENT for a process without Python,
 * -ENOTSUP for an unknown one, and -EACCES if it may not be read. Close it even on failure.
 */
int target_open(struct target *target, struct memory *memory, pid_t pid, uid_t uid, uint64_t base);
void target_close(struct target *target);
/* Whether it has neither exited nor called exec. */
bool target_is_alive(const struct target *target);
/* Does nothing if the list is younger than `max_age_ns`. */
void target_list_threads(struct target *target, int64_t max_age_ns);
struct target_thread *target_find_thread(const struct target *target, pid_t tid);
/* Reads a file of its folder in /proc, and adds a NUL. Returns its size, or 0. */
size_t target_read_file(const struct target *target, const char *name, char *out, size_t size);

struct wait {
    const char *kind; /* "" for a thread that runs, or waits for a CPU */
    uint64_t call[3]; /* the system call's number, and its first arguments */
    char name[512], mount[256];
};

/* waits.c. The first is quick, and gives a thread that waits on descriptors WAIT_OTHER. */
void wait_read(struct target *target, pid_t tid, struct wait *wait);
/* `period_ns` bounds the time that it may spend on sockets' peers. */
void wait_name(struct target *target, struct wait *wait, int64_t period_ns);

/* environment.c: emits a Fact for the script, and for each limit and harmless variable. */
void environment_read(const struct target *target, activity_sink sink, void *context);
void emit_fact(const char *name, const char *text, activity_sink sink, void *context);
/* "3.12.1", or "3.13.0 free-threaded". */
error_text text_of_python(const struct python *python);

/* rounds.c: all that one sampler reads. Set the first two members, and zero the rest. */
struct rounds {
    activity_sink sink;
    void *context;

    struct memory memory;
    struct target trainer;
    struct worker {
        struct target target;
        bool is_open;
        int64_t retry_ns;
    } workers[SAMPLER_MAX_WORKERS];
    uint64_t count, next_worker, next_thread, torn;
    int64_t swept_ns, counted_ns, described_ns;
    bool has_stepped;
    uint64_t exception; /* that the training thread was handling at its last sample */
    int64_t exception_due_ns;
    char stack[PYTHON_STACK_BYTES];
};

/* Returns whether the trainer can be sampled. Close it in either case. */
bool rounds_open(struct rounds *rounds, pid_t pid, uint64_t start_ticks, uid_t uid);
/* Takes the samples that are due. Returns whether the trainer is still there. */
bool rounds_take(struct rounds *rounds, const struct sampler_plan *plan);
void rounds_close(struct rounds *rounds);
