/* The report's table of phases, by role and by rank. */
#include "plugin/analysis/tool_output.h"
#include "plugin/verdict/output/page.h"
#include "plugin/verdict/output/print_phases.h"

#define MAX_ROLES 32
#define OPEN_RANKS 16
#define MAX_RANKS 256

static void put_row(FILE *out, const char *label, const struct step_phases *phases)
{
    double step_ns = MAX(step_phases_step_ns(phases), 1);

    page_put_text(out, "<tr><th class=\"text\">", label, "");
    fprintf(out, "<td>%s<td><div class=\"bar\">", TIME(step_ns));
    for (enum phase phase = 0; phase < PHASE_COUNT; phase++)
        if (step_phases_mean_ns(phases, phase) > step_ns / 1000)
            fprintf(out, "<i class=\"%s\" style=\"flex:%.1f\"></i>", phase_names[phase],
                    100 * step_phases_mean_ns(phases, phase) / step_ns);
    fputs("</div>", out);
    for (enum phase phase = 0; phase < PHASE_COUNT; phase++)
        fprintf(out, "<td>%s",
                text_of_time((uint64_t)whole_ns(step_phases_mean_ns(phases, phase))).text);
    fputs("\n", out);
}

static void begin_table(FILE *out)
{
    fputs("<div class=\"scroll\"><table class=\"phases\"><thead><tr><th><th>mean step<th "
          "class=\"bars\">",
          out);
    for (enum phase phase = 0; phase < PHASE_COUNT; phase++)
        fprintf(out, "<th><i class=\"key %s\"></i>%s", phase_names[phase], phase_names[phase]);
    fputs("<tbody>\n", out);
}

static void put_ranks(FILE *out, const struct judged_job *job, size_t count)
{
    for (size_t r = 0; r < count; r++) {
        struct step_phases phases = {0};
        char label[32];

        step_phases_add_rank(&phases, job, r);
        snprintf(label, sizeof(label), "rank %u", job->stepping[r]->trainer.rank);
        put_row(out, label, &phases);
    }
}

void page_put_phases(FILE *out, const struct judged_job *job, size_t charted_jobs)
{
    size_t count = MIN(job->stepping_count, MAX_RANKS / MAX(charted_jobs, 1));

    if (!job->step_count || !step_phases_of_role(job, NULL).has_passes)
        return;
    fputs("<h3>Where a step goes</h3><p class=\"hint\"><i>between</i> is the time between the "
          "optimizer and the next forward.</p>\n",
          out);
    begin_table(out);
    for (size_t i = 0; i < MIN(job_count_roles(job), MAX_ROLES); i++) {
        struct role_phases role = role_phases_of(job, i);

        put_row(out, job->role_count > 1 ? text_of_role(job, i).text : "all ranks", &role.phases);
        buffer_free(&role.ranks);
    }
    if (count > OPEN_RANKS) {
        fprintf(out, "</table></div><details><summary>%zu of %zu ranks</summary>", count,
                job->stepping_count);
        begin_table(out);
    }
    put_ranks(out, job, count);
    fputs(count > OPEN_RANKS ? "</table></div></details>\n" : "</table></div>\n", out);
}
