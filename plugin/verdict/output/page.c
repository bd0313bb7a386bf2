/* Fills in page.html. The verdict and the ledgers are plain HTML; page.js draws the charts. */
#include "plugin/verdict/output/page.h"

#include "plugin/analysis/tool_output.h"
#include "plugin/verdict/output/rank_summary.h"

#include <inttypes.h>

#define MAX_CHARTED_JOBS 16
#define MAX_LEDGERS 2048 /* on the page, shared among its jobs */
#define MAX_INPUT_NOTES 4
#define OPEN_LEDGERS 16 /* for each job; the rest are in a collapsed table */

#define EMBED(name, file)                                                                          \
    __asm__(".pushsection .rodata\n" #name ":\n.incbin \"plugin/verdict/output/" file "\"\n"       \
            ".byte 0\n.popsection");                                                               \
    extern const char name[] __attribute__((visibility("hidden"))) /* NOLINT: a declarator */

EMBED(page_html, "page.html");
EMBED(page_css, "page.css");
EMBED(page_js, "page.js");

void page_put_text(FILE *out, const char *before, const char *text, const char *after)
{
    char printable[8 * KIB];

    fputs(before, out);
    for (const char *at = text_printable(printable, sizeof(printable), text); *at; at++)
        if (strchr("<>&\"'", *at))
            fprintf(out, "&#%d;", *at);
        else
            putc(*at, out);
    fputs(after, out);
}

static void put_verdict_line(void *out, const char *line)
{
    int length = (int)strcspn(line, " "); /* of its label, such as "WHO" */

    fprintf(out, "<div class=\"%.*s\"><dt>%.*s</dt>", length, line, length, line);
    page_put_text(out, "<dd>", line + length + strspn(line + length, " "), "</dd></div>\n");
}

struct ledgers {
    FILE *out;
    struct rank_summary *ranks;
    bool has_part[PART_COUNT];
    double longest_ns; /* the longest of the ranks' mean step times */
};

static double mean_step_ns(const struct rank_summary *rank)
{
    return (double)rank->wall_ns / (double)MAX(rank->step_count, 1);
}

static void put_ledger(const struct ledgers *ledgers, const struct rank_summary *rank)
{
    static const char *const classes[] = {"", " class=\"hit\"", " class=\"named\""};
    uint64_t wall_ns = (uint64_t)rank->wall_ns, lost = rank->rank_steps->lost;
    FILE *out = ledgers->out;

    fprintf(out, "<tr%s><th>%u", classes[rank->blame], rank->rank_steps->trainer.rank);
    page_put_text(out, "<td class=\"text\">", rank->rank_steps->trainer.host, "");
    fprintf(out, "<td class=\"text\">%s<td>%s<td><div class=\"bar\" style=\"width:%.1f%%\">",
            rank->blame ? cause_table[rank->cause].name : "",
            text_of_time((uint64_t)mean_step_ns(rank)).text,
            100 * mean_step_ns(rank) / ledgers->longest_ns);
    for (int part = 0; part < PART_COUNT; part++)
        if (rank->parts[part] > rank->wall_ns / 1000)
            fprintf(out, "<i class=\"%s\" style=\"flex:%.1f\"></i>", ledger_part_names[part],
                    100 * (double)rank->parts[part] / (double)MAX(rank->wall_ns, 1));
    fputs("</div>", out);
    for (int part = 0; part < PART_COUNT; part++)
        if (ledgers->has_part[part])
            page_put_text(out, "<td>", text_of_share((uint64_t)rank->parts[part], wall_ns).text,
                          "");
    fprintf(out, lost ? "<td>%" PRIu64 "\n" : "<td>-\n", lost);
}

static void put_table(const struct ledgers *ledgers, size_t first, size_t end)
{
    FILE *out = ledgers->out;

    fputs("<div class=\"scroll\"><table><thead><tr><th>rank<th class=\"text\">host"
          "<th class=\"text\">finding<th>mean step<th class=\"bars\">",
          out);
    for (int part = 0; part < PART_COUNT; part++)
        if (ledgers->has_part[part])
            fprintf(out, "<th><i class=\"key %s\"></i>%s", ledger_part_names[part],
                    ledger_part_names[part]);
    fputs("<th>lost records<tbody>\n", out);
    for (size_t r = first; r < end; r++)
        put_ledger(ledgers, &ledgers->ranks[r]);
    fputs("</table></div>\n", out);
}

static int put_ledgers(FILE *out, const struct verdict *verdict, const struct judged_job *job,
                       size_t max_ranks)
{
    struct ledgers ledgers = {out, calloc(job->rank_count, sizeof(struct rank_summary)), {0}, 1};
    size_t count = MIN(job->rank_count, max_ranks);

    if (!ledgers.ranks)
        return -ENOMEM;
    for (size_t r = 0; r < job->rank_count; r++) {
        struct rank_summary *rank = &ledgers.ranks[r];

        *rank = rank_summary_of(verdict, job, job->ranks[r], 0);
        ledgers.longest_ns = MAX(ledgers.longest_ns, mean_step_ns(rank));
        for (int part = 0; part < PART_COUNT; part++)
            ledgers.has_part[part] |= rank->parts[part] > rank->wall_ns / 1000;
    }
    qsort(ledgers.ranks, job->rank_count, sizeof(*ledgers.ranks), rank_summary_order);
    fprintf(out,
            "<h3>Ledgers</h3><p class=\"hint\">Where each training thread's time went in its %s "
            "steps. Ranks with a finding come first, then those that waited least.</p>\n",
            job->judged_count ? "judged" : "finished");
    put_table(&ledgers, 0, MIN(count, OPEN_LEDGERS));
    if (count > OPEN_LEDGERS) {
        fprintf(out, "<details><summary>%zu more ranks</summary>", count - OPEN_LEDGERS);
        put_table(&ledgers, OPEN_LEDGERS, count);
        fputs("</details>\n", out);
    }
    if (count < job->rank_count)
        fprintf(out,
                "<p class=\"hint\">%zu more ranks are left out; <code>rankscope analyze --tool "
                "ledger</code> has them, given the trace.</p>\n",
                job->rank_count - count);
    free(ledgers.ranks);
    return 0;
}

static void put_verdict(FILE *out, const struct verdict *verdict, const struct judged_job *job)
{
    const struct rankscope_trainer *trainer = &job->ranks[0]->trainer;
    time_t seconds = job->ranks[0]->first_ns / SECOND_NS;
    struct tm parts = {0};
    char date[64];

    gmtime_r(&seconds, &parts);
    strftime(date, sizeof(date), "%F %T", &parts);
    page_put_text(out, "<h2>Job <bdi>", trainer->job, "</bdi>");
    if (job_script(job))
        page_put_text(out, " <bdi><code>", job_script(job), "</code></bdi>");
    fprintf(out,
            " <small>attempt %u, %zu rank%s, %zu steps, from %s UTC</small></h2>\n"
            "<dl class=\"verdict %s\">\n",
            job->attempt, job->rank_count, job->rank_count == 1 ? "" : "s", job->step_count, date,
            outcome_names[job->outcome]);
    verdict_each_line_of(verdict, job, put_verdict_line, out);
    fputs("</dl>\n", out);
}

static int put_details(FILE *out, const struct verdict *verdict, const struct judged_job *job)
{
    size_t charted_jobs = MIN(BUFFER_COUNT(&verdict->jobs, void *), MAX_CHARTED_JOBS);

    int result = page_put_roles(out, verdict, job);
    if (!result)
        result = page_put_flames(out, verdict, job);
    if (result)
        return result;
    page_put_phases(out, job, charted_jobs);
    if (job->step_count) {
        fputs("<script type=\"application/json\">", out);
        if (!grid_write(out, verdict, job, charted_jobs))
            return -ENOMEM;
        fputs("</script><noscript><p class=\"hint\">The step times and the heat map need "
              "JavaScript.</p></noscript>\n",
              out);
    } else {
        fputs("<p class=\"hint\">There are no charts, as no step was finished by all ranks.</p>\n",
              out);
    }
    return put_ledgers(out, verdict, job, MAX_LEDGERS / MAX(charted_jobs, 1));
}

static int put_jobs(FILE *out, const struct verdict *verdict)
{
    size_t notes = 0, count = 0;
    int result = 0;

    BUFFER_EACH(const struct verdict_note, note, &verdict->notes)
        if (!note->job && notes++ < MAX_INPUT_NOTES)
            page_put_text(out, "<p class=\"hint input\">Note: ", note->text, "</p>\n");
    if (notes > MAX_INPUT_NOTES)
        fprintf(out, "<p class=\"hint\"><code>rankscope why</code> has %zu more notes.</p>\n",
                notes - MAX_INPUT_NOTES);

    for (int outcome = OUTCOME_FAILED; outcome >= 0; outcome--)
        BUFFER_EACH(struct judged_job *const, job, &verdict->jobs) {
            if (result || (int)(*job)->outcome != outcome)
                continue;
            fputs("<section>", out);
            put_verdict(out, verdict, *job);
            if (count++ < MAX_CHARTED_JOBS)
                result = put_details(out, verdict, *job);
            else
                fputs("<p class=\"hint\">For its charts, make a report of fewer jobs.</p>", out);
            fputs("</section>\n", out);
        }
    return result;
}

static void put_title(FILE *out, const struct verdict *verdict)
{
    const struct finding *worst = verdict->findings.data;

    if (!verdict->findings.size) {
        fputs(verdict->outcome ? "Too little data" : "Healthy", out);
        return;
    }
    bool names_rank = worst->rank && !worst->hits_every_rank;
    if (names_rank)
        fprintf(out, "Rank %u of ", worst->rank->trainer.rank);
    page_put_text(out, names_rank ? "job " : "Job ", worst->job->ranks[0]->trainer.job, "");
    fprintf(out, ": %s, %s", outcome_names[worst->outcome], cause_table[worst->cause].name);
}

static bool starts_with(const char *text, const char *prefix)
{
    return !strncmp(text, prefix, strlen(prefix));
}

int page_write(FILE *out, const struct verdict *verdict)
{
    const char *rest = page_html, *placeholder;
    int result = 0;

    while (!result && (placeholder = strstr(rest, "{{"))) {
        fwrite(rest, 1, (size_t)(placeholder - rest), out);
        if (starts_with(placeholder, "{{title}}"))
            put_title(out, verdict);
        else if (starts_with(placeholder, "{{jobs}}"))
            result = put_jobs(out, verdict);
        else
            fputs(starts_with(placeholder, "{{style}}") ? page_css : page_js, out);
        rest = strstr(placeholder, "}}") + strlen("}}");
    }
    fputs(rest, out);
    return result;
}
