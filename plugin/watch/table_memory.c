/* Bounds the step table's memory. At a limit, the tenant that has the most gives way. */
#include "plugin/watch/step_table_private.h"

#define MAX_QUEUED_BYTES (64 * MIB)
/* An exited trainer gives up rows before a running one that has up to so many times its bytes. */
#define EXITED_WEIGHT 8

bool table_memory_add_rank(struct step_table *table, const struct trainer *trainer)
{
    struct table_usage *tenant =
        table_get(&table->tenants, &trainer->tenant, sizeof(tenant_id), sizeof(*tenant), SIZE_MAX);

    rank_of(table, trainer)->tenant = tenant;
    if (tenant)
        tenant->trainers++;
    return tenant;
}

void table_memory_remove_rank(struct step_table *table, struct table_rank *rank)
{
    if (!rank->tenant)
        return;
    step_feed_free(&rank->feed);
    table_memory_count_queue(table, rank);
    table_memory_count_rows(table, rank);
    if (!--rank->tenant->trainers)
        table_remove(&table->tenants, rank->tenant);
    rank->tenant = NULL;
}

/* Past the limit, a tenant still has its equal share, so the sum stays under twice the limit. */
bool table_memory_has_room(const struct step_table *table, const struct table_rank *rank)
{
    return table->usage.queued_bytes < MAX_QUEUED_BYTES ||
           rank->tenant->queued_bytes < MAX_QUEUED_BYTES / MAX(table_count(&table->tenants), 1);
}

void table_memory_count_queue(struct step_table *table, struct table_rank *rank)
{
    size_t bytes = record_queue_bytes(&rank->feed.queue) + record_queue_bytes(&rank->feed.open);

    table->usage.queued_bytes += bytes - rank->queued_bytes;
    rank->tenant->queued_bytes += bytes - rank->queued_bytes;
    rank->queued_bytes = bytes;
}

void table_memory_count_rows(struct step_table *table, struct table_rank *rank)
{
    size_t bytes = rank->feed.builder ? live_builder_bytes(rank->feed.builder) : 0;

    table->usage.row_bytes += bytes - rank->row_bytes;
    rank->tenant->row_bytes += bytes - rank->row_bytes;
    rank->row_bytes = bytes;
}

void table_memory_reset(struct step_table *table, const struct trainer *trainer, const char *why)
{
    struct table_rank *rank = rank_of(table, trainer);
    int64_t unpublished_from_ns = rank->feed.retention.unpublished_from_ns;

    trainer_log_warning(trainer, ": its rows in the step table are dropped: %s", why);
    rank->dropped += MAX(record_queue_count(&rank->feed.queue), 1);
    rank->dropped_from_ns = monotonic_ns() + table->offset_ns;
    step_feed_free(&rank->feed);
    rank->feed.retention.unpublished_from_ns = unpublished_from_ns;
    table_memory_count_queue(table, rank);
    table_memory_count_rows(table, rank);
}

static const struct trainer *choose_to_shrink(const struct step_table *table)
{
    const struct table_usage *largest = table_oldest(&table->tenants);
    const struct trainer *chosen = NULL;
    size_t most = 0;

    TABLE_EACH(table_usage, tenant, &table->tenants)
        if (tenant->row_bytes > largest->row_bytes)
            largest = tenant;
    LIST_EACH(const struct trainer, trainer, table->registry->trainers) {
        const struct table_rank *rank = rank_of(table, trainer);
        size_t weight = rank->row_bytes * (trainer->retired_ns ? EXITED_WEIGHT : 1);

        if (rank->tenant == largest && weight > most) {
            chosen = trainer;
            most = weight;
        }
    }
    return chosen;
}

void table_memory_enforce(struct step_table *table)
{
    const struct trainer *trainer;

    while (table->usage.row_bytes > table->registry->config->step_table_bytes &&
           (trainer = choose_to_shrink(table))) {
        struct table_rank *rank = rank_of(table, trainer);

        if (retention_halve(&rank->feed.retention, rank->feed.builder))
            table_memory_count_rows(table, rank);
        else
            table_memory_reset(table, trainer, "they exceed its share of step_table_size");
    }
}

size_t step_table_bytes(const struct step_table *table)
{
    return table->usage.row_bytes + table->usage.queued_bytes;
}
