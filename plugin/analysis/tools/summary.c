/* The tool `summary`: the count, total, p50, p99 and maximum of the spans of each name. */
#include "plugin/analysis/histogram.h"
#include "plugin/analysis/tool_output.h"
#include "plugin/analysis/tool_table.h"
#include "proto/util/table.h"

#include <inttypes.h>

/* Names such as "batch 1234" never repeat. Past this many, each kind's new names share one row. */
#define MAX_NAMES 16384
#define OTHER_NAMES "(other names)"
#define ROWS_PER_KIND 20

/* Its key is the kind in one byte, then the domain, a NUL and the name. */
struct row {
    struct entry entry;
    uint64_t count, total_ns, summed, unfinished, unfinished_ns;
    struct histogram lengths;
};

/* This is also the tool's snapshot. */
struct by_kind {
    uint64_t count[KIND_COUNT], total_ns[KIND_COUNT], lost;
};

/* The state of each shard, and also of the whole analysis. */
struct summary {
    struct table rows;
    struct buffer key;
    struct by_kind kinds;
    bool has_too_many_names;
    struct row *recent[1024]; /* cached by name address, since a chunk stores each name once */
};

static uint8_t kind_of(const struct row *row)
{
    return *(const uint8_t *)table_key(row);
}

static const char *domain_of(const struct row *row)
{
    return (const char *)table_key(row) + 1;
}

static const char *name_of(const struct row *row)
{
    return domain_of(row) + (*domain_of(row) ? strlen(domain_of(row)) : 0) + 1;
}

static struct row *find_row(struct summary *summary, uint8_t kind, const char *domain,
                            const char *name, size_t limit)
{
    struct buffer *key = &summary->key;
    size_t domain_size = strlen(domain) + 1, name_size = strlen(name) + 1;

    key->size = 0;
    char *at = buffer_grow(key, 1 + domain_size + name_size);
    if (!at)
        return NULL;
    *at = (char)kind;
    memcpy(mempcpy(at + 1, domain, domain_size), name, name_size);
    return table_get(&summary->rows, key->data, key->size - 1, sizeof(struct row), limit);
}

static struct row *row_for(struct summary *summary, uint8_t kind, const char *domain,
                           const char *name)
{
    struct row **recent = &summary->recent[((uintptr_t)name + kind) % COUNT_OF(summary->recent)];
    struct row *row = *recent;

    if (row && kind_of(row) == kind && !strcmp(name_of(row), name)) {
        bool has_domain = *domain || *domain_of(row);

        if (!has_domain || !strcmp(domain_of(row), domain))
            return row;
    }
    *recent = find_row(summary, kind, domain, name, MAX_NAMES);
    if (*recent)
        return *recent;
    summary->has_too_many_names = true;
    return find_row(summary, kind, "", OTHER_NAMES, SIZE_MAX);
}

static int record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                  const activity_t *activity)
{
    struct summary *summary = shard->state;
    bool is_sum = activity->kind == RANKSCOPE_SUM;
    uint32_t kind = is_sum ? activity->of : activity->kind;
    uint64_t count = is_sum ? activity->count : 1;
    uint64_t total_ns =
        is_sum ? activity->total_ns : (uint64_t)(activity->end_ns - activity->start_ns);
    const char *name =
        kind == RANKSCOPE_OFF_CPU ? thread_state_name(activity->state) : activity->name;

    summary->kinds.lost += activity->lost;
    /* The kinds from Gap on take none of a thread's or a device's time. */
    if (!kind || kind >= RANKSCOPE_GAP || !count)
        return 0;
    /* The host's call has a record of the same name. */
    const char *domain = activity_is_timed_collective(activity) ? DOMAIN_STREAM : activity->domain;
    struct row *row = row_for(summary, (uint8_t)kind, domain ?: "", name ?: "");
    if (!row)
        return -ENOMEM;
    if (activity->unfinished) {
        row->unfinished += count;
        row->unfinished_ns += total_ns;
        return 0;
    }
    row->count += count;
    row->total_ns += total_ns;
    row->summed += is_sum ? count : 0;
    summary->kinds.count[kind] += count;
    summary->kinds.total_ns[kind] += total_ns;
    return histogram_add(&row->lengths, total_ns / count, count) ? 0 : -ENOMEM;
}

static int snapshot(struct rankscope_shard *shard, int64_t end_ns, void *kinds)
{
    *(struct by_kind *)kinds = ((struct summary *)shard->state)->kinds;
    return 0;
}

static int shard_merge(struct rankscope_shard *shard)
{
    struct summary *all = shard->analysis->state, *one = shard->state;

    all->has_too_many_names |= one->has_too_many_names;
    TABLE_EACH(row, row, &one->rows) {
        struct row *sum = row_for(all, kind_of(row), domain_of(row), name_of(row));

        if (!sum || !histogram_merge(&sum->lengths, &row->lengths))
            return -ENOMEM;
        sum->count += row->count;
        sum->total_ns += row->total_ns;
        sum->summed += row->summed;
        sum->unfinished += row->unfinished;
        sum->unfinished_ns += row->unfinished_ns;
    }
    return 0;
}

static void summary_clear(struct summary *summary)
{
    TABLE_EACH(row, row, &summary->rows)
        histogram_free(&row->lengths);
    table_clear(&summary->rows);
    buffer_free(&summary->key);
}

static void shard_free(struct rankscope_shard *shard)
{
    summary_clear(shard->state);
}

static void snapshot_merge(void *total, const void *snapshot)
{
    counters_add(total, snapshot, sizeof(struct by_kind));
}

static int interval(struct rankscope_analysis *analysis, const struct rankscope_interval *interval,
                    FILE *out)
{
    const struct by_kind *now = interval->total, *before = interval->before;
    bool is_first = true;

    if (analysis->json) {
        tool_json_begin_interval(out, "summary", interval);
        json_number_member(out, "lost", now->lost - before->lost);
        json_raw(out, ",\"kinds\":{");
    } else {
        if (!interval->index)
            fprintf(out, CLOCK_COLUMN " %5s %7s  %s\n", CLOCK_HEADING, "RANKS", "LOST", "SPANS");
        fprintf(out, CLOCK_COLUMN " %5zu %7" PRIu64, text_of_interval(interval).text,
                interval->active_shards, now->lost - before->lost);
    }
    for (uint32_t kind = 1; kind < KIND_COUNT; kind++) {
        uint64_t count = now->count[kind] - before->count[kind];
        uint64_t total_ns = now->total_ns[kind] - before->total_ns[kind];

        if (!count)
            continue;
        if (analysis->json)
            fprintf(out, "%s\"%s\":{\"count\":%" PRIu64 ",\"totalNs\":%" PRIu64 "}",
                    is_first ? "" : ",", kind_name(kind), count, total_ns);
        else
            fprintf(out, "%s%" PRIu64 " %s (%s)", is_first ? "  " : ", ", count, kind_name(kind),
                    text_of_time(total_ns).text);
        is_first = false;
    }
    fputs(analysis->json ? "}}\n" : "\n", out);
    return 0;
}

static int by_kind_and_total(const void *left, const void *right)
{
    const struct row *a = left, *b = right;

    return ORDER_BY(ORDER(kind_of(a), kind_of(b)),
                    ORDER(b->total_ns + b->unfinished_ns, a->total_ns + a->unfinished_ns),
                    strcmp(name_of(a), name_of(b)), strcmp(domain_of(a), domain_of(b)));
}

static void print_json(FILE *out, const struct row *row)
{
    tool_json_begin(out, "summary", NULL);
    json_text_member(out, "kind", kind_name(kind_of(row)));
    json_text_member(out, "name", name_of(row));
    if (kind_of(row) == RANKSCOPE_MARKER || *domain_of(row))
        json_text_member(out, "domain", domain_of(row));
    json_number_member(out, "count", row->count);
    json_number_member(out, "totalNs", row->total_ns);
    json_number_member(out, "p50Ns", histogram_percentile(&row->lengths, 50));
    json_number_member(out, "p99Ns", histogram_percentile(&row->lengths, 99));
    json_number_member(out, "maxNs", histogram_percentile(&row->lengths, 100));
    json_number_member(out, "summed", row->summed);
    json_number_member(out, "unfinished", row->unfinished);
    json_number_member(out, "unfinishedNs", row->unfinished_ns);
    json_raw(out, "}\n");
}

static void print_text(FILE *out, const struct row *row)
{
    char text[1024];

    fprintf(out, "%-13s %9" PRIu64 " %9s %9s %9s %9s", kind_name(kind_of(row)), row->count,
            text_of_time(row->total_ns).text,
            text_of_time(histogram_percentile(&row->lengths, 50)).text,
            text_of_time(histogram_percentile(&row->lengths, 99)).text,
            text_of_time(histogram_percentile(&row->lengths, 100)).text);
    if (*name_of(row))
        fprintf(out, "  %s", text_printable(text, sizeof(text), name_of(row)));
    if (*domain_of(row) && strcmp(domain_of(row), name_of(row)) != 0)
        fprintf(out, " [%s]", text_printable(text, sizeof(text), domain_of(row)));
    if (row->unfinished)
        fprintf(out, " (and %" PRIu64 " unfinished after %s)", row->unfinished,
                text_of_time(row->unfinished_ns).text);
    fputc('\n', out);
}

static void print_table(FILE *out, const struct table *rows)
{
    size_t of_kind = 0;

    fprintf(out, "%-13s %9s %9s %9s %9s %9s  %s\n", "KIND", "COUNT", "TOTAL", "P50", "P99", "MAX",
            "NAME");
    TABLE_EACH(row, row, rows) {
        if (++of_kind <= ROWS_PER_KIND)
            print_text(out, row);
        if (table_next(row) && kind_of(table_next(row)) == kind_of(row))
            continue;
        if (of_kind > ROWS_PER_KIND)
            fprintf(out, "%-13s and %zu more name(s), which --json lists\n",
                    kind_name(kind_of(row)), of_kind - ROWS_PER_KIND);
        of_kind = 0;
    }
}

static int end(struct rankscope_analysis *analysis, FILE *out)
{
    struct summary *summary = analysis->state;

    HASH_SORT(summary->rows.head, by_kind_and_total);
    if (!table_count(&summary->rows)) {
        analysis->note(analysis, "the trace has no spans");
    } else if (analysis->json) {
        TABLE_EACH(row, row, &summary->rows)
            print_json(out, row);
    } else {
        fputs(analysis->interval_ns ? "\n" : "", out);
        print_table(out, &summary->rows);
    }
    if (summary->has_too_many_names)
        analysis->note(analysis, "there are too many names to keep apart; see " OTHER_NAMES);
    return 0;
}

static void free_summary(struct rankscope_analysis *analysis)
{
    summary_clear(analysis->state);
}

const struct rankscope_tool summary_tool = {
    .size = sizeof(struct rankscope_tool),
    .name = "summary",
    .state_size = sizeof(struct summary),
    .shard_state_size = sizeof(struct summary),
    .snapshot_size = sizeof(struct by_kind),
    .record = record,
    .snapshot = snapshot,
    .shard_merge = shard_merge,
    .shard_free = shard_free,
    .snapshot_merge = snapshot_merge,
    .interval = interval,
    .end = end,
    .free = free_summary,
};
