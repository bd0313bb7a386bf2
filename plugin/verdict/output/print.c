/* Prints a verdict as lines of text, or as JSON. */
#include "plugin/verdict/output/explain_place.h"
#include "plugin/verdict/output/print_phases.h"
#include "plugin/verdict/output/rank_summary.h"
#include "plugin/verdict/private.h"
#include "proto/util/json.h"

#include <inttypes.h>
#include <stdarg.h>

#define MAX_FINDINGS_SHOWN 5
#define MAX_ROLES_SHOWN 4
#define MAX_LINE_BYTES 2048

static const char *const labels[] = {"OK", "UNSURE", "SLOW", "HUNG", "FAILED"};

struct printer {
    const struct verdict *verdict;
    verdict_line_fn on_line;
    void *context;
};

PRINTF_LIKE(3, 4)
static void print_line(const struct printer *printer, const char *label, const char *format, ...)
{
    char line[MAX_LINE_BYTES], printable[4 * MAX_LINE_BYTES];
    int used = snprintf(line, sizeof(line), "%-5s ", label);
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(line + used, sizeof(line) - (size_t)used, format, arguments);
    va_end(arguments);
    printer->on_line(printer->context, text_printable(printable, sizeof(printable), line));
}

static void print_finding(const struct printer *printer, const struct finding *finding)
{
    const error_text where = text_of_place(finding->place.stack, true);

    print_line(printer, labels[finding->outcome], "%s: %s", finding->headline,
               cause_table[finding->cause].name);
    print_line(printer, "WHO", "%s", finding->who);
    print_line(printer, "WHY", "%s%s", finding->evidence, finding->details);
    if (*where.text)
        print_line(printer, "WHERE", "%s", where.text);
    if (*finding->ruled_out)
        print_line(printer, "NOT", "%s", finding->ruled_out);
    if (*finding->advice)
        print_line(printer, "DO", "%s", finding->advice);
}

static void print_phases(const struct printer *printer, const struct judged_job *job)
{
    for (size_t i = 0; job->judged_count && i < MIN(job_count_roles(job), MAX_ROLES_SHOWN); i++) {
        struct role_phases role = role_phases_of(job, i);

        if (role.phases.has_passes && job->role_count > 1)
            print_line(printer, "STEP", "rank%s %s, %s",
                       role.ranks.size > sizeof(uint32_t) ? "s" : "",
                       text_of_ranks(&role.ranks).text, text_of_phases(&role.phases).text);
        else if (role.phases.has_passes)
            print_line(printer, "STEP", "%s", text_of_phases(&role.phases).text);
        buffer_free(&role.ranks);
    }
}

static void print_hint(const struct printer *printer, const struct hint *hint)
{
    const error_text where = text_of_place(hint->stack, false);
    error_text ranks = {""}, gain = {""};

    if (BUFFER_COUNT(&hint->ranks, uint32_t) < hint->job->stepping_count)
        error_format(&ranks, ", rank%s %.200s", hint->ranks.size > sizeof(uint32_t) ? "s" : "",
                     text_of_ranks(&hint->ranks).text);
    if (hint->gain_ns)
        error_format(&gain, ", %.0f%% of the time", 100 * hint->share);
    print_line(printer, "HINT", "%s%s%s: %s%s%s%s; %s", hint->kind, ranks.text, gain.text,
               hint->summary, *where.text ? " (" : "", where.text, *where.text ? ")" : "",
               hint->advice);
}

static void print_notes(const struct printer *printer, const struct judged_job *job)
{
    BUFFER_EACH(const struct verdict_note, note, &printer->verdict->notes)
        if (note->job == job)
            print_line(printer, "NOTE", "%s", note->text);
}

static bool has_namesake(const struct verdict *verdict, const struct judged_job *job)
{
    BUFFER_EACH(struct judged_job *const, other, &verdict->jobs)
        if (*other != job && (*other)->attempt == job->attempt &&
            !strcmp((*other)->ranks[0]->trainer.job, job->ranks[0]->trainer.job))
            return true;
    return false;
}

static void print_job(const struct printer *printer, const struct judged_job *job)
{
    const struct rankscope_trainer *trainer = &job->ranks[0]->trainer;
    size_t count = 0;

    if (has_namesake(printer->verdict, job))
        print_line(printer, "JOB", "%s, attempt %u, with pid %u on %s", trainer->job, job->attempt,
                   trainer->pid, trainer->host);
    else if (BUFFER_COUNT(&printer->verdict->jobs, void *) > 1)
        print_line(printer, "JOB", job->attempt ? "%s, attempt %u" : "%s", trainer->job,
                   job->attempt);
    BUFFER_EACH(const struct finding, finding, &printer->verdict->findings)
        if (finding->job == job && count++ < MAX_FINDINGS_SHOWN)
            print_finding(printer, finding);
    if (count > MAX_FINDINGS_SHOWN)
        print_line(printer, "MORE", "%zu smaller finding(s); --json has them",
                   count - MAX_FINDINGS_SHOWN);
    if (!count && job->detectable_share)
        print_line(printer, labels[job->outcome],
                   "%s: no slowdown in %zu steps of %s; one of %.0f%% would have shown",
                   job->outcome ? "too little data" : "healthy", job->judged_count,
                   TIME(job->normal_ns), 100 * job->detectable_share);
    else if (!count)
        print_line(printer, labels[job->outcome], "too little data");
    print_phases(printer, job);
    BUFFER_EACH(const struct hint, hint, &printer->verdict->hints)
        if (hint->job == job)
            print_hint(printer, hint);
    print_line(printer, "DATA", "%zu of %u ranks%s%s, %" PRIu64 " records lost",
               job->rank_count + job->unread_count, job->world_size + job->unread_count,
               job_script(job) ? " of " : "", job_script(job) ? basename(job_script(job)) : "",
               job->lost);
    print_notes(printer, job);
}

void verdict_each_line(const struct verdict *verdict, verdict_line_fn on_line, void *context)
{
    const struct printer printer = {verdict, on_line, context};
    size_t shown = 0;

    for (int outcome = OUTCOME_FAILED; outcome >= 0; outcome--)
        BUFFER_EACH(struct judged_job *const, job, &verdict->jobs) {
            if ((int)(*job)->outcome != outcome)
                continue;
            if (shown++)
                on_line(context, "");
            print_job(&printer, *job);
        }
    if (!shown)
        print_line(&printer, labels[verdict->outcome], "too little data");
    print_notes(&printer, NULL);
}

static void to_stream(void *out, const char *line)
{
    fprintf(out, "%s\n", line);
}

void verdict_print(const struct verdict *verdict, FILE *out)
{
    verdict_each_line(verdict, to_stream, out);
}

static void json_job(FILE *out, const struct judged_job *job, enum outcome outcome)
{
    json_raw(out, "{\"job\":");
    json_string(out, job->ranks[0]->trainer.job);
    json_number_member(out, "attempt", job->attempt);
    json_text_member(out, "verdict", outcome_names[outcome]);
}

static void json_ranks(FILE *out, const char *label, const struct buffer *ranks)
{
    json_key(out, label);
    json_rank_list(out, ranks);
}

static void json_slowdown(FILE *out, const struct finding *finding)
{
    json_number_member(out, "gainNs", (uint64_t)finding->gain_ns);
    if (finding->period_steps)
        json_number_member(out, "periodSteps", finding->period_steps);
    if (finding->is_rising)
        json_raw(out, ",\"rising\":true");
    fprintf(out, ",\"waiters\":{\"direct\":%u,\"indirect\":%u}", finding->direct_waiters,
            finding->indirect_waiters);
}

static void json_roles(FILE *out, const struct judged_job *job)
{
    json_raw(out, ",\"roles\":[");
    for (size_t i = 0; i < job->role_count; i++) {
        const struct buffer *members = &job->roles[i].members;

        fprintf(out, "%s{\"stage\":%u,\"ranks\":[", i ? "," : "", job->roles[i].stage);
        BUFFER_EACH(const uint32_t, rank, members)
            fprintf(out, "%s%u", rank == members->data ? "" : ",",
                    job->stepping[*rank]->trainer.rank);
        json_raw(out, "]}");
    }
    json_raw(out, "]");
}

static void json_finding(FILE *out, const struct finding *finding)
{
    char joined[8 * KIB], evidence[sizeof(joined)];

    json_job(out, finding->job, finding->outcome);
    if (finding->rank) {
        json_number_member(out, "rank", finding->rank->trainer.rank);
        json_text_member(out, "host", finding->rank->trainer.host);
    } else {
        json_raw(out, ",\"rank\":null");
    }
    json_ranks(out, "ranks", &finding->ranks);
    fprintf(out, ",\"everyRank\":%s", finding->hits_every_rank ? "true" : "false");
    if (finding->group_name) {
        json_raw(out, ",\"group\":{\"name\":");
        json_string(out, finding->group_name);
        json_ranks(out, "ranks", &finding->group_ranks);
        json_raw(out, "}");
    }
    if (finding->start_ns) {
        json_number_member(out, "startNs", (uint64_t)finding->start_ns);
        json_number_member(out, "endNs", (uint64_t)finding->end_ns);
    }
    json_text_member(out, "cause", cause_table[finding->cause].name);
    json_number_member(out, "costNs", (uint64_t)finding->cost_ns);
    if (finding->end_index)
        json_slowdown(out, finding);
    fprintf(out, ",\"steps\":[%" PRIu64 ",%" PRIu64 "]", finding->first_step, finding->last_step);
    if (finding->culprit_pid) {
        fprintf(out, ",\"culprit\":{\"pid\":%u,\"tid\":%u", finding->culprit_pid,
                finding->culprit_tid);
        json_text_member(out, "comm", finding->culprit_comm);
        if (finding->culprit_rank && finding->culprit_rank != finding->rank)
            json_number_member(out, "rank", finding->culprit_rank->trainer.rank);
        json_raw(out, "}");
    }
    json_place(out, &finding->place);
    if (finding->exception) {
        json_raw(out, ",\"exception\":{\"type\":");
        json_string(out, finding->exception->type);
        json_text_member(out, "message", finding->exception->message ?: "");
        json_raw(out, "}");
    }
    json_text_member(out, "summary", finding->headline);
    json_text_member(out, "who", finding->who);
    snprintf(joined, sizeof(joined), "%s%s", finding->evidence, finding->details);
    json_text_member(out, "evidence", text_repair(evidence, sizeof(evidence), joined));
    json_text_member(out, "ruledOut", finding->ruled_out);
    json_text_member(out, "advice", finding->advice);
    json_raw(out, "}");
}

static void json_hint(FILE *out, const struct hint *hint)
{
    json_raw(out, "{\"kind\":");
    json_string(out, hint->kind);
    json_text_member(out, "job", hint->job->ranks[0]->trainer.job);
    json_number_member(out, "attempt", hint->job->attempt);
    json_ranks(out, "ranks", &hint->ranks);
    if (hint->gain_ns) {
        json_number_member(out, "gainNs", (uint64_t)hint->gain_ns);
        fprintf(out, ",\"share\":%.3f", hint->share);
    }
    if (hint->step_gain_ns)
        json_number_member(out, "stepGainNs", (uint64_t)hint->step_gain_ns);
    json_place(out, &(struct place){.stack = hint->stack});
    json_text_member(out, "summary", hint->summary);
    json_text_member(out, "advice", hint->advice);
    json_raw(out, "}");
}

static void json_notes(FILE *out, const struct verdict *verdict, const struct judged_job *job)
{
    size_t count = 0;

    json_raw(out, ",\"notes\":[");
    BUFFER_EACH(const struct verdict_note, note, &verdict->notes)
        if (note->job == job) {
            json_raw(out, count++ ? "," : "");
            json_string(out, note->text);
        }
    json_raw(out, "]}");
}

static void json_step(FILE *out, const struct rank_steps *rank, const struct step_row *row)
{
    const float *shares = row->shares;
    int64_t work_ns = rank_summary_device_ns(row);
    int64_t wait_ns = MIN(whole_ns(shares[SHARE_PEERS]), row->wall_ns - work_ns);

    fprintf(out, "{\"rank\":%u", rank->trainer.rank);
    json_number_member(out, "step", row->number);
    json_number_member(out, "startNs", (uint64_t)row->start_ns);
    json_number_member(out, "lengthNs", (uint64_t)row->wall_ns);
    if (shares[SHARE_KERNELS] > 0) {
        json_number_member(out, "deviceWorkNs", (uint64_t)work_ns);
        json_number_member(out, "deviceWaitNs", (uint64_t)wait_ns);
        json_number_member(out, "deviceIdleNs", (uint64_t)(row->wall_ns - work_ns - wait_ns));
    }
    json_raw(out, "}");
}

static void json_steps(FILE *out, const struct judged_job *job)
{
    size_t count = 0;

    json_raw(out, ",\"steps\":[");
    for (size_t r = 0; r < job->rank_count; r++)
        BUFFER_EACH(const struct step_row, row, &job->ranks[r]->steps) {
            json_raw(out, count++ ? "," : "");
            json_step(out, job->ranks[r], row);
        }
    json_raw(out, "]");
}

void verdict_print_json(const struct verdict *verdict, bool with_steps, FILE *out)
{
    fprintf(out, "{\"verdict\":\"%s\",\"findings\":[", outcome_names[verdict->outcome]);
    BUFFER_EACH(const struct finding, finding, &verdict->findings) {
        json_raw(out, finding == verdict->findings.data ? "" : ",");
        json_finding(out, finding);
    }
    json_raw(out, "],\"hints\":[");
    BUFFER_EACH(const struct hint, hint, &verdict->hints) {
        json_raw(out, hint == verdict->hints.data ? "" : ",");
        json_hint(out, hint);
    }
    json_raw(out, "],\"jobs\":[");
    BUFFER_EACH(struct judged_job *const, job, &verdict->jobs) {
        json_raw(out, job == verdict->jobs.data ? "" : ",");
        json_job(out, *job, (*job)->outcome);
        json_number_member(out, "ranks", (*job)->rank_count + (*job)->unread_count);
        json_number_member(out, "worldSize", (*job)->world_size + (*job)->unread_count);
        json_number_member(out, "judgedSteps", (*job)->judged_count);
        json_number_member(out, "medianStepNs", (uint64_t)(*job)->normal_ns);
        json_number_member(out, "idealStepNs",
                           (uint64_t)((*job)->ideal_ns ? (*job)->ideal_ns : (*job)->normal_ns));
        if ((*job)->detectable_share)
            fprintf(out, ",\"detectableShare\":%.3f", (*job)->detectable_share);
        if (job_script(*job))
            json_text_member(out, "script", job_script(*job));
        json_roles(out, *job);
        json_phases(out, *job);
        if (with_steps)
            json_steps(out, *job);
        json_number_member(out, "lost", (*job)->lost);
        json_notes(out, verdict, *job);
    }
    json_raw(out, "]");
    json_notes(out, verdict, NULL);
    json_raw(out, "\n");
}
