/* Reads Ascend capture folders as the clocks and channels that a live trainer would send. */
#pragma once

#include "ipc/identity.h"
#include "proto/record/activity.h"
#include "proto/util/buffer.h"

#include <limits.h>
#include <rankscope/device.h>

/* A callback that fails must describe the error itself. Reading then stops. */
struct capture_sink {
    int (*clock)(void *context, const struct rankscope_clock *clock);
    /* A size of 0 ends the channel's stream. */
    int (*bytes)(void *context, uint32_t channel, uint32_t device_id, const void *data,
                 size_t size);
    /* Something about the capture that a user should know. */
    void (*note)(void *context, const char *text);
    void (*progress)(void *context, uint64_t done_bytes, uint64_t total_bytes);
    void *context;
    /* Optional. A Group record, at the Unix time at which the capture began. */
    activity_sink group;
};

/* One PROF_ or JOB folder: one profiled period of one process. */
struct capture {
    char *path;
    const char *name;    /* for messages: its path below the folder that was named, or "" */
    struct buffer files; /* of struct capture_file, by stream and slice */
    uint64_t bytes;      /* of those files */
    uint64_t start_us;   /* 0 if unknown */
    int chip;            /* -1 if unknown */
    uint32_t device_id;  /* the lowest id among its devices */

    char host[HOST_NAME_MAX + 1];
    uint32_t pid;
    struct identity identity;
    bool has_rank;
    bool continues; /* it is a later period of the same trainer as the capture before it */
};

struct capture_set {
    struct buffer captures; /* of struct capture, by attempt, rank and time */
    uint64_t done_bytes, total_bytes;
};

/*
 * `path` is a capture, one of its host, device or data folders, or a folder with captures anywhere
 * below it. They become the trainers of one job. Free the set even on failure.
 */
int capture_set_find(struct capture_set *set, const char *path, const struct capture_sink *sink,
                     error_text *error);
void capture_set_free(struct capture_set *set);

/*
 * Sends the files merged by time, with the host's a little ahead, so that a decoder's memory does
 * not grow with the capture. In place of each record that is known to be missing, it sends an
 * unreadable record, so that the decoder reports a Gap at that place.
 */
int capture_read(struct capture_set *set, const struct capture *capture,
                 const struct capture_sink *sink, error_text *error);
