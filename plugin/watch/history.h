/* Joins a job's earlier rows with those of its latest records. */
#pragma once

#include "plugin/verdict/verdict.h"
#include "proto/util/tenant.h"

struct trainer_key {
    uint32_t uid, pid, rank, attempt;
};

/* A trainer whose records are to become rows in this round. */
struct due_trainer {
    struct entry entry;        /* by struct trainer_key */
    int64_t in_table_until_ns; /* in Unix time: the end of its last step that has a row */
    tenant_id tenant;
    struct rank_steps *earlier, *fresh;
    /* The steps that had been read but had no row when the round began; and the last one's end. */
    uint64_t pending_steps;
    int64_t stepped_ns;
    uint64_t new_rows, lost_steps; /* what became of steps in this round */
};

struct trainer_key trainer_key_of(const struct rankscope_trainer *trainer);

/*
 * Replaces `verdict`, which is of the latest records alone, with one that has the earlier rows too.
 * Steps that ended by `settled_ns` enter the table, and `due` is updated to say so. Trainers that
 * are not due are carried over if they had a record after `since_ns`.
 */
int history_join(struct verdict *verdict, const struct verdict *earlier, struct table *due,
                 int64_t settled_ns, int64_t since_ns, error_text *error);
