/* Merges the shards' snapshots into intervals of the whole trace. */
#include "plugin/analysis/driver_private.h"

#define NO_MORE INT64_MAX

/* One shard's snapshots. */
struct series {
    FILE *in;
    int64_t next; /* the interval of the snapshot that `in` is at */
    void *latest; /* NULL until the shard has begun */
};

struct merge {
    struct tool_instance *tool;
    struct series *series;
    size_t count;
    char *space; /* holds each series' latest snapshot, then the current and previous totals */
    size_t stride;
};

static void read_number(struct series *series)
{
    if (fread(&series->next, sizeof(series->next), 1, series->in) != 1)
        series->next = NO_MORE;
}

static int64_t next_active(const struct merge *merge)
{
    int64_t next = NO_MORE;

    for (size_t i = 0; i < merge->count; i++)
        next = MIN(next, merge->series[i].next);
    return next;
}

/* Returns how many shards took a snapshot in this interval. The rest add their latest snapshot. */
static size_t merge_snapshots(struct merge *merge, int64_t number, void *total)
{
    const struct rankscope_tool *ops = &merge->tool->ops;
    size_t active = 0;

    memset(total, 0, ops->snapshot_size);
    for (size_t i = 0; i < merge->count; i++) {
        struct series *series = &merge->series[i];

        if (series->next == number) {
            series->latest = merge->space + i * merge->stride;
            active += fread(series->latest, ops->snapshot_size, 1, series->in);
            read_number(series);
        }
        if (series->latest)
            ops->snapshot_merge(total, series->latest);
    }
    return active;
}

static int report(struct merge *merge, FILE *out, error_text *error)
{
    struct tool_instance *tool = merge->tool;
    char *totals = merge->space + merge->count * merge->stride;
    int64_t number = next_active(merge);
    int result = 0;

    for (size_t index = 0; !result && number != NO_MORE && !ferror(out); index++) {
        void *total = totals + index % 2 * merge->stride;
        const struct rankscope_interval interval = {
            .start_ns = number * tool->view.interval_ns,
            .end_ns = (number + 1) * tool->view.interval_ns,
            .index = index,
            .active_shards = merge_snapshots(merge, number, total),
            .total = total,
            .before = totals + (index + 1) % 2 * merge->stride,
        };
        int64_t next = next_active(merge);

        result = tool->ops.interval(&tool->view, &interval, out);
        number = next == NO_MORE || next - number > MAX_QUIET_INTERVALS ? next : number + 1;
    }
    return tool_result(tool, NULL, result, &tool->view.error, error);
}

int intervals_report(struct driver *driver, size_t tool, error_text *error)
{
    struct merge merge = {
        .tool = &driver->tools[tool],
        .series = calloc(driver->shard_count + 1, sizeof(struct series)),
        .stride = roundup(driver->tools[tool].ops.snapshot_size, _Alignof(max_align_t)),
    };

    merge.space = calloc(driver->shard_count + 2, merge.stride);
    for (; merge.series && merge.count < driver->shard_count; merge.count++) {
        struct series *series = &merge.series[merge.count];

        series->in = temp_stream_reader(&driver->temp_streams,
                                        &driver->shards[merge.count].tools[tool].snapshots);
        if (!series->in)
            break;
        read_number(series);
    }
    bool has_memory = merge.space && merge.count == driver->shard_count;
    int result = has_memory ? report(&merge, driver->options->out, error) : fail_memory(error);
    /* In reverse: fclose() searches glibc's list of streams from the newest. */
    while (merge.count)
        fclose(merge.series[--merge.count].in);
    free(merge.series);
    free(merge.space);
    return result;
}
