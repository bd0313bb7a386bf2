/* Uses device records to find the steps that cannot be compared, or that only seem slow. */
#include "plugin/verdict/model/slowdowns.h"

#define LEAST_RISE (LEAST_SHARE / 2)
/* Steps. A host may be so far ahead when its device passes the first timing event. */
#define MAX_UNTIMED_START 10

bool step_has_device(const struct judged_job *job, size_t step)
{
    for (size_t r = 0; r < job->stepping_count; r++)
        if (job_row(job, r, step)->shares[SHARE_KERNELS] > 0)
            return true;
    return false;
}

/* 0 if no rank has device records. A device may spend a whole step in one collective. */
static size_t count_watched(const struct judged_job *job, size_t step)
{
    size_t count = 0;

    for (size_t r = 0; r < job->stepping_count; r++) {
        const struct step_row *row = job_row(job, r, step);

        count += row->shares[SHARE_KERNELS] > 0 || row_busy_ns(row) < (double)row->wall_ns / 100;
    }
    return step_has_device(job, step) ? count : 0;
}

/* Timing events begin within one of the first steps, whose row says so. Returns the next step. */
static size_t set_aside_before_timing(struct judged_job *job, size_t usual)
{
    size_t end = 0;

    for (size_t s = 0; s < MIN(job->step_count, MAX_UNTIMED_START); s++) {
        if (count_watched(job, s) >= usual)
            break;
        for (size_t r = 0; r < job->stepping_count; r++)
            end = row_is_unwatched(job_row(job, r, s)) ? s + 1 : end;
    }
    for (size_t s = 0; s < end; s++)
        if (job->uses[s] == STEP_JUDGED)
            job->uses[s] = STEP_WARM_UP;
    return end;
}

/*
 * A request may switch the devices' records on for a part of the trace. Steps with them cannot be
 * compared with steps without, so the fewer are set aside, with those in which the switch fell.
 */
static void set_aside_unlike(struct verdict *verdict, struct judged_job *job, double *values)
{
    size_t with_all = 0, unlike = 0, usual;

    for (size_t s = 0; s < job->step_count; s++) {
        values[s] = -(double)count_watched(job, s);
        with_all += count_watched(job, s) == job->stepping_count;
    }
    usual = (size_t)-median_of(values, job->step_count);
    size_t first = set_aside_before_timing(job, usual);
    for (size_t s = first; s < job->step_count; s++)
        for (size_t near = s > first ? s - 1 : s; near < MIN(s + 2, job->step_count); near++)
            if (job->uses[s] == STEP_JUDGED && count_watched(job, near) != usual) {
                job->uses[s] = STEP_UNLIKE;
                unlike++;
            }
    if (unlike)
        verdict_note(verdict, job,
                     "only %zu of %zu steps have device records for every rank, so %zu were set "
                     "aside",
                     with_all, job->step_count, unlike);
    if (usual && usual < job->stepping_count)
        verdict_note(
            verdict, job,
            "%zu rank(s) have no device records, so their work cannot be told from waiting",
            job->stepping_count - usual);
}

struct load {
    double steps, kernels, calls, ns, wall_ns;
};

static void add_load(struct load *load, const struct step_row *row)
{
    load->steps++;
    load->wall_ns += (double)row->wall_ns;
    load->kernels += row->kernels;
    load->calls += row->calls;
    load->ns += row->shares[SHARE_KERNELS];
}

static struct load load_of(const struct judged_job *job, size_t step)
{
    struct load load = {0};

    for (size_t r = 0; r < job->stepping_count; r++)
        add_load(&load, job_row(job, r, step));
    return load;
}

/* Steps are short while hosts gain on their devices, and would make too fast a baseline. */
static void set_aside_filling(struct judged_job *job, double *values)
{
    for (size_t s = 0; s < job->step_count; s++)
        values[s] = load_of(job, s).kernels;
    double kernels = median_of(values, job->step_count);
    for (size_t s = 0; s < job->step_count; s++)
        values[s] = load_of(job, s).calls;
    double calls = median_of(values, job->step_count);
    for (size_t s = 0; calls && s < job->step_count; s++) {
        struct load load = load_of(job, s);

        if (job->uses[s] == STEP_JUDGED && load.kernels < 0.75 * kernels &&
            load.calls >= 0.9 * calls && step_wall_ns(job, s) < 0.75 * job->normal_ns)
            job->uses[s] = STEP_WARM_UP;
    }
}

/* The same without device times, where only its length tells such a step. */
static void set_aside_unwatched_filling(struct judged_job *job)
{
    double sum_ns = 0, count = 0;

    for (size_t s = 0; s < job->step_count; s++) {
        sum_ns += job->uses[s] == STEP_JUDGED ? step_wall_ns(job, s) : 0;
        count += job->uses[s] == STEP_JUDGED;
    }
    for (size_t s = 0; s < job->step_count; s++)
        for (size_t r = 0; r < job->stepping_count && job->uses[s] == STEP_JUDGED; r++)
            if (row_is_unwatched(job_row(job, r, s)) &&
                (double)job_row(job, r, s)->wall_ns < sum_ns / count / SEVERAL)
                job->uses[s] = STEP_WARM_UP;
}

static void note_unwatched(struct verdict *verdict, const struct judged_job *job)
{
    struct buffer ranks = {0};

    for (size_t r = 0; job->step_count > 1 && r < job->stepping_count; r++)
        if (row_is_unwatched(job_row(job, r, job->step_count - 1)))
            verdict_append(verdict, &ranks, &job->stepping[r]->trainer.rank, sizeof(uint32_t));
    if (ranks.size)
        verdict_note(verdict, job,
                     "rank%s %s: device times are not watched, so a slow device or link cannot be "
                     "named; the job's log says why",
                     ranks.size > sizeof(uint32_t) ? "s" : "", text_of_ranks(&ranks).text);
    buffer_free(&ranks);
}

void device_steps_set_aside(struct verdict *verdict, struct judged_job *job, double *values)
{
    note_unwatched(verdict, job);
    set_aside_unlike(verdict, job, values);
    set_aside_filling(job, values);
    set_aside_unwatched_filling(job);
}

bool unlike_steps_are_slower(const struct judged_job *job)
{
    double judged_ns = 0, unlike_ns = 0, unlike = 0;

    for (size_t s = 0; s < job->step_count; s++) {
        judged_ns += job->uses[s] == STEP_JUDGED ? step_wall_ns(job, s) : 0;
        unlike_ns += job->uses[s] == STEP_UNLIKE ? step_wall_ns(job, s) : 0;
        unlike += job->uses[s] == STEP_UNLIKE;
    }
    return unlike_ns * (double)job->judged_count > (1 + 2 * LEAST_RISE) * judged_ns * unlike;
}

/*
 * A host that is ahead of its device has long steps when it stalls or waits for its queue. The
 * device then runs more kernels in a step, although no more were launched and each took no longer.
 */
bool is_only_the_queue(const struct search *search, const struct slowdown *slowdown)
{
    struct load in = {0}, out = {0}, peers = {0};
    uint32_t most = 0, fewest = UINT32_MAX;

    for (size_t i = 0; slowdown->share == SHARE_KERNELS && i < search->count; i++)
        for (size_t r = 0; r < search->job->stepping_count; r++) {
            const struct step_row *row = search_row(search, r, i);
            bool is_in = i >= slowdown->stretch.first && i < slowdown->stretch.end;
            struct load *own = is_in ? &in : &out;

            if (r != slowdown->worst && !is_in)
                continue;
            add_load(r == slowdown->worst ? own : &peers, row);
            most = r == slowdown->worst && is_in ? MAX(most, row->kernels) : most;
            fewest = r == slowdown->worst && is_in ? MIN(fewest, row->kernels) : fewest;
        }
    if (!in.calls || !out.calls || !in.kernels || !out.kernels || !out.ns)
        return false;
    /* Its peers' steps were as long, with less to do: they did wait. */
    if (peers.steps && in.ns / in.steps > 1.05 * peers.ns / peers.steps &&
        in.wall_ns / in.steps < 1.05 * peers.wall_ns / peers.steps)
        return false;
    double rise = in.kernels / in.steps / (out.kernels / out.steps) - 1;
    double slower = in.ns / in.steps / (out.ns / out.steps) - 1;
    double more_calls = in.calls / in.steps / (out.calls / out.steps) - 1;
    if (rise > 0.1)
        return slower < 1.25 * rise && more_calls < rise / 4;
    /* Long steps and short ones in turn. */
    return most > 1.1 * fewest && slower < MAX(rise, 0) + LEAST_RISE && more_calls < LEAST_RISE;
}
