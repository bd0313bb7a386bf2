/* The tool `phases` of `analyze`: where a step goes, by role and by rank. Roles need the judge. */
#include "plugin/analysis/tool_output.h"
#include "plugin/verdict/output/print_phases.h"
#include "plugin/verdict/private.h"

static int shard_begin(struct rankscope_shard *shard)
{
    struct rank_steps_builder **builder = shard->state;

    *builder = rank_steps_builder_new(shard->trainer, NULL);
    return *builder ? 0 : -ENOMEM;
}

static int shard_merge(struct rankscope_shard *shard)
{
    return reading_take_shard(shard->analysis->state, shard);
}

static void print_row(const struct rankscope_analysis *analysis, const struct judged_job *job,
                      const struct role_phases *row, bool is_role, FILE *out)
{
    if (analysis->json) {
        tool_json_begin(out, "phases", NULL);
        json_text_member(out, "job", job->ranks[0]->trainer.job);
        json_number_member(out, "attempt", job->attempt);
        json_key(out, is_role ? "ranks" : "rank");
        if (is_role)
            json_rank_list(out, &row->ranks);
        else
            json_number(out, *(const uint32_t *)row->ranks.data);
        json_phase_times(out, &row->phases);
        json_raw(out, "}\n");
        return;
    }
    fprintf(out, "%10s", TIME(step_phases_step_ns(&row->phases)));
    for (enum phase phase = 0; phase < PHASE_COUNT; phase++)
        fprintf(out, " %*s", (int)MAX(strlen(phase_names[phase]), 9),
                text_of_time((uint64_t)whole_ns(step_phases_mean_ns(&row->phases, phase))).text);
    fprintf(out, "  %s %s\n", is_role ? "the role of" : "rank", text_of_ranks(&row->ranks).text);
}

static void print_job(const struct rankscope_analysis *analysis, const struct judged_job *job,
                      FILE *out)
{
    char name[1024];

    if (!analysis->json) {
        fprintf(out, "Phases of a mean step of job %s, without its warm-up and pauses\n%10s",
                text_printable(name, sizeof(name), job->ranks[0]->trainer.job), "step");
        for (enum phase phase = 0; phase < PHASE_COUNT; phase++)
            fprintf(out, " %9s", phase_names[phase]);
        fputs("\n", out);
    }
    for (size_t i = 0; i < job_count_roles(job); i++) {
        struct role_phases role = role_phases_of(job, i);

        print_row(analysis, job, &role, true, out);
        buffer_free(&role.ranks);
    }
    for (size_t r = 0; r < job->stepping_count; r++) {
        struct role_phases rank = {.ranks = {&job->stepping[r]->trainer.rank, sizeof(uint32_t), 0}};

        step_phases_add_rank(&rank.phases, job, r);
        print_row(analysis, job, &rank, false, out);
    }
}

static int end(struct rankscope_analysis *analysis, FILE *out)
{
    struct verdict *verdict = analysis->state;
    bool has_steps = false;

    verdict_join_ranks(verdict);
    int result = verdict_judge(verdict, analysis->input_is_cut, &analysis->error);
    BUFFER_EACH(struct judged_job *const, job, &verdict->jobs)
        if (!result && (*job)->step_count) {
            print_job(analysis, *job, out);
            has_steps = true;
        }
    if (!result && !has_steps)
        analysis->note(analysis, "the trace has no step that all ranks of a job finished");
    return result;
}

static void free_verdict(struct rankscope_analysis *analysis)
{
    verdict_free(analysis->state);
}

const struct rankscope_tool phases_tool = {
    .size = sizeof(struct rankscope_tool),
    .name = "phases",
    .state_size = sizeof(struct verdict),
    .shard_state_size = sizeof(struct rank_steps_builder *),
    .shard_begin = shard_begin,
    .record = reading_add_record,
    .shard_merge = shard_merge,
    .shard_free = reading_free_shard,
    .end = end,
    .free = free_verdict,
};
