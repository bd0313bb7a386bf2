/* Finds the stretches of steps in which a series exceeds its baseline, and tests them. */
#include "plugin/verdict/model/slowdowns.h"

#include <math.h>

static uint64_t number_at(const struct search *search, size_t at)
{
    return search_row(search, 0, at)->number;
}

/* The usual distance between hits, if nearly all keep to it. A pause may take the place of one. */
static uint64_t find_period(const struct search *search, const double *excess_ns,
                            const struct stretch *stretch, double least_ns)
{
    size_t count = 0, regular = 0, last = SIZE_MAX;

    for (size_t i = stretch->first; i < stretch->end; i++) {
        if (excess_ns[i] < least_ns)
            continue;
        if (last != SIZE_MAX && number_at(search, i) > number_at(search, last))
            search->scratch[count++] = (double)(number_at(search, i) - number_at(search, last));
        last = i;
    }
    double period = median_of(search->scratch, count);
    if (count < SEVERAL - 1 || period < 2 || period > UINT32_MAX ||
        3 * stretch->hit_count > 2 * stretch_length(stretch))
        return 0;
    for (size_t i = 0; i < count; i++)
        regular += fmod(search->scratch[i], period) == 0;
    return (double)regular >= PERIODIC_SHARE * (double)count ? (uint64_t)period : 0;
}

struct stretch stretch_of(const struct search *search, const double *excess_ns, size_t first,
                          size_t end)
{
    const struct series series = series_part(search_series(search, excess_ns), first, end);
    double least_ns = series_typical_peak(series) / 4;
    struct stretch stretch = {.first = first, .end = end, .onset = first};

    for (size_t i = first; i < end; i++) {
        stretch.excess_ns += excess_ns[i];
        stretch.wall_ns += search->walls_ns[i];
        stretch.worst_ns = MAX(stretch.worst_ns, excess_ns[i]);
        stretch.hit_count += excess_ns[i] >= least_ns;
        stretch.hit_ns += excess_ns[i] >= least_ns ? excess_ns[i] : 0;
    }
    stretch.hit_ns /= (double)MAX(stretch.hit_count, 1);
    stretch.period = find_period(search, excess_ns, &stretch, least_ns);
    stretch.is_rising = series_rises_steadily(series);
    return stretch;
}

bool stretch_matters(const struct search *search, const struct stretch *stretch, enum share share,
                     double scale)
{
    double cost_ns = scale * stretch->excess_ns;
    double large_ns = MIN(LARGE_COST_NS, LEAST_SHARE * search->window_ns);
    double least_share = share == SHARE_JOB_CPU ? LEAST_SHARE_AMONG_RANKS : LEAST_SHARE;

    if (stretch->end <= search->window_first ||
        cost_ns < MAX(least_share * stretch->wall_ns, LEAST_COST_NS))
        return false;
    if (scale * stretch->worst_ns >= MAX(SEVERAL * search->usual_ns, LEAST_STALL_NS))
        return cost_ns >= large_ns;
    if (stretch->hit_count >= LASTING_STEPS && stretch->wall_ns >= LASTING_NS)
        return true;
    /* A job's own threads get in each other's way in bursts, and some of those come close together.
     */
    if ((share == SHARE_OWN_CPU || share == SHARE_JOB_CPU) &&
        stretch->hit_count < MIN(stretch_length(stretch), LASTING_STEPS))
        return false;
    if (stretch->hit_count >= SEVERAL && cost_ns >= large_ns)
        return true;
    return stretch->hit_count >= 2 && cost_ns >= 2 * LARGE_COST_NS;
}

/* Noise widens a stretch, so it is trimmed to the steps that have over half of its mean excess. */
static struct stretch trim(const struct search *search, const double *excess_ns, size_t first,
                           size_t end)
{
    struct stretch stretch = stretch_of(search, excess_ns, first, end);

    for (int pass = 0; pass < 2 && !stretch.is_rising; pass++) {
        double level_ns = stretch.worst_ns >= STALL_SHARE * stretch.excess_ns
                              ? stretch.worst_ns / 4
                              : stretch.excess_ns / (double)stretch_length(&stretch) / 2;
        const struct range range = series_highest_range(
            series_part(search_series(search, excess_ns), stretch.first, stretch.end), level_ns);

        if (range.end && range.end - range.first < stretch_length(&stretch))
            stretch = stretch_of(search, excess_ns, stretch.first + range.first,
                                 stretch.first + range.end);
    }
    return stretch;
}

/* A steady rise began where a line through it meets the baseline, long before it could be seen. */
static struct stretch extend_rise(const struct search *search, const double *excess_ns,
                                  struct stretch stretch)
{
    const struct series series = search_series(search, excess_ns);
    size_t half = stretch_length(&stretch) / 2;
    double early_ns = series_median(series_part(series, stretch.first, stretch.first + half));
    double late_ns = series_median(series_part(series, stretch.end - half, stretch.end));
    double onset =
        (double)stretch.first + (double)half * (0.5 - early_ns / MAX(late_ns - early_ns, 1));

    /* The baseline is itself the median of the first part of such a rise. */
    if (onset < (double)stretch_length(&stretch) / 8)
        onset = 0;
    stretch.onset = (size_t)MIN(onset, (double)stretch.first);
    return stretch;
}

struct episodes {
    struct stretch *found;
    size_t count, first, end;
    double wall_ns;
};

static void add_episode(const struct search *search, const double *excess_ns, enum share share,
                        struct range range, struct episodes *episodes)
{
    double sum_ns = 0;

    for (size_t i = range.first; i < range.end; i++)
        sum_ns += excess_ns[i];
    if (sum_ns < LEAST_COST_NS)
        return;
    struct stretch stretch = trim(search, excess_ns, range.first, range.end);
    if (!stretch_matters(search, &stretch, share, 1))
        return;
    if (episodes->count < MAX_EPISODES)
        episodes->found[episodes->count] =
            stretch.is_rising ? extend_rise(search, excess_ns, stretch) : stretch;
    episodes->first = episodes->count++ ? episodes->first : stretch.first;
    episodes->end = stretch.end;
    episodes->wall_ns += stretch.wall_ns;
}

/* From the first hit to the last, for stalls that are far apart and each too short to matter. */
static size_t find_scattered(const struct search *search, const double *excess_ns, enum share share,
                             struct stretch *found)
{
    const struct series series = search_series(search, excess_ns);
    size_t first = 0, end = search->count;

    if (series_mean(series) < LEAST_SHARE / 2 * search->usual_ns)
        return 0;
    double least_ns = series_typical_peak(series) / 4;
    while (first + 1 < end && excess_ns[first] < least_ns)
        first++;
    while (end - 1 > first && excess_ns[end - 1] < least_ns)
        end--;
    *found = stretch_of(search, excess_ns, first, end);
    return stretch_matters(search, found, share, 1);
}

/* Page's CUSUM: an episode goes on while it costs half of what a finding must. */
size_t stretches_find(const struct search *search, const double *excess_ns, enum share share,
                      struct stretch *found)
{
    struct episodes episodes = {.found = found};
    struct range best = {0};
    double sum_ns = 0, best_ns = 0;

    for (size_t i = 0, first = 0; i < search->count; i++) {
        sum_ns += excess_ns[i] - LEAST_SHARE / 2 * search->usual_ns;
        if (sum_ns > best_ns) {
            best_ns = sum_ns;
            best = (struct range){first, i + 1};
        }
        if (sum_ns > 0 && i < best.end + EPISODE_GAP_STEPS)
            continue;
        add_episode(search, excess_ns, share, best, &episodes);
        best = (struct range){0};
        sum_ns = best_ns = 0;
        first = i + 1;
    }
    add_episode(search, excess_ns, share, best, &episodes);
    if (!episodes.count)
        return find_scattered(search, excess_ns, share, found);
    if (episodes.count <= MAX_EPISODES)
        return episodes.count;
    *found = stretch_of(search, excess_ns, episodes.first, episodes.end);
    found->wall_ns = episodes.wall_ns;
    return 1;
}

bool stretch_is_routine(const struct search *search, const struct stretch *stretch)
{
    size_t run = 0, longest = 0;

    if (stretch->hit_count < 2)
        return false;
    /* Where old rows are thinned out, only an unbroken run of them shows that it did not come. */
    for (size_t i = 0; i < stretch->first; i++) {
        run = search_row(search, 0, i)->follows_dropped ? 1 : run + 1;
        longest = MAX(longest, run);
    }
    size_t period = MAX(stretch->period, stretch_length(stretch) / (stretch->hit_count - 1));
    return period > 1 && longest <= period && search->count - stretch->end <= period;
}

double drift_share(const struct search *search, double jitter, size_t count)
{
    double steps = (double)count, length_ns = steps * search->usual_ns;
    double factor = sqrt(MAX(DRIFT_NS / length_ns, DRIFT_STEPS / steps));

    factor = count < BRIEF_STEPS ? 2 : MIN(1, MAX(LEAST_DRIFT_FACTOR, factor));
    return factor * MIN(DRIFT_BY_JITTER * jitter, MOST_DRIFT);
}

double slow_cpu_share(struct series work)
{
    return MIN(SLOW_CPU_BY_JITTER * series_jitter(work), MOST_DRIFT);
}

double stretch_drift_ns(const struct search *search, const struct stretch *stretch,
                        struct series series, double jitter, double level_ns)
{
    const struct series tested = series_part(series, stretch->first, stretch->end);
    size_t before = MAX(stretch->first, BRIEF_STEPS);
    double drift_ns = level_ns * drift_share(search, jitter, stretch->hit_count);

    if (stretch->is_rising)
        return drift_ns;
    /* The drift evens out in a long stretch, but a short start may be one of its quick times. */
    double dip_ns = series_mean(tested) - series_lowest_block(tested, before);
    return MAX(drift_ns,
               MIN(BLOCK_MARGIN * dip_ns, level_ns * drift_share(search, jitter, before)));
}

bool stretch_stands_out(const struct stretch *stretch, struct series own, struct series reference,
                        double least_ns)
{
    double rise_ns =
        series_mean(series_part(own, stretch->first, stretch->end)) - series_mean(reference);
    /* A rise that is all in a few steps is that much larger in those. */
    double density = (double)stretch->hit_count / (double)stretch_length(stretch);
    double mean_excess_ns = stretch->excess_ns / (double)stretch_length(stretch);

    return reference.count >= MIN(MIN_STEPS, stretch_length(stretch)) && reference.count &&
           rise_ns >= MAX(least_ns * (stretch->period ? density : 1), mean_excess_ns / 3) &&
           rise_ns >= series_least_rise(reference, series_part(own, stretch->first, stretch->end));
}

double stretch_growth_ns(const struct search *search, const struct stretch *stretch)
{
    const struct series walls = search_series(search, search->walls_ns);
    /* A stall after the last collective reaches the other ranks in the next step. */
    size_t end = MIN(stretch->end + 1, search->count);
    double before_ns = MIN(search->usual_ns, series_median(series_part(walls, 0, stretch->first)));

    return (series_mean(series_part(walls, stretch->first, end)) - before_ns) *
           (double)(end - stretch->first) / (double)stretch_length(stretch);
}

size_t stretches_overlap(const struct stretch *a, const struct stretch *b)
{
    size_t first = MAX(a->first, b->first), end = MIN(a->end, b->end);

    return end > first ? end - first : 0;
}
