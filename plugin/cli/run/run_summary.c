/* Adds up each trainer's records, and prints the totals. */
#include "plugin/cli/run/run.h"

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
        /* The first holds the start-up. */
        row->step_ns = row->steps++ == 1 ? length_ns : row->step_ns + length_ns;
    } else if (kind == RANKSCOPE_COMMUNICATION && !activity_is_timed_collective(activity)) {
        row->collective_ns += length_ns;
    } else if (activity->tid == trainer->pid) {
        row->run_delay_ns += activity->run_delay_ns + activity->throttled_ns;
        row->memory_ns += KIND_BIT(kind % KIND_COUNT) & MEMORY_KINDS ? activity->own_ns : 0;
    }
    return 0;
}

static int by_job_and_rank(const struct entry *left, const struct entry *right)
{
    const struct row_key *a = table_key(left), *b = table_key(right);

    return ORDER_BY(strcmp(a->job, b->job), ORDER(a->attempt, b->attempt), ORDER(a->rank, b->rank));
}

static struct short_text time_or_dash(bool known, uint64_t ns)
{
    return known ? text_of_duration((int64_t)ns) : (struct short_text){"-"};
}

void run_summary_print(struct table *table, FILE *out)
{
    size_t count = 0;

    HASH_SORT(table->head, by_job_and_rank);
    fprintf(out, "%5s %7s %10s %12s %10s %10s %8s %9s %6s  %s\n", "RANK", "STEPS", "MEAN STEP",
            "COLLECTIVES", "CPU WAIT", "MEMORY", "KERNELS", "RECORDS", "LOST", "JOB");
    TABLE_EACH(row, row, table) {
        const struct row_key *key = table_key(row);
        char job[1024];

        if (count++ >= MAX_ROWS)
            continue;
        fprintf(out,
                "%5u %7" PRIu64 " %10s %12s %10s %10s %8" PRIu64 " %9" PRIu64 " %6" PRIu64 "  %s",
                key->rank, row->steps,
                time_or_dash(row->steps, row->step_ns / (MAX(row->steps, 2) - 1)).text,
                time_or_dash(row->collective_ns, row->collective_ns).text,
                time_or_dash(row->has_scheduler_events, row->run_delay_ns).text,
                time_or_dash(row->has_scheduler_events, row->memory_ns).text, row->device_kernels,
                row->records, row->lost, text_printable(job, sizeof(job), key->job));
        fprintf(out, key->attempt ? " (attempt %u)\n" : "\n", key->attempt);
    }
    if (count > MAX_ROWS)
        fprintf(out, "and %zu more\n", count - MAX_ROWS);
}
