/* What the metrics count for each rank. */
#pragma once

#include "ipc/identity.h"
#include "plugin/verdict/steps/rank_steps.h"
#include "proto/util/tenant.h"

/* Of one user's job and rank, through all its attempts. */
struct rank_totals {
    struct entry entry;
    char job[MAX_JOB_BYTES + 1];
    struct tenant_ranks *tenant;
    uint32_t uid, rank;
    bool is_running;
    uint32_t stepping; /* running trainers that have stepped; above 1, jobs share the name */
    int64_t seen_ns, stepped_ns; /* monotonic; the latter is 0 before its first step */
    uint64_t steps, step, records, lost, lost_steps;
    int64_t wall_ns, last_wall_ns;
    double shares_ns[SHARE_COUNT];
};

/* All zeros is empty. */
struct totals_table {
    struct table ranks; /* of struct rank_totals */
    struct table tenants;
};

/* Adds the entry if it is not there. NULL past the limit, for all or for the tenant. */
struct rank_totals *totals_table_get(struct totals_table *table,
                                     const struct rankscope_trainer *trainer, tenant_id tenant);
/* Drops the ranks that were last seen before `ns`. */
void totals_table_expire(struct totals_table *table, int64_t ns);
void totals_table_free(struct totals_table *table);
/* `offset_ns` is Unix time less monotonic time. */
void rank_totals_add_row(struct rank_totals *totals, const struct step_row *row, int64_t offset_ns);
