/* Replays a sample of each slowdown's steps, with and without it. */
#include "plugin/verdict/model/slowdowns.h"

enum fixes {
    FIX_NONE = 0,
    FIX_IT = 1,     /* the slowdown, with its side effects */
    FIX_OTHERS = 2, /* all other slowdowns */
};

static bool is_imbalance(const struct slowdown *slow)
{
    return slow->subject == SUBJECT_STAGE || slow->subject == SUBJECT_LOAD;
}

static double replay_with(struct search *search, const struct slowdown *it, unsigned fixes,
                          size_t at)
{
    wait_graph_build(&search->graph, search->steps[at]);
    replay_clear(&search->replay);
    BUFFER_EACH(const struct slowdown, slow, &search->slowdowns) {
        const struct slowdown *fault = slow->fault ? slow->fault : slow;
        /* An imbalance is how the job is built, so a stall that it hides stays hidden. */
        bool is_kept = it && fault != it && is_imbalance(slow);

        if (slow->put_right && !fault->is_dropped && !is_kept && at >= slow->stretch.first &&
            at < slow->stretch.end && fixes & (fault == it ? FIX_IT : FIX_OTHERS))
            slow->put_right(search, slow, at);
    }
    return replay_step_ns(&search->replay, search->steps[at]);
}

size_t search_count_replays(const struct search *search)
{
    size_t size = search->graph.most_segments + search->job->stepping_count;
    size_t count = MAX(1, BUFFER_COUNT(&search->slowdowns, struct slowdown));

    return MIN(MAX(REPLAYED_SEGMENTS / size / count, SEVERAL), MAX_REPLAYS);
}

/* Systematic sampling, with each step's chance in proportion to its excess. */
void slowdown_each_sample(struct search *search, const struct slowdown *slow, sample_fn on_sample,
                          void *context)
{
    size_t length = stretch_length(&slow->stretch), most = search_count_replays(search);
    double all_ns = 0, sum_ns = 0, taken = 0;

    for (size_t i = 0; i < length; i++)
        all_ns += MAX(0, slow->excess_ns[i]);
    for (size_t i = 0; i < length; i++) {
        if (slow->excess_ns[i] <= 0)
            continue;
        sum_ns += slow->excess_ns[i];
        double due = (double)(size_t)(sum_ns / all_ns * (double)most + 0.5);
        double weight = (due - taken) * all_ns / (double)most / slow->excess_ns[i];
        if (length <= most)
            weight = 1;
        /* The steps that were quicker than the baseline make up for some of the rest. */
        if (weight > 0)
            on_sample(search, context, slow->stretch.first + i,
                      weight * MAX(0, slow->stretch.excess_ns) / all_ns);
        taken = due;
    }
}

static double busy_in_operations_ns(const struct rank_steps *rank, const struct step_row *row)
{
    const struct segment *segments = row_segments(rank, row);
    double share = 0;

    for (uint32_t i = 0; i < row->segment_count; i++)
        share += is_background(&segments[i]) ? 0 : segments[i].end_share - segments[i].start_share;
    return share * row_busy_ns(row);
}

static void add_sample(struct search *search, void *context, size_t at, double weight)
{
    struct slowdown *slow = context;
    double gain_ns =
        replay_with(search, slow, FIX_NONE, at) - replay_with(search, slow, FIX_IT, at);
    bool is_alone = true;

    BUFFER_EACH(const struct slowdown, other, &search->slowdowns)
        is_alone &= other == slow || other->is_dropped || other->fault == slow ||
                    at < other->stretch.first || at >= other->stretch.end;
    if (slow->subject == SUBJECT_RANKS) {
        const struct row_of_rank *usual = &search->usual_rows[slow->worst];

        slow->in_operations_ns +=
            weight * (busy_in_operations_ns(search->job->stepping[slow->worst],
                                            search_row(search, slow->worst, at)) -
                      busy_in_operations_ns(usual->rank, usual->row));
    }
    slow->gain_ns += weight * gain_ns;
    slow->cost_ns += weight * (is_alone ? gain_ns
                                        : replay_with(search, slow, FIX_OTHERS, at) -
                                              replay_with(search, slow, FIX_OTHERS | FIX_IT, at));
}

static bool may_be_a_slow_cpu(const struct search *search, const struct slowdown *slow)
{
    const struct stretch *stretch = &slow->stretch;

    if (slow->subject != SUBJECT_RANKS || stretch->is_rising)
        return false;
    if (slow->share != SHARE_WORK)
        return slow->share == SHARE_KERNELS && search->baselines[slow->worst].is_launch_bound;
    const struct series work = search_share_series(search, slow->worst, SHARE_WORK, search->values);
    double rise_ns =
        stretch->period ? stretch->hit_ns : stretch->excess_ns / (double)stretch_length(stretch);
    return rise_ns < slow_cpu_share(work) * search->baselines[slow->worst].shares[SHARE_WORK];
}

static bool costs_enough(struct search *search, const struct slowdown *slow)
{
    const struct stretch *stretch = &slow->stretch;

    if (is_imbalance(slow)) {
        /* In a short pipeline, even a very long stage costs little. */
        bool is_plain = slow->subject == SUBJECT_STAGE &&
                        stretch->excess_ns >= 2 * LEAST_IMBALANCE_SHARE * stretch->wall_ns;

        return slow->cost_ns >=
               MAX((is_plain ? LEAST_SHARE : LEAST_IMBALANCE_SHARE) * stretch->wall_ns,
                   LEAST_COST_NS);
    }
    /* It was stalled while it spun for a late peer, and would not be without that wait. */
    if (slow->in_operations_ns >= STALL_SHARE * stretch->excess_ns &&
        slow->gain_ns < LEAST_SHARE * stretch->wall_ns)
        return false;
    double least_share =
        slowdown_is_on_all(search, slow) ? LEAST_DOUBTED_SHARE_ON_ALL : LEAST_DOUBTED_SHARE;
    if (slow->gain_ns < least_share * (stretch->wall_ns - slow->gain_ns) &&
        may_be_a_slow_cpu(search, slow)) {
        search->has_doubts = true;
        return false;
    }
    return stretch->excess_ns > 0 &&
           stretch_matters(search, stretch, slow->share, slow->cost_ns / stretch->excess_ns);
}

/* Messages queue up on a slow link, which the replay does not know of. What was observed stands. */
static void observe_cost(const struct search *search, struct slowdown *slow)
{
    const struct series walls = search_series(search, search->walls_ns);
    const struct stretch *stretch = &slow->stretch;

    if (slow->is_dropped || slow->subject != SUBJECT_LINKS || stretch->first < BRIEF_STEPS)
        return;
    BUFFER_EACH(const struct slowdown, other, &search->slowdowns)
        if (other != slow && !other->is_dropped && !is_imbalance(other))
            return;
    double growth_ns = series_mean(series_part(walls, stretch->first, stretch->end)) -
                       series_mean(series_part(walls, 0, stretch->first));
    if (growth_ns > 0)
        slow->cost_ns = slow->gain_ns = growth_ns * (double)stretch_length(stretch);
}

static void drop_if_small(struct search *search, struct slowdown *slow)
{
    /* Beside a larger fault a step is longer, and this one is no smaller for that. */
    double wall_ns = slow->stretch.wall_ns;

    slow->stretch.wall_ns =
        MIN(wall_ns, search->usual_ns * (double)stretch_length(&slow->stretch) + slow->cost_ns);
    slow->is_dropped |= slow->fault || slow->is_echo || !costs_enough(search, slow);
    slow->stretch.wall_ns = wall_ns;
}

void costs_find(struct search *search)
{
    BUFFER_EACH(struct slowdown, slow, &search->slowdowns)
        if (!slow->is_dropped && !slow->fault)
            slowdown_each_sample(search, slow, add_sample, slow);
    BUFFER_EACH(struct slowdown, slow, &search->slowdowns)
        if (slow->subject != SUBJECT_LINKS || slow->fault)
            drop_if_small(search, slow);
    BUFFER_EACH(struct slowdown, slow, &search->slowdowns)
        if (slow->subject == SUBJECT_LINKS) {
            observe_cost(search, slow);
            drop_if_small(search, slow);
        }
}

double costs_ideal_step_ns(struct search *search)
{
    size_t length = search->count - search->window_first;
    size_t count = MIN(length, search_count_replays(search));
    double ideals_ns[MAX_REPLAYS];
    bool has_slow_step = false;

    for (size_t i = 0; i < count; i++) {
        size_t at = search->window_first + (2 * i + 1) * length / (2 * count);
        double gain_ns = 0;
        bool is_slow = false;

        BUFFER_EACH(const struct slowdown, slow, &search->slowdowns)
            if (!slow->is_dropped && at >= slow->stretch.first && at < slow->stretch.end) {
                is_slow = true;
                gain_ns +=
                    slow->subject == SUBJECT_JOB ? slow->excess_ns[at - slow->stretch.first] : 0;
            }
        if (is_slow)
            gain_ns +=
                replay_with(search, NULL, FIX_NONE, at) - replay_with(search, NULL, FIX_OTHERS, at);
        has_slow_step |= is_slow;
        ideals_ns[i] = MAX(0, search->walls_ns[at] - gain_ns);
    }
    double normal_ns = search->job->normal_ns;
    return has_slow_step ? MIN(normal_ns, median_of(ideals_ns, count)) : normal_ns;
}
