/*
 * The spool: parcels that wait for the server, a file each, in a folder of bounded size. A thread
 * of its own writes and syncs them. One other thread puts, and one takes.
 */
#pragma once

#include "plugin/clickhouse/batch.h"
#include "proto/util/base.h"

/* A parcel is closed when it has reached this size. */
#define PARCEL_BYTES MIB

struct outbox_counts {
    uint64_t sent, spooled, refused, dropped; /* rows; those refused are among those spooled */
    uint64_t unsaved_steps;                   /* rows of `steps` that are only in memory */
    error_text why_dropped;                   /* the last time */
    error_text disk_trouble;                  /* empty while files can be written */
};

struct outbox;

/* Locks the folder, and finds what an earlier monitor left there. Free the outbox even on failure.
 */
int outbox_open(struct outbox **outbox, const char *path, uint64_t limit_bytes, error_text *error);
/* Waits until all that was put can be taken. Nothing may be put after it. */
void outbox_drain(struct outbox *outbox);
/* `last` may be NULL. What is on disk stays there. */
void outbox_free(struct outbox *outbox, struct outbox_counts *last);

/* These three never wait for the disk. The outbox owns the parcel, whose bytes are not packed. */
void outbox_put(struct outbox *outbox, struct parcel *parcel);
void outbox_count_dropped(struct outbox *outbox, uint64_t rows, const char *why);
struct outbox_counts outbox_counts(struct outbox *outbox);
/* An eventfd, which is signalled when `unsaved_steps` falls to 0. The outbox owns it. */
int outbox_saved_fd(const struct outbox *outbox);

/* A list of the oldest parcels of a table, or NULL. Each list must be settled before the next. */
struct parcel *outbox_take(struct outbox *outbox, enum parcel_table table, size_t max_bytes);
bool outbox_has(struct outbox *outbox, enum parcel_table table);
/* The one that was refused longest ago, or NULL. */
struct parcel *outbox_take_refused(struct outbox *outbox);
/* Appends their rows to `out`. Those that are damaged leave the list, and count as dropped. */
int outbox_read(struct outbox *outbox, struct parcel **list, struct buffer *out, error_text *error);

enum parcel_fate {
    FATE_SENT,
    FATE_LATER,
    FATE_REFUSED,
};

void outbox_settle(struct outbox *outbox, struct parcel *list, enum parcel_fate fate);
