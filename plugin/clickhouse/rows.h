/* Converts a rank's steps to and from the rows of schema.sql's tables, in RowBinary. */
#pragma once

#include "plugin/clickhouse/batch.h"
#include "plugin/clickhouse/codec.h"
#include "plugin/verdict/steps/rank_steps.h"

/* The bits of the column `flags`. */
enum {
    ROW_IS_UNSOUND = 1,
    ROW_HAS_GAP = 2,
    ROW_LACKS_SCHEDULER = 4,
    ROW_LACKS_MEMORY = 8,
    ROW_IS_FIRST = 16, /* of its trainer */
    ROW_IS_OPEN = 32,
    ROW_LACKS_STRANGERS = 64, /* see `knows_strangers` */
};

/* A row may have more shares than this version knows. */
#define MAX_STORED_SHARES 64

/* These three append, and return false when out of memory. "a, b, c", with no NUL. */
bool rows_put_columns(struct buffer *out, enum row_table table);
bool rows_put_step(struct buffer *out, const struct rank_steps *rank, const struct step_row *row);
bool rows_put_standstill(struct buffer *out, const struct rank_steps *rank);

/* Set the first three; the rest starts as zeros. */
struct row_reader {
    /* Gives the steps that the row belongs to, or NULL to leave it out. Returns 0 or -ENOMEM. */
    int (*find)(void *context, const struct rankscope_trainer *trainer, const struct step_row *row,
                struct rank_steps **rank);
    void *context;
    size_t member_room; /* how many more members of groups may be kept; others stay unknown */

    /* The column `share_names` of the latest row, and the share of each name in it. */
    char share_names[1024];
    size_t share_count;
    enum share shares[MAX_STORED_SHARES];
};

/*
 * Reads a row, and adds it to its rank. Steps must come in order of time, and before the
 * standstill. A repeat of the last step, and a standstill that a step has overtaken, are left out.
 * A failure shows in the codec.
 */
void rows_take(struct row_reader *reader, struct codec *in, enum row_table table);
