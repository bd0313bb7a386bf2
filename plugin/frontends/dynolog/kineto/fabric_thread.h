/*
 * Answers ipcfabric's datagrams on a thread of its own. Kineto waits 80 ms, and after one late
 * answer stays a poll behind for good; a turn of the monitor's loop can take longer.
 */
#pragma once

#include "plugin/frontends/dynolog/kineto/request.h"

struct fabric_thread;

/* A config for one process's next poll. */
struct offer {
    struct kineto_request *request; /* the thread only hands it back */
    pid_t pid;
    uid_t uid;
    uint64_t start_ticks;
    struct kineto_options options; /* its log_file is not valid */
    int64_t shared_start_ns;       /* Unix time; what the other ranks get, or 0 */
};

struct answered_poll {
    struct poll_event event; /* timed on arrival, so that queueing does not distort the period */
    uid_t uid;
    int64_t unix_ns;
    int result; /* of sending the answer; -EXDEV for a sender with another directory */
    struct kineto_request *request; /* whose offer it took, or NULL */
    int64_t start_unix_ns;          /* that it was given */
    bool is_too_late;               /* for the start time that the user asked for */
    bool missed_shared_start;
};

/* `fd` stays the caller's. It is bound to `path`, or "" if abstract. Free `*thread` either way. */
int fabric_thread_new(struct fabric_thread **thread, int fd, const char *path, error_text *error);
void fabric_thread_free(struct fabric_thread *thread);
/* An eventfd that is readable when there is something to collect. */
int fabric_thread_event_fd(const struct fabric_thread *thread);
/* Moves each struct answered_poll into an empty buffer. */
void fabric_thread_collect(struct fabric_thread *thread, struct buffer *polls);
/* How many polls have been queued for collection since the start. */
uint64_t fabric_thread_count(struct fabric_thread *thread);

/* Copies both. `text` is the config without its start time. False when out of memory. */
bool fabric_thread_offer(struct fabric_thread *thread, const struct offer *offer, const char *text);
/* -ENOENT if a poll has already taken the offer. */
int fabric_thread_withdraw(void *thread, const struct kineto_request *request);
