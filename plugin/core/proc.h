/* Reads /proc. A process may exit at any moment. A `tid` of 0 stands for the whole process. */
#pragma once

#include "proto/record/holders.h"
#include "proto/util/buffer.h"

#include <sys/types.h>

struct proc_stat {
    pid_t parent;
    char state;           /* as ps shows it: R, S, D, T, t, Z */
    uint64_t start_ticks; /* with the pid, this identifies a process uniquely */
    bool has_ended;       /* a zombie, with no other thread still running */
    bool is_kernel_thread;
    int64_t cpu_ns, children_cpu_ns; /* the latter counts only children that were waited for */
    char comm[COMM_BYTES];
};

/* Reads a file, and adds a NUL. Returns its size, which is 0 if it cannot be read. */
size_t proc_read(pid_t pid, pid_t tid, const char *name, void *out, size_t size);
int proc_open(pid_t pid, const char *name, int flags);
/* Returns whether the thread exists. If so, fills `stat`. */
bool proc_stat(pid_t pid, pid_t tid, struct proc_stat *stat);
/* 0 if the process has no parent, or is gone. */
pid_t proc_parent(pid_t pid);
/* Whether a process that connected as `uid` still is that user's, and has gained no privilege. */
bool proc_belongs_to(pid_t pid, uid_t uid);
bool proc_is_dumpable_by(pid_t pid, uid_t uid);
/* Returns whether the process exists. If so, sets its effective ids. */
bool proc_ids(pid_t pid, uid_t *uid, gid_t *gid);
pid_t proc_process_of(pid_t tid);
/* Appends each supplementary group as a gid_t. */
void proc_groups(pid_t pid, struct buffer *groups);
/* 077 if it cannot be read. */
mode_t proc_umask(pid_t pid);
/* The thread's id in its own PID namespace; 0 if that is the monitor's, or the thread is gone. */
pid_t proc_own_thread_id(pid_t pid, pid_t tid);
/* Bytes read and written by the process and the children it has waited for; 0 if unreadable. */
int64_t proc_io_bytes(pid_t pid);
bool proc_sleeps_on_futex(pid_t pid, pid_t tid);
/* How far the process's CLOCK_MONOTONIC is ahead of the host's, as in a restored container. */
int64_t proc_clock_offset_ns(pid_t pid);
bool proc_has_descriptor(pid_t pid, const char *link_prefix);
/* Whether /proc hides other users' processes from process `pid`. */
bool proc_hides_others_from(pid_t pid);
/*
 * Appends each descendant as a pid_t, parents first; some may be missed while others exit. On a
 * kernel without CONFIG_PROC_CHILDREN, appends every process of the host.
 */
void proc_descendants(pid_t pid, struct buffer *pids);
/* Appends each thread of the process as a pid_t; if `pid` is 0, each process of the host. */
void proc_list(pid_t pid, struct buffer *ids);
