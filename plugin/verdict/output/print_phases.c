/* Prints where a step goes, as text and as JSON. */
#include "plugin/verdict/output/print_phases.h"

#include "proto/util/json.h"

error_text text_of_phases(const struct step_phases *phases)
{
    static const char *const words[PHASE_COUNT] = {
        [PHASE_DATALOADER] = "loader",
        [PHASE_BETWEEN] = "between the optimizer and the next forward",
    };
    double step_ns = step_phases_step_ns(phases);
    error_text text;

    error_format(&text, "%s:", TIME(step_ns));
    for (enum phase phase = 0; phase < PHASE_COUNT; phase++) {
        double share = step_phases_mean_ns(phases, phase) / MAX(step_ns, 1);
        size_t used = strlen(text.text);

        if (share >= 0.005)
            snprintf(text.text + used, sizeof(text.text) - used, "%s %s %.0f%%",
                     text.text[used - 1] == ':' ? "" : ",",
                     words[phase] ? words[phase] : phase_names[phase], 100 * share);
    }
    return text;
}

void json_phase_times(FILE *out, const struct step_phases *phases)
{
    int64_t step_ns = whole_ns(step_phases_step_ns(phases)), other_ns = step_ns;

    for (enum phase phase = 0; phase < PHASE_BETWEEN; phase++) {
        int64_t ns = MIN(whole_ns(step_phases_mean_ns(phases, phase)), other_ns);

        fprintf(out, ",\"%sNs\":", phase_names[phase]);
        json_number(out, (uint64_t)ns);
        other_ns -= ns;
    }
    json_number_member(out, "otherNs", (uint64_t)other_ns);
    json_raw(out, ",\"step\":{\"lengthNs\":");
    json_number(out, (uint64_t)step_ns);
    json_number_member(
        out, "beforeForwardNs",
        (uint64_t)MIN(whole_ns(step_phases_mean_ns(phases, PHASE_BETWEEN)), other_ns));
    json_raw(out, "}");
}

size_t job_count_roles(const struct judged_job *job)
{
    return job->role_count ? job->role_count : job->step_count > 0;
}

struct role_phases role_phases_of(const struct judged_job *job, size_t index)
{
    const struct role *role = job->role_count ? &job->roles[index] : NULL;
    struct role_phases found = {.phases = step_phases_of_role(job, role)};

    for (size_t i = 0; i < (role ? role_size(role) : job->stepping_count); i++) {
        size_t rank = role ? ((const uint32_t *)role->members.data)[i] : i;

        buffer_append(&found.ranks, &job->stepping[rank]->trainer.rank, sizeof(uint32_t));
    }
    return found;
}

void json_rank_list(FILE *out, const struct buffer *ranks)
{
    json_raw(out, "[");
    BUFFER_EACH(const uint32_t, rank, ranks)
        fprintf(out, "%s%u", rank == ranks->data ? "" : ",", *rank);
    json_raw(out, "]");
}

void json_phases(FILE *out, const struct judged_job *job)
{
    json_raw(out, ",\"phases\":[");
    for (size_t i = 0; i < job_count_roles(job); i++) {
        struct role_phases role = role_phases_of(job, i);

        json_raw(out, i ? ",{\"ranks\":" : "{\"ranks\":");
        json_rank_list(out, &role.ranks);
        json_phase_times(out, &role.phases);
        json_raw(out, "}");
        buffer_free(&role.ranks);
    }
    json_raw(out, "],\"rankPhases\":[");
    for (size_t r = 0; job->step_count && r < job->stepping_count; r++) {
        struct step_phases phases = {0};

        step_phases_add_rank(&phases, job, r);
        fprintf(out, "%s{\"rank\":%u", r ? "," : "", job->stepping[r]->trainer.rank);
        json_phase_times(out, &phases);
        json_raw(out, "}");
    }
    json_raw(out, "]");
}
