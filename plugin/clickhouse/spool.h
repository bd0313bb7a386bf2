/*
 * The spool: batches that wait for the server, a file each, in a folder of bounded size. A thread
 * of its own writes and syncs them. One other thread puts, and one takes.
 */
#pragma once

#include "plugin/clickhouse/batch.h"
#include "proto/util/base.h"

/* A batch is closed when it has reached this size. */
#define BATCH_BYTES MIB

struct spool_counts {
    uint64_t sent, spooled, refused, dropped; /* rows; those refused are among those spooled */
    uint64_t unsaved_steps;                   /* rows of `steps` that are only in memory */
    error_text why_dropped;                   /* the last time */
    error_text disk_trouble;                  /* empty while files can be written */
};

struct spool;

/* Locks the folder, and finds what an earlier monitor left there. Free the spool even on failure.
 */
int spool_open(struct spool **spool, const char *path, uint64_t limit_bytes, error_text *error);
/* Waits until all that was put can be taken. Nothing may be put after it. */
void spool_drain(struct spool *spool);
/* `last` may be NULL. What is on disk stays there. */
void spool_free(struct spool *spool, struct spool_counts *last);

/* These three never wait for the disk. The spool owns the batch, whose bytes are not packed. */
void spool_put(struct spool *spool, struct batch *batch);
void spool_count_dropped(struct spool *spool, uint64_t rows, const char *why);
struct spool_counts spool_counts(struct spool *spool);
/* An eventfd, which is signalled when `unsaved_steps` falls to 0. The spool owns it. */
int spool_saved_fd(const struct spool *spool);

/* A list of the oldest batches of a table, or NULL. Each list must be settled before the next. */
struct batch *spool_take(struct spool *spool, enum batch_table table, size_t max_bytes);
bool spool_has(struct spool *spool, enum batch_table table);
/* The one that was refused longest ago, or NULL. */
struct batch *spool_take_refused(struct spool *spool);
/* Appends their rows to `out`. Those that are damaged leave the list, and count as dropped. */
int spool_read(struct spool *spool, struct batch **list, struct buffer *out, error_text *error);

enum batch_fate {
    FATE_SENT,
    FATE_LATER,
    FATE_REFUSED,
};

void spool_settle(struct spool *spool, struct batch *list, enum batch_fate fate);
