/*
 * Answers ipcfabric's datagrams on a thread of its own. Kineto waits 80 ms, and after one late
 * answer stays a poll behind for good; a turn of the monitor's loop can take longer.
 */
#pragma once

#include "plugin/frontends/dynolog/kineto/kineto_config.h"

struct answerer;
struct delivery;

/* A config for one process's next poll. */
struct offer {
    struct delivery *delivery; /* only handed back */
    pid_t pid;
    uid_t uid;
    uint64_t start_ticks;
    struct kineto_request request;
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
    struct delivery *delivery; /* whose offer it has used up, or NULL */
    int64_t start_unix_ns;     /* that it was given */
};

/* `fd` stays the caller's. `path` is what it is bound to, or "" for the abstract name. */
int answerer_new(struct answerer **answerer, int fd, const char *path, error_text *error);
void answerer_free(struct answerer *answerer);
/* An eventfd that is written when there is something to collect. */
int answerer_news_fd(const struct answerer *answerer);
/* Moves each struct answered into an empty buffer. */
void answerer_collect(struct answerer *answerer, struct buffer *answered);
/* How many have been queued for collection since the start. */
uint64_t answerer_count(struct answerer *answerer);

/* Copies both. `text` is the config without its start time. */
bool answerer_offer(struct answerer *answerer, const struct offer *offer, const char *text);
/* False if a poll has already used it up. */
bool answerer_withdraw(struct answerer *answerer, const struct delivery *delivery);
