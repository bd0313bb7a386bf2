/* Rows of one table as the spool stores them: a header, and then a key and RowBinary for each. */
#pragma once

#include "proto/util/buffer.h"

/* The tables of schema.sql. The spool's file names have these numbers. */
enum row_table {
    TABLE_STEPS,
    TABLE_STANDSTILLS,
    TABLE_FINDINGS,
    TABLE_COUNT,
};

/* This key and the job, a row's first column, identify the row. Spool files fix this layout. */
struct row_key {
    uint32_t uid, attempt, pid;
    uint32_t size; /* of the RowBinary that follows */
    int64_t rank, time_ns;
    int64_t version; /* a row replaces those with a lower version */
};

_Static_assert(sizeof(struct row_key) == 40, "the spool's format");

/* The version in a batch's first key. That entry names the columns, as an upgrade may add some. */
#define HEADER_VERSION (-1)

struct batch {
    struct batch *prev, *next;
    enum row_table table;
    uint32_t rows, raw_size;
    uint64_t serial;
    uint64_t disk_bytes; /* 0 unless the batch has a file */
    struct buffer bytes; /* empty once the batch has a file */
    bool may_be_stored;  /* the server may already have some of its rows */
    bool is_refused;
    bool is_unsaved; /* the batch has steps that are only in memory */
};

/* These return NULL or false when out of memory. The columns are appended as "a, b, c". */
struct batch *batch_new(enum row_table table);
bool batch_add_row(struct batch *batch, struct row_key key, const struct buffer *row);
bool batch_put_columns(struct buffer *out, enum row_table table);
void batch_free(struct batch *batch);

/*
 * Both functions append to `out`. gzip_pack() returns false when out of memory. gzip_unpack()
 * returns 0, -ENOMEM, or -EBADMSG if `in` does not unpack to exactly `size` bytes.
 */
bool gzip_pack(struct buffer *out, const struct buffer *in);
int gzip_unpack(struct buffer *out, const struct buffer *in, size_t size);
