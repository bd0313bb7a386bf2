/* The tool `ledger`: where the training thread's time went, by step as JSON and by rank as text. */
#include "plugin/analysis/ledger.h"

#include "plugin/analysis/tool_output.h"
#include "plugin/analysis/tool_table.h"
#include "plugin/analysis/training_runs.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define PARTS_PER_INTERVAL 4

/* This is also the tool's snapshot. */
struct totals {
    uint64_t steps, wall_ns, parts[PART_COUNT];
};

struct row {
    struct run_member member;
    struct totals totals;
    uint64_t slowest_step, slowest_ns;
};

struct rank {
    struct ledger ledger;
    struct row row;
    uint64_t contradicted;
    bool lacks_scheduler, lacks_memory;
};

struct job {
    struct buffer rows; /* of struct row, for the ranks that have steps */
    uint64_t stepless, contradicted, without_scheduler, without_memory;
};

static void print_parts(FILE *out, const struct totals *totals)
{
    json_number_member(out, "wallNs", totals->wall_ns);
    json_key(out, "parts");
    for (int part = 0; part < PART_COUNT; part++) {
        json_raw(out, part ? ",\"" : "{\"");
        json_raw(out, ledger_part_names[part]);
        json_raw(out, "\":");
        json_number(out, totals->parts[part]);
    }
    json_raw(out, "}}\n");
}

static void add_totals(void *total, const void *snapshot)
{
    counters_add(total, snapshot, sizeof(struct totals));
}

static void on_step(void *context, const struct ledger_step *step)
{
    struct rankscope_shard *shard = context;
    struct rank *rank = shard->state;
    struct run_member *member = &rank->row.member;
    struct totals one = {.steps = 1, .wall_ns = (uint64_t)(step->end_ns - step->start_ns)};

    for (int part = 0; part < PART_COUNT; part++)
        one.parts[part] = (uint64_t)step->parts[part];
    if (!rank->row.totals.steps) {
        member->first_ns = step->start_ns;
        member->first_step = step->number;
    }
    member->last_ns = step->end_ns;
    member->last_step = step->number;
    add_totals(&rank->row.totals, &one);
    rank->contradicted += step->is_contradicted;
    if (one.wall_ns > rank->row.slowest_ns) {
        rank->row.slowest_ns = one.wall_ns;
        rank->row.slowest_step = step->number;
    }
    if (!shard->analysis->json)
        return;
    tool_json_begin(shard->out, "ledger", shard);
    json_number_member(shard->out, "tid", step->tid);
    json_number_member(shard->out, "step", step->number);
    json_number_member(shard->out, "startNs", (uint64_t)step->start_ns);
    json_number_member(shard->out, "endNs", (uint64_t)step->end_ns);
    if (step->has_gap)
        json_raw(shard->out, ",\"gap\":true");
    print_parts(shard->out, &one);
}

static int shard_begin(struct rankscope_shard *shard)
{
    struct rank *rank = shard->state;

    rank->ledger = (struct ledger){.on_step = on_step, .context = shard};
    rank->row.member = (struct run_member){.trainer = shard->trainer, .signs = SIGNS_STEPS};
    return 0;
}

static int record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                  const activity_t *activity)
{
    struct rank *rank = shard->state;

    if (activity_is_step(activity) && !activity->unfinished) {
        rank->lacks_scheduler |= !trainer->scheduler_since_ns;
        rank->lacks_memory |= trainer->scheduler_since_ns && !trainer->memory_since_ns;
    }
    if (activity->kind == RANKSCOPE_EXIT && activity->pid == trainer->pid)
        rank->row.member.has_exited = true;
    return ledger_add(&rank->ledger, trainer, activity);
}

static int snapshot(struct rankscope_shard *shard, int64_t end_ns, void *totals)
{
    struct rank *rank = shard->state;

    ledger_finish_step(&rank->ledger, end_ns);
    *(struct totals *)totals = rank->row.totals;
    return 0;
}

static int shard_end(struct rankscope_shard *shard)
{
    ledger_finish_step(&((struct rank *)shard->state)->ledger, INT64_MAX);
    return 0;
}

static int shard_merge(struct rankscope_shard *shard)
{
    const struct rank *rank = shard->state;
    struct job *job = shard->analysis->state;

    job->stepless += !rank->row.totals.steps;
    job->contradicted += rank->contradicted;
    job->without_scheduler += rank->lacks_scheduler;
    job->without_memory += rank->lacks_memory;
    if (!rank->row.totals.steps)
        return 0;
    return buffer_append(&job->rows, &rank->row, sizeof(rank->row)) ? 0 : -ENOMEM;
}

static void shard_free(struct rankscope_shard *shard)
{
    ledger_free(&((struct rank *)shard->state)->ledger);
}

static void print_largest_parts(FILE *out, struct totals totals)
{
    for (int shown = 0; shown < PARTS_PER_INTERVAL; shown++) {
        int largest = 0;

        for (int part = 1; part < PART_COUNT; part++)
            if (totals.parts[part] > totals.parts[largest])
                largest = part;
        if (totals.parts[largest] <= totals.wall_ns / 1000)
            return;
        fprintf(out, "%s%s %s", shown ? ", " : "  ", ledger_part_names[largest],
                text_of_share(totals.parts[largest], totals.wall_ns).text);
        totals.parts[largest] = 0;
    }
}

static int interval(struct rankscope_analysis *analysis, const struct rankscope_interval *interval,
                    FILE *out)
{
    const struct totals *before = interval->before;
    struct totals change = *(const struct totals *)interval->total;

    change.steps -= before->steps;
    change.wall_ns -= before->wall_ns;
    for (int part = 0; part < PART_COUNT; part++)
        change.parts[part] -= before->parts[part];
    if (analysis->json) {
        tool_json_begin_interval(out, "ledger", interval);
        json_number_member(out, "steps", change.steps);
        print_parts(out, &change);
        return 0;
    }
    if (!interval->index)
        fprintf(out, CLOCK_COLUMN " %5s %7s %10s  %s\n", CLOCK_HEADING, "RANKS", "STEPS",
                "MEAN STEP", "LARGEST PARTS");
    fprintf(out, CLOCK_COLUMN " %5zu %7" PRIu64 " %10s", text_of_interval(interval).text,
            interval->active_shards, change.steps,
            text_of_time(change.wall_ns / MAX(change.steps, 1)).text);
    print_largest_parts(out, change);
    fputc('\n', out);
    return 0;
}

static int column_width(int part)
{
    return (int)MAX(strlen(ledger_part_names[part]), strlen("100.0%"));
}

struct tables {
    FILE *out;
    bool follows_text;
};

/* A part has a column if it took a thousandth of some rank's time. */
static bool print_table(void *context, const struct run *run)
{
    struct tables *tables = context;
    FILE *out = tables->out;
    bool shown[PART_COUNT] = {0};
    char job[1024];

    for (size_t i = 0; i < run->count; i++) {
        const struct row *row = run->members[i]->item;

        for (int part = 0; part < PART_COUNT; part++)
            shown[part] |= row->totals.parts[part] > row->totals.wall_ns / 1000;
    }
    if (tables->follows_text)
        fputc('\n', out);
    tables->follows_text = true;
    fprintf(out, "job %s, attempt %u: shares of the training thread's time\n",
            text_printable(job, sizeof(job), run->members[0]->trainer->job), run->attempt);
    fprintf(out, "%5s %7s %10s %10s %8s", "RANK", "STEPS", "MEAN STEP", "SLOWEST", "AT STEP");
    for (int part = 0; part < PART_COUNT; part++)
        if (shown[part])
            fprintf(out, "  %*s", column_width(part), ledger_part_names[part]);
    fputs("  HOST\n", out);
    for (size_t i = 0; i < run->count; i++) {
        const struct row *row = run->members[i]->item;
        const struct totals *totals = &row->totals;

        fprintf(out, "%5u %7" PRIu64 " %10s %10s %8" PRIu64, row->member.trainer->rank,
                totals->steps, text_of_time(totals->wall_ns / totals->steps).text,
                text_of_time(row->slowest_ns).text, row->slowest_step);
        for (int part = 0; part < PART_COUNT; part++)
            if (shown[part])
                fprintf(out, "  %*s", column_width(part),
                        text_of_share(totals->parts[part], totals->wall_ns).text);
        fprintf(out, "  %s\n", text_printable(job, sizeof(job), row->member.trainer->host));
    }
    return true;
}

static bool print_tables(const struct rankscope_analysis *analysis, FILE *out)
{
    const struct job *job = analysis->state;
    struct tables tables = {.out = out, .follows_text = analysis->interval_ns != 0};
    struct buffer members = {0};
    bool ok = true;

    BUFFER_EACH(struct row, row, &job->rows) {
        row->member.item = row;
        ok &= buffer_append(&members, &row->member, sizeof(row->member));
    }
    if (ok)
        ok = training_runs_each(members.data, BUFFER_COUNT(&members, struct run_member),
                                print_table, &tables);
    buffer_free(&members);
    return ok;
}

static void note_count(const struct rankscope_analysis *analysis, uint64_t count, const char *text)
{
    error_text line;

    error_format(&line, "%" PRIu64 " %s", count, text);
    if (count)
        analysis->note(analysis, line.text);
}

static int end(struct rankscope_analysis *analysis, FILE *out)
{
    const struct job *job = analysis->state;

    if (!analysis->json && !print_tables(analysis, out))
        return -ENOMEM;
    note_count(analysis, job->stepless,
               "rank(s) finished no step; a trainer ends each with rankscope.step()");
    note_count(analysis, job->without_scheduler,
               "rank(s) lack scheduler events, so time outside ranges is unknown; record all "
               "kinds, and see `rankscope doctor`");
    note_count(analysis, job->without_memory,
               "rank(s) lack memory events, so their faults and reclaim count as running");
    note_count(analysis, job->contradicted,
               "step(s) have records that contradict each other, and count as unknown");
    return 0;
}

static void free_job(struct rankscope_analysis *analysis)
{
    buffer_free(&((struct job *)analysis->state)->rows);
}

const struct rankscope_tool ledger_tool = {
    .size = sizeof(struct rankscope_tool),
    .name = "ledger",
    .state_size = sizeof(struct job),
    .shard_state_size = sizeof(struct rank),
    .snapshot_size = sizeof(struct totals),
    .shard_begin = shard_begin,
    .record = record,
    .snapshot = snapshot,
    .shard_end = shard_end,
    .shard_merge = shard_merge,
    .shard_free = shard_free,
    .snapshot_merge = add_totals,
    .interval = interval,
    .end = end,
    .free = free_job,
};
