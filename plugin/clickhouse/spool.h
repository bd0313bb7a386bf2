/*
 * The spool: batches that wait for the server, one file each, in a folder of bounded size. Its own
 * thread writes and syncs the files. One other thread puts batches, and one takes them.
 */
#pragma once

#include "plugin/clickhouse/batch.h"
#include "proto/util/base.h"

/* A batch is closed when it has reached this size. */
#define BATCH_BYTES MIB
/* There is a queue for each enum row_table, and this one for batches that the server refused. */
#define REFUSED_QUEUE TABLE_COUNT

struct spool_counts {
    uint64_t sent, spooled, refused, dropped; /* rows; `spooled` includes `refused` */
    uint64_t unsaved_steps;                   /* rows of `steps` that are only in memory */
    error_text drop_reason;                   /* the latest */
    error_text disk_error;                    /* empty while files can be written */
};

enum batch_outcome {
    BATCH_SENT,
    BATCH_RETRY,
    BATCH_REFUSED,
};

struct spool;

/*
 * Locks the folder, and queues the files that an earlier monitor left. `saved_fd` is a borrowed
 * eventfd, signalled when `unsaved_steps` falls to 0. Free the spool even on failure.
 */
int spool_open(struct spool **spool, const char *path, uint64_t limit_bytes, int saved_fd,
               error_text *error);
/* Waits until every batch from spool_put() is in its queue. No spool_put() may follow. */
void spool_drain(struct spool *spool);
/* Leaves the files on disk, and gives the final counts. */
void spool_free(struct spool *spool, struct spool_counts *counts);

/* These three never wait for the disk. The spool takes ownership of the uncompressed batch. */
void spool_put(struct spool *spool, struct batch *batch);
void spool_count_dropped(struct spool *spool, uint64_t rows, const char *reason);
struct spool_counts spool_counts(struct spool *spool);

/*
 * Takes a queue's oldest batches, up to `max_bytes` uncompressed but at least one, or returns NULL
 * if the queue is empty. Call spool_release() on the list before taking another.
 */
struct batch *spool_take(struct spool *spool, unsigned queue, size_t max_bytes, bool *has_more);
/* Appends the list's rows to `out`. A damaged batch leaves the list, and counts as dropped. */
int spool_read(struct spool *spool, struct batch **list, struct buffer *out, error_text *error);
/* Deletes the batches or queues them again. `was_posted`: the server may have got their rows. */
void spool_release(struct spool *spool, struct batch *list, enum batch_outcome outcome,
                   bool was_posted);
