/*
 * One verdict at a time inside the monitor. The loop copies a job's rows from the step table, a
 * trainer a turn, and a thread judges the copy. A saved incident has the same rows, so `why` on the
 * file says the same.
 */
#pragma once

#include "plugin/watch/step_table.h"

#include <pthread.h>

struct verdict_worker {
    struct service *service;
    struct step_table *table;
    /* Called on the loop when a judging or a saving has ended, with `result` and `error` set. */
    void (*on_done)(void *context);
    void *context;
    /* Optional. Called on the thread before the judging, and may add to the verdict's ranks. */
    bool (*amend)(void *context, struct verdict *verdict);
    struct viewer viewer; /* whose jobs of that name are judged */
    /* Of the records in a saved incident, which leaves the oldest out. 0 if it never saves. */
    uint64_t most_bytes;

    struct container container; /* against which a saved trace counts */
    char job[MAX_JOB_BYTES + 1];
    struct verdict verdict;
    char path[PATH_MAX]; /* where it was saved */
    int result;
    error_text error;
    bool is_busy, has_stacks, is_saving;

    enum {
        WORKER_SAMPLING, /* it reads the moment of stacks into the file */
        WORKER_MARKING,  /* it waits for the trace of the past to close */
        WORKER_COPYING,
        WORKER_SAVING, /* it reads that trace into the file */
    } stage;
    int64_t last_ns;
    struct trace *trace;
    struct buffer trainers; /* of struct trainer *, which that trace holds */
    int file_fd, done_fd;   /* the former is in memory */
    struct event *on_turn, *on_thread;
    pthread_t thread;
    bool has_thread, is_reading;
};

/* Set the first seven members before. Close it even on failure. */
int verdict_worker_open(struct verdict_worker *worker, error_text *error);
/* Waits for the thread, if it runs. */
void verdict_worker_close(struct verdict_worker *worker);

/*
 * Both only while it is not busy. The verdict has the trainers that ran in the last `last_ns`, and
 * an incident has the records of that time. `stacks` samples them for a moment first.
 */
void verdict_worker_judge(struct verdict_worker *worker, const char *job, int64_t last_ns,
                          bool stacks);
/* Saves what was last judged. */
void verdict_worker_save(struct verdict_worker *worker);
/* Frees the verdict, and lets go of its trainers. */
void verdict_worker_rest(struct verdict_worker *worker);
