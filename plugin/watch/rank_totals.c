/* Keeps each rank's totals, within a limit for all and one for each tenant. */
#include "plugin/watch/rank_totals.h"

#include <stdio.h>

#define MAX_TOTALS 4096
#define MAX_TOTALS_OF_USER 1024

/* How many ranks a tenant has. */
struct tenant_ranks {
    struct entry entry; /* by tenant_id */
    unsigned count;
};

struct rank_totals *totals_table_get(struct totals_table *table,
                                     const struct rankscope_trainer *trainer, tenant_id tenant)
{
    char key[MAX_JOB_BYTES + 32];
    int size = snprintf(key, sizeof(key), "%u %u %s", trainer->uid, trainer->rank, trainer->job);
    size_t length = strnlen(key, (size_t)size);
    struct rank_totals *totals = table_find(&table->ranks, key, length);

    if (totals || table_count(&table->ranks) >= MAX_TOTALS)
        return totals;
    struct tenant_ranks *ranks =
        table_get(&table->tenants, &tenant, sizeof(tenant), sizeof(*ranks), SIZE_MAX);
    if (!ranks || (ranks->count >= MAX_TOTALS_OF_USER && !tenant_is_trusted(tenant)))
        return NULL;
    totals = table_add(&table->ranks, key, length, sizeof(*totals));
    if (!totals)
        return NULL;
    totals->tenant = ranks;
    ranks->count++;
    snprintf(totals->job, sizeof(totals->job), "%s", trainer->job);
    totals->uid = trainer->uid;
    totals->rank = trainer->rank;
    return totals;
}

void totals_table_expire(struct totals_table *table, int64_t ns)
{
    TABLE_EACH(rank_totals, totals, &table->ranks) {
        if (totals->seen_ns >= ns)
            continue;
        if (!--totals->tenant->count)
            table_remove(&table->tenants, totals->tenant);
        table_remove(&table->ranks, totals);
    }
}

void totals_table_free(struct totals_table *table)
{
    table_clear(&table->ranks);
    table_clear(&table->tenants);
}

void rank_totals_add_row(struct rank_totals *totals, const struct step_row *row, int64_t offset_ns)
{
    totals->steps++;
    totals->step = row->number;
    totals->wall_ns += row->wall_ns;
    totals->last_wall_ns = row->wall_ns;
    totals->stepped_ns = row->start_ns + row->wall_ns - offset_ns;
    for (int share = 0; share < SHARE_COUNT; share++)
        totals->shares_ns[share] += row->shares[share];
    /* Only a verdict can tell the waits in it from the work. */
    if (row->shares[SHARE_KERNELS] > 0)
        totals->shares_ns[SHARE_KERNELS] += row->shares[SHARE_UNTIMED];
}
