/* Some rows of one table, each behind what tells it from every other row. */
#pragma once

#include "proto/util/buffer.h"

enum batch_table {
    BATCH_STEPS,
    BATCH_STANDSTILLS,
    BATCH_FINDINGS,
    BATCH_TABLES,
};

/* With the job, which is the row's first column. Spool files hold this, so it cannot change. */
struct row_key {
    uint32_t uid, attempt, pid;
    uint32_t size; /* of the RowBinary that follows */
    int64_t rank, time_ns;
    int64_t version; /* a row replaces those that have less */
};

_Static_assert(sizeof(struct row_key) == 40, "the spool's format");

/* The version of a batch's first entry, which names its columns: an upgrade may add some. */
#define HEADING (-1)

struct batch {
    struct batch *prev, *next;
    enum batch_table table;
    uint32_t rows, raw_size;
    uint64_t serial;
    uint64_t disk_bytes; /* 0 unless it has a file */
    struct buffer bytes; /* while it has none */
    bool is_doubtful;    /* the server may have some of its rows */
    bool is_refused;
    bool is_unsaved; /* it has steps that a kill would lose */
};

void batch_free(struct batch *batch);
/* Appends "a, b, c". False when out of memory. */
bool batch_put_columns(struct buffer *out, enum batch_table table);

/* Both append, and fail when out of memory; the latter also unless it gets `size` sound bytes. */
bool gzip_pack(struct buffer *out, const struct buffer *in);
bool gzip_unpack(struct buffer *out, const struct buffer *in, size_t size);
