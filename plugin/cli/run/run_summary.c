/* Adds up each trainer's records, and prints the totals. */
#include "plugin/cli/run/run_summary.h"

#include "proto/util/text.h"

#include <inttypes.h>

#define MAX_ROWS 64

struct row_key {
    char job[256];
    uint32_t attempt, rank, pid;
};

struct row {
    struct entry entry;
    uint64_t records, lost, steps, device_kernels;
    uint64_t step_ns, collective_ns, run_delay_ns, memory_ns;
    bool has_scheduler_events;
};

int run_summary_add(void *table, const struct rankscope_trainer *trainer,
                    const activity_t *activity)
{
    struct row_key key = {.attempt = trainer->attempt, .rank = trainer->rank, .pid = trainer->pid};
    uint64_t length_ns = (uint64_t)(activity->end_ns - activity->start_ns);
    uint32_t kind = activity->kind == RANKSCOPE_SUM ? activity->of : activity->kind;

    strncpy(key.job, trainer->job, sizeof(key.job) - 1);
    struct row *row = table_get(table, &key, sizeof(key), sizeof(*row), SIZE_MAX);
    if (!row)
        return -ENOMEM;
    row->has_scheduler_events |= trainer->scheduler_since_ns != 0;
    row->records += kind != RANKSCOPE_GAP;
    row->lost += activity->lost;
    row->device_kernels += kind == RANKSCOPE_KERNEL;
    if (activity_is_step(activity) && !activity->unfinished) {
        row->steps++;
        row->step_ns += length_ns;
    } else if (kind == RANKSCOPE_COMMUNICATION) {
        row->collective_ns += length_ns;
    } else if (activity->tid == trainer->pid) {
        row->run_delay_ns += activity->run_delay_ns + activity->throttled_ns;
        row->memory_ns += KIND_BIT(kind % KIND_COUNT) & MEMORY_KINDS ? activity->own_ns : 0;
    }
    return 0;
}

static int by_job_and_rank(const void *left, const void *right)
{
    const struct row_key *a = table_key(*(void *const *)left),
                         *b = table_key(*(void *const *)right);
    int order = strcmp(a->job, b->job);

    if (!order)
        order = ORDER(a->attempt, b->attempt);
    return order ? order : ORDER(a->rank, b->rank);
}

static struct short_text time_or_dash(bool known, uint64_t ns)
{
    return known ? text_of_duration((int64_t)ns) : (struct short_text){"-"};
}

void run_summary_print(const struct table *table, FILE *out)
{
    const struct row **rows = calloc(table_count(table) + 1, sizeof(void *));
    size_t count = 0;

    if (!rows)
        return;
    TABLE_EACH(row, row, table)
        rows[count++] = row;
    qsort(rows, count, sizeof(void *), by_job_and_rank);
    fprintf(out, "%5s %7s %10s %12s %10s %10s %8s %9s %6s  %s\n", "RANK", "STEPS", "MEAN STEP",
            "COLLECTIVES", "CPU WAIT", "MEMORY", "KERNELS", "RECORDS", "LOST", "JOB");
    for (size_t i = 0; i < MIN(count, MAX_ROWS); i++) {
        const struct row_key *key = table_key(rows[i]);
        const struct row *row = rows[i];
        char job[1024];

        fprintf(
            out, "%5u %7" PRIu64 " %10s %12s %10s %10s %8" PRIu64 " %9" PRIu64 " %6" PRIu64 "  %s",
            key->rank, row->steps, time_or_dash(row->steps, row->step_ns / MAX(row->steps, 1)).text,
            time_or_dash(row->collective_ns, row->collective_ns).text,
            time_or_dash(row->has_scheduler_events, row->run_delay_ns).text,
            time_or_dash(row->has_scheduler_events, row->memory_ns).text, row->device_kernels,
            row->records, row->lost, text_printable(job, sizeof(job), key->job));
        fprintf(out, key->attempt ? " (attempt %u)\n" : "\n", key->attempt);
    }
    if (count > MAX_ROWS)
        fprintf(out, "and %zu more\n", count - MAX_ROWS);
    free(rows);
}
