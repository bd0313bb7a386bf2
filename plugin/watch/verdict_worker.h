/*
 * One verdict at a time inside the monitor. The loop copies the flight recorder into memory, a page
 * a turn, and a thread judges and saves that copy, so `why` on the file says the same.
 */
#pragma once

#include "plugin/service/service.h"
#include "plugin/verdict/verdict.h"

#include <pthread.h>

struct verdict_worker {
    struct service *service;
    /* Called on the loop when a judging or a saving has ended, with `result` and `error` set. */
    void (*on_done)(void *context);
    void *context;
    /* Optional. Called on the thread with the verdict on the copy, which it may replace. */
    int (*amend)(void *context, struct verdict *verdict, error_text *error);
    struct viewer viewer; /* whose jobs of that name are judged */
    uint64_t most_bytes;  /* of the copy, which leaves the oldest records out; 0 for no limit */

    struct container container; /* against which a saved trace counts */
    char job[MAX_JOB_BYTES + 1];
    struct verdict verdict;
    char path[PATH_MAX]; /* where it was saved */
    int result;
    error_text error;
    bool is_busy, has_stacks, is_saving;

    int64_t last_ns; /* of the past, if that is still to be asked for; else 0 */
    struct trace *trace;
    int copy_fd, done_fd;
    struct event *on_page, *on_thread;
    pthread_t thread;
    bool has_thread, is_reading;
};

/* Set the first six members before. Close it even on failure. */
int verdict_worker_open(struct verdict_worker *worker, error_text *error);
/* Waits for the thread, if it runs. */
void verdict_worker_close(struct verdict_worker *worker);

/* Both only while it is not busy. `stacks` samples them for a moment first. */
void verdict_worker_judge(struct verdict_worker *worker, const char *job, int64_t last_ns,
                          bool stacks);
/* Saves what was last judged. */
void verdict_worker_save(struct verdict_worker *worker);
/* Frees the copy and its verdict. */
void verdict_worker_rest(struct verdict_worker *worker);
