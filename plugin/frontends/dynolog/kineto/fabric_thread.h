/*
 * Answers ipcfabric's datagrams on a thread of its own. Kineto waits 80 ms, and after one late
 * answer stays a poll behind for good; a turn of the monitor's loop can take longer.
 */
#pragma once

#include "plugin/frontends/dynolog/kineto/config.h"

struct fabric_thread;
struct kineto_request;

/* A config for one process's next poll. */
struct offer {
    struct kineto_request *kineto_request; /* only handed back */
    pid_t pid;
    uid_t uid;
    uint64_t start_ticks;
    struct kineto_options request;
    int64_t shared_start_ns; /* Unix time; what the other ranks get, or 0 */
};

/* A poll that has been answered. */
struct answered {
    pid_t pid;
    uid_t uid;
    int error; /* why the answer could not be sent; EXDEV for a sender with another directory */
    bool is_free;
    bool is_too_late, is_behind; /* for the start time that was asked; for the shared one */
    int64_t job_id, at_ns, unix_ns;
    struct kineto_request *kineto_request; /* whose offer it has used up, or NULL */
    int64_t start_unix_ns;                 /* that it was given */
};

/* `fd` stays the caller's. `path` is what it is bound to, or "" for the abstract name. */
int fabric_thread_new(struct fabric_thread **fabric_thread, int fd, const char *path,
                      error_text *error);
void fabric_thread_free(struct fabric_thread *fabric_thread);
/* An eventfd that is written when there is something to collect. */
int fabric_thread_news_fd(const struct fabric_thread *fabric_thread);
/* Moves each struct answered into an empty buffer. */
void fabric_thread_collect(struct fabric_thread *fabric_thread, struct buffer *answered);
/* How many have been queued for collection since the start. */
uint64_t fabric_thread_count(struct fabric_thread *fabric_thread);

/* Copies both. `text` is the config without its start time. */
bool fabric_thread_offer(struct fabric_thread *fabric_thread, const struct offer *offer,
                         const char *text);
/* False if a poll has already used it up. */
bool fabric_thread_withdraw(struct fabric_thread *fabric_thread,
                            const struct kineto_request *kineto_request);
