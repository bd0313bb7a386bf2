/* Runs the detectors on a job, tells faults from their side effects, and keeps what costs enough.
 */
#include "plugin/verdict/model/slowdowns.h"

/* Each may look at what the earlier ones have found. */
static void (*const detectors[])(struct search *search) = {
    detect_slow_ranks, detect_echoes, detect_slow_links, detect_long_stage, detect_uneven_load,
};

static void slowdown_free(struct slowdown *slow)
{
    buffer_free(&slow->members);
    buffer_free(&slow->usual_ns);
    free(slow->excess_ns);
}

void search_add(struct search *search, struct slowdown *slow, const double *excess_ns)
{
    size_t length = stretch_length(&slow->stretch);

    slow->excess_ns = calloc(length, sizeof(*slow->excess_ns));
    for (size_t i = 0; slow->excess_ns && i < length; i++)
        slow->excess_ns[i] = (float)excess_ns[slow->stretch.first + i];
    if (slow->excess_ns && buffer_append(&search->slowdowns, slow, sizeof(*slow)))
        return;
    search->verdict->is_out_of_memory = true;
    slowdown_free(slow);
}

static int largest_first(const void *left, const void *right)
{
    const struct slowdown *a = left, *b = right;

    return ORDER_BY(ORDER(a->is_dropped, b->is_dropped),
                    ORDER(b->stretch.excess_ns, a->stretch.excess_ns), ORDER(a->share, b->share),
                    ORDER(a->worst, b->worst));
}

static void keep_largest(struct search *search)
{
    struct buffer *slowdowns = &search->slowdowns;

    buffer_sort(slowdowns, sizeof(struct slowdown), largest_first);
    for (size_t count = BUFFER_COUNT(slowdowns, struct slowdown); count > MAX_SLOWDOWNS; count--) {
        slowdown_free(BUFFER_LAST(slowdowns, struct slowdown));
        slowdowns->size -= sizeof(struct slowdown);
    }
}

static void list_steps(struct search *search)
{
    const struct judged_job *job = search->job;

    for (size_t s = 0; s < job->step_count; s++) {
        const struct step_row *row = job_row(job, 0, s);

        if (job->uses[s] != STEP_JUDGED)
            continue;
        search->steps[search->count] = s;
        search->walls_ns[search->count++] = step_wall_ns(job, s);
        if (row->start_ns + row->wall_ns < search->verdict->since_ns)
            search->window_first = search->count;
    }
    for (size_t i = search->window_first; i < search->count; i++)
        search->window_ns += search->walls_ns[i];
    const struct series walls = search_series(search, search->walls_ns);
    size_t usual_count = series_count_usual(walls, LEAST_SHARE * job->normal_ns);
    search->usual_ns = MAX(1, series_median(series_part(walls, 0, usual_count)));
}

bool search_open(struct search *search, struct verdict *verdict, struct judged_job *job)
{
    size_t room = MAX(job->step_count, job->stepping_count);

    *search = (struct search){
        .verdict = verdict,
        .job = job,
        .steps = calloc(job->step_count, sizeof(size_t)),
        .walls_ns = calloc(job->step_count, sizeof(double)),
        .excess_ns = calloc(room, sizeof(double)),
        .values = calloc(room, sizeof(double)),
        .other_values = calloc(room, sizeof(double)),
        .scratch = calloc(room, sizeof(double)),
    };
    if (!search->steps || !search->walls_ns || !search->excess_ns || !search->values ||
        !search->other_values || !search->scratch)
        return false;
    list_steps(search);
    bool lacks_devices = unmarked_waits_find(search);
    search->is_whole_job =
        job->stepping_count >= job->world_size && !job->unread_count && !lacks_devices;
    if (!wait_graph_open(&search->graph, job, search->is_whole_job) ||
        !replay_open(&search->replay, &search->graph) || !roles_find(search))
        return false;
    launch_stalls_charge(search);
    untimed_waits_divide(search);
    return baselines_find(search);
}

void search_close(struct search *search)
{
    BUFFER_EACH(struct slowdown, slow, &search->slowdowns)
        slowdown_free(slow);
    buffer_free(&search->slowdowns);
    replay_free(&search->replay);
    wait_graph_free(&search->graph);
    free(search->baselines);
    free(search->usual_rows);
    free(search->steps);
    free(search->walls_ns);
    free(search->excess_ns);
    free(search->values);
    free(search->other_values);
    free(search->scratch);
}

/* Of one rank's work, from the middle of the steps on. That is the hardest slowdown to see. */
static double find_detectable_share(const struct search *search)
{
    const struct series work = search_series(search, search->values);
    size_t busiest = 0, half = search->count / 2;

    for (size_t r = 1; r < search->job->stepping_count; r++)
        if (search->baselines[r].busy_ns > search->baselines[busiest].busy_ns)
            busiest = r;
    for (size_t i = 0; i < search->count; i++)
        search->values[i] = row_work_ns(search_row(search, busiest, i));
    double drift_ns = series_mean(work) * drift_share(search, series_jitter(work), half);
    double chance_ns =
        series_least_rise(series_part(work, 0, half), series_part(work, half, search->count));
    double doubted =
        MIN(LEAST_DOUBTED_SHARE, slow_cpu_share(work) * series_mean(work) / search->usual_ns);
    return MAX(MAX(LEAST_SHARE, doubted), MAX(drift_ns, chance_ns) / search->usual_ns);
}

static void search_job(struct search *search)
{
    struct judged_job *job = search->job;
    size_t findings_size = search->verdict->findings.size;

    for (size_t i = 0; i < COUNT_OF(detectors); i++)
        detectors[i](search);
    slowdowns_merge(search, true);
    keep_largest(search);
    BUFFER_EACH(struct slowdown, slow, &search->slowdowns)
        slow->is_dropped |= is_only_the_queue(search, slow);
    /* The array must not move once its elements point to each other. */
    size_t size = search->slowdowns.size;
    if (!buffer_grow(&search->slowdowns,
                     (MAX_EPISODES + MAX_RANKS_APART) * sizeof(struct slowdown))) {
        search->verdict->is_out_of_memory = true;
        return;
    }
    search->slowdowns.size = size;
    side_effects_find(search);
    slowdowns_merge(search, false);
    BUFFER_EACH(struct slowdown, slow, &search->slowdowns)
        if (!slow->is_dropped && !slow->fault && is_slower_machine(search, slow))
            slow->is_dropped = search->has_doubts = true;
    costs_find(search);
    detect_longer_waits(search);
    detect_hidden_loaders(search);
    BUFFER_EACH(const struct slowdown, slow, &search->slowdowns)
        if (!slow->is_dropped)
            evidence_add_finding(search, slow);
    job->ideal_ns = costs_ideal_step_ns(search);
    job->detectable_share = find_detectable_share(search);
    search->verdict->is_out_of_memory |= !waiters_find(search);
    side_effects_mark_waits(search);
    if (search->has_doubts && search->verdict->findings.size == findings_size)
        verdict_note(search->verdict, job,
                     "time on the CPU varies from step to step here, so a rise in it was taken for "
                     "noise");
}

void slowdowns_find(struct verdict *verdict, struct judged_job *job)
{
    struct search search;

    if (!search_open(&search, verdict, job))
        verdict->is_out_of_memory = true;
    else if (search.window_first < search.count)
        search_job(&search);
    search_close(&search);
}
