/* Makes each row's phases add up to its length, from the host's times or the device's. */
#include "plugin/verdict/model/step_phases.h"

#include "plugin/verdict/window.h"

static enum phase phase_named(const char *name)
{
    for (enum phase phase = 0; phase < PHASE_OTHER; phase++)
        if (!strcmp(name, phase_names[phase]))
            return phase;
    return strcmp(name, "evaluate") ? PHASE_OTHER : PHASE_FORWARD;
}

/* A host's phases then say only where it waited for the device. Its stalls cost their idle time. */
static void take_device_times(double *ns, const double *device_ns, const struct step_row *row)
{
    double between_ns = ns[PHASE_BETWEEN], outside_ns = (double)row->wall_ns, passes_ns = 0;

    for (enum phase phase = PHASE_FORWARD; phase <= PHASE_OPTIMIZER; phase++)
        passes_ns += device_ns[phase];
    ns[PHASE_DATALOADER] = row->shares[SHARE_DATA];
    ns[PHASE_COMMUNICATION] = row->shares[SHARE_PEERS];
    outside_ns -= ns[PHASE_DATALOADER] + ns[PHASE_COMMUNICATION];
    /* Waits that were not timed lie inside the passes. */
    double scale = MIN(1, MAX(outside_ns, 0) / passes_ns);
    for (enum phase phase = PHASE_FORWARD; phase <= PHASE_OPTIMIZER; phase++)
        ns[phase] = scale * device_ns[phase];
    ns[PHASE_BETWEEN] = MIN(between_ns, MAX(outside_ns - passes_ns, 0));
}

static void add_row(struct step_phases *sum, const struct rank_steps *rank,
                    const struct step_row *row, bool with_device)
{
    double ns[PHASE_COUNT] = {0}, device_ns[PHASE_COUNT] = {0}, known_ns = 0;
    bool has_passes = false;

    EACH_CONTRIBUTION(item, rank, row) {
        has_passes |= item->type == CONTRIBUTION_PHASE;
        if (item->type == CONTRIBUTION_PHASE)
            ns[phase_named(item->contributor->name)] += item->ns;
        else if (with_device && item->type == CONTRIBUTION_RANGE &&
                 !strcmp(item->contributor->domain, DOMAIN_STREAM))
            device_ns[phase_named(item->contributor->name)] += item->ns;
    }
    if (device_ns[PHASE_FORWARD] + device_ns[PHASE_BACKWARD] + device_ns[PHASE_OPTIMIZER] > 0) {
        take_device_times(ns, device_ns, row);
    } else if (!has_passes) {
        ns[PHASE_DATALOADER] = row->shares[SHARE_DATA];
        ns[PHASE_COMMUNICATION] = row->shares[SHARE_PEERS];
    }
    for (enum phase phase = 0; phase < PHASE_OTHER; phase++)
        known_ns += ns[phase];
    double scale = known_ns > (double)row->wall_ns ? (double)row->wall_ns / known_ns : 1;
    for (enum phase phase = 0; phase < PHASE_OTHER; phase++)
        sum->ns[phase] += scale * ns[phase];
    sum->ns[PHASE_OTHER] += MAX(0, (double)row->wall_ns - known_ns);
    sum->has_passes |= has_passes;
    sum->row_count++;
}

void step_phases_add_row(struct step_phases *sum, const struct rank_steps *rank,
                         const struct step_row *row)
{
    add_row(sum, rank, row, true);
}

void step_phases_add_host_row(struct step_phases *sum, const struct rank_steps *rank,
                              const struct step_row *row)
{
    add_row(sum, rank, row, false);
}

void step_phases_add_rank(struct step_phases *sum, const struct judged_job *job, size_t rank)
{
    const struct rank_steps *steps = job->stepping[rank];

    for (size_t s = 0; s < job->step_count; s++)
        if (!job->judged_count ||
            (job->uses[s] == STEP_JUDGED && row_is_in_window(steps, job_row(job, rank, s))))
            step_phases_add_row(sum, steps, job_row(job, rank, s));
}

struct step_phases step_phases_of_role(const struct judged_job *job, const struct role *role)
{
    struct step_phases sum = {0};

    for (size_t r = 0; !role && r < job->stepping_count; r++)
        step_phases_add_rank(&sum, job, r);
    if (role)
        BUFFER_EACH(const uint32_t, rank, &role->members)
            step_phases_add_rank(&sum, job, *rank);
    return sum;
}

double step_phases_step_ns(const struct step_phases *sum)
{
    double ns = 0;

    for (enum phase phase = 0; phase < PHASE_COUNT; phase++)
        ns += step_phases_mean_ns(sum, phase);
    return ns;
}

double step_phases_outside_ns(const struct step_phases *sum)
{
    return step_phases_mean_ns(sum, PHASE_BETWEEN) + step_phases_mean_ns(sum, PHASE_OTHER);
}
