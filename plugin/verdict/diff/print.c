/* Prints a comparison of two runs, with the versions, variables and limits that differ. */
#include "plugin/verdict/diff/diff.h"
#include "plugin/verdict/model/thresholds.h"
#include "plugin/verdict/output/explain_place.h"
#include "plugin/verdict/output/print_phases.h"
#include "proto/util/json.h"

#include <inttypes.h>
#include <math.h>

#define MAX_CHANGES_SHOWN 8

static const char *const outcome_words[][2] = {
    {"same", "SAME"}, {"slower", "SLOWER"}, {"faster", "FASTER"}};

/* A value is NULL where a run lacks it. */
typedef void (*setting_fn)(FILE *out, const char *name, const char *const values[2], size_t index);

static void each_setting(const struct diff *diff, setting_fn put, FILE *out)
{
    const struct rank_steps *ranks[2];
    char sizes[2][16];
    size_t count = 0;

    for (int i = 0; i < 2; i++) {
        const struct judged_job *job = diff->jobs[i];

        ranks[i] = job->stepping[0];
        for (size_t r = 0; r < job->stepping_count; r++)
            ranks[i] = job->stepping[r]->trainer.rank == diff->rank ? job->stepping[r] : ranks[i];
        snprintf(sizes[i], sizeof(sizes[i]), "%u", job->world_size);
    }
    if (strcmp(sizes[0], sizes[1]) != 0)
        put(out, "world size", (const char *const[]){sizes[0], sizes[1]}, count++);
    /* A trace with no facts at all says nothing of them. */
    for (int i = 0; i < 2 && ranks[0]->facts.size && ranks[1]->facts.size; i++)
        for (struct fact fact = {0}; rank_steps_next_fact(ranks[i], &fact);) {
            const char *other = rank_steps_fact(ranks[!i], fact.name);

            if (!other || (!i && strcmp(other, fact.text) != 0))
                put(out, fact.name,
                    (const char *const[]){i ? other : fact.text, i ? fact.text : other}, count++);
        }
}

static void put_line(FILE *out, const char *label, const error_text *line)
{
    char printable[4 * sizeof(line->text)];

    fprintf(out, "%-6s %s\n", label, text_printable(printable, sizeof(printable), line->text));
}

static void put_setting(FILE *out, const char *name, const char *const values[2], size_t index)
{
    error_text line;

    error_format(&line, "%s: %s -> %s", name, values[0] ?: "(not set)", values[1] ?: "(not set)");
    put_line(out, "SET", &line);
}

static void put_change(FILE *out, const struct change *change)
{
    double delta_ns = change->after_ns - change->before_ns;
    error_text line;

    error_format(&line, "%c%s a step (%s -> %s) in the %s %.300s", delta_ns < 0 ? '-' : '+',
                 TIME(fabs(delta_ns)), TIME(change->before_ns), TIME(change->after_ns),
                 change->kind,
                 change->stack ? text_of_place(change->stack, false).text : change->name);
    put_line(out, "CHANGE", &line);
}

void diff_print(const struct diff *diff, FILE *out)
{
    error_text line;
    size_t count = 0;
    double ratio = diff->steps_ns[1] / MAX(diff->steps_ns[0], 1);
    bool is_hidden = diff->outcome && (diff->outcome == DIFF_SLOWER ? ratio < 1 + LEAST_DIFF_SHARE
                                                                    : ratio > 1 - LEAST_DIFF_SHARE);

    error_format(&line, "%+.1f%%%s (%s -> %s a step, over %zu and %zu steps)",
                 100 * (is_hidden ? diff->own_ns / MAX(diff->steps_ns[0], 1) : ratio - 1),
                 is_hidden ? " if the machine had been equally fast" : "", TIME(diff->steps_ns[0]),
                 TIME(diff->steps_ns[1]), diff->step_counts[0], diff->step_counts[1]);
    put_line(out, outcome_words[diff->outcome][1], &line);
    error_format(&line, "rank %u changed most, and the lines below are its", diff->rank);
    if (diff->rank != NO_INDEX)
        put_line(out, "WHO", &line);
    BUFFER_EACH(const struct change, change, &diff->changes)
        if (count++ < MAX_CHANGES_SHOWN)
            put_change(out, change);
    for (int i = 0; i < 2; i++) {
        line = text_of_phases(&diff->phases[i]);
        put_line(out, i ? "AFTER" : "BEFORE", &line);
    }
    each_setting(diff, put_setting, out);
    error_format(&line,
                 "on this machine a change of up to %.0f%% in all parts alike counts as none",
                 100 * diff->noise_share);
    put_line(out, "NOTE", &line);
    for (int i = 0; i < 2; i++) {
        error_format(&line, "the %s run %s, and only its finished steps were compared",
                     i ? "second" : "first", outcome_names[diff->jobs[i]->outcome]);
        if (diff->jobs[i]->outcome >= OUTCOME_HUNG)
            put_line(out, "NOTE", &line);
        error_format(&line,
                     "the %s run has a finding of its own, %s, which `rankscope why` explains, "
                     "given its file",
                     i ? "second" : "first", cause_table[diff->causes[i]].name);
        if (diff->jobs[i]->outcome == OUTCOME_SLOW)
            put_line(out, "NOTE", &line);
    }
}

static void json_setting(FILE *out, const char *name, const char *const values[2], size_t index)
{
    json_raw(out, index ? ",{\"name\":" : "{\"name\":");
    json_string(out, name);
    for (int i = 0; i < 2; i++) {
        json_key(out, i ? "after" : "before");
        if (values[i])
            json_string(out, values[i]);
        else
            json_raw(out, "null");
    }
    json_raw(out, "}");
}

static void json_change(FILE *out, const struct change *change)
{
    char name[TEXT_REPAIRED_SIZE(sizeof(change->name))];

    json_raw(out, "{\"name\":");
    json_string(out, text_repair(name, sizeof(name), change->name));
    json_text_member(out, "kind", change->kind);
    if (change->stack)
        json_where(out, change->stack);
    else
        json_raw(out, ",\"where\":null");
    fprintf(out, ",\"deltaNs\":%" PRId64, whole_ns(change->after_ns - change->before_ns));
    json_number_member(out, "beforeNs", (uint64_t)whole_ns(change->before_ns));
    json_number_member(out, "afterNs", (uint64_t)whole_ns(change->after_ns));
    json_raw(out, "}");
}

void diff_print_json(const struct diff *diff, FILE *out)
{
    fprintf(out, "{\"verdict\":\"%s\",\"deltaNs\":%" PRId64 ",\"noiseShare\":%.3f",
            outcome_words[diff->outcome][0], whole_ns(diff->steps_ns[1] - diff->steps_ns[0]),
            diff->noise_share);
    if (diff->rank != NO_INDEX)
        json_number_member(out, "rank", diff->rank);
    for (int i = 0; i < 2; i++) {
        json_key(out, i ? "after" : "before");
        fprintf(out, "{\"verdict\":\"%s\",\"steps\":%zu", outcome_names[diff->jobs[i]->outcome],
                diff->step_counts[i]);
        if (job_script(diff->jobs[i]))
            json_text_member(out, "script", job_script(diff->jobs[i]));
        json_phase_times(out, &diff->phases[i]);
        json_raw(out, "}");
    }
    json_raw(out, ",\"changes\":[");
    BUFFER_EACH(const struct change, change, &diff->changes) {
        json_raw(out, change == diff->changes.data ? "" : ",");
        json_change(out, change);
    }
    json_raw(out, "],\"environment\":[");
    each_setting(diff, json_setting, out);
    json_raw(out, "]}\n");
}
