/*
 * Reads one trainer's Python stacks, and those of its workers, from their memory. Such a read can
 * block for as long as the process's memory does, so each trainer's sampler has a thread of its
 * own.
 */
#pragma once

#include "proto/record/activity.h"

#define SAMPLER_MAX_WORKERS 32

struct sampler_plan {
    pid_t tid;         /* of the training thread */
    bool has_stepped;  /* its start-up is over */
    int64_t period_ns; /* of the training thread's samples, on average; the others take turns */
    int64_t sweep_ns;  /* how often to sample every thread. Each is 0 for never. */
    pid_t workers[SAMPLER_MAX_WORKERS]; /* 0: none */
};

/* Only processes that belong to `uid` are read, unless that is root. NULL on failure. */
struct sampler *sampler_start(pid_t pid, uint64_t start_ticks, uid_t uid,
                              const struct sampler_plan *plan);
void sampler_set_plan(struct sampler *sampler, const struct sampler_plan *plan);
/* Emits what it has read: Sample, Exception, Fact, Counter and Gap records. */
void sampler_drain(struct sampler *sampler, activity_sink sink, void *context);
/* The process has no Python that can be read, or has it no longer. */
bool sampler_has_ended(struct sampler *sampler);
/* Frees it, or leaves that to its thread if a read has blocked. Accepts NULL. */
void sampler_stop(struct sampler *sampler);
