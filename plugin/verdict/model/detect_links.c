/* Finds the links whose transfers took longer, and the waits that no link in the data explains. */
#include "plugin/verdict/model/slowdowns.h"

#include <math.h>

/* A whole link that most steps use. */
struct watched_link {
    const struct link *link;
    uint64_t shape;           /* links of one shape move the same data among as many ranks */
    float *transfers_ns;      /* by position */
    double usual_ns, like_ns; /* before any change; and that of most links of its shape, or 0 */
    double excess_ns;         /* of its mean step, over the lower of those */
};

static double link_transfers_ns(const struct wait_graph *graph, const struct link *link)
{
    double sum_ns = 0;

    for (size_t place = 0; link->build == graph->build && place < MAX_SEGMENTS_OF_CHANNEL; place++)
        if (link->operations[place] != NO_INDEX) {
            const struct operation_match *operation = &graph->operations[link->operations[place]];

            sum_ns += MAX(operation->transfer_ns, operation->latency_ns * (float)operation->count);
        }
    return sum_ns;
}

static void put_links_right(const struct search *search, const struct slowdown *slow, size_t at)
{
    struct link *const *links = search->graph.link_list.data;
    const double *usual_ns = slow->usual_ns.data;

    BUFFER_EACH(const uint32_t, index, &slow->members) {
        double ns = link_transfers_ns(&search->graph, links[*index]);

        search->replay.transfer_share[*index] = MIN(1, *usual_ns / MAX(ns, 1));
        usual_ns++;
    }
}

static bool is_watched(const struct search *search, const struct link *link)
{
    size_t members = BUFFER_COUNT(&link->members, uint32_t);

    return link->is_whole && members > 1 && !search->has_unwatched_devices &&
           2 * link->row_count >= members * search->job->step_count;
}

static struct series series_of(const struct search *search, const struct watched_link *watched)
{
    for (size_t i = 0; i < search->count; i++)
        search->values[i] = watched->transfers_ns[i];
    return search_series(search, search->values);
}

static void measure(struct search *search, struct buffer *links)
{
    const struct wait_graph *graph = &search->graph;

    for (size_t i = 0; links->size && i < search->count; i++) {
        wait_graph_build(&search->graph, search->steps[i]);
        BUFFER_EACH(struct watched_link, watched, links) {
            const struct link *link = watched->link;

            watched->transfers_ns[i] = (float)link_transfers_ns(graph, link);
            if (!watched->shape && watched->transfers_ns[i] > 0 && link->operations[0] != NO_INDEX)
                watched->shape = (uint64_t)link->members.size << 32 |
                                 (graph->operations[link->operations[0]].hash + link->row_count);
        }
    }
    BUFFER_EACH(struct watched_link, watched, links) {
        const struct series series = series_of(search, watched);
        size_t count = series_count_usual(series, LEAST_SHARE / 2 * search->usual_ns);

        watched->usual_ns = series_median(series_part(series, 0, count));
    }
}

static int by_shape(const void *left, const void *right)
{
    const struct watched_link *a = left, *b = right;

    return ORDER_BY(ORDER(a->shape, b->shape), ORDER(a->usual_ns, b->usual_ns),
                    ORDER(a->link->index, b->link->index));
}

/* Links within a host and between hosts differ, so the slower of the usual ones sets the level. */
static void compare_shapes(struct buffer *buffer)
{
    struct watched_link *links = buffer->data;
    size_t count = BUFFER_COUNT(buffer, *links);

    buffer_sort(buffer, sizeof(*links), by_shape);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && links[end].shape == links[first].shape)
            end++;
        for (size_t i = first; end - first >= SEVERAL && i < end; i++)
            links[i].like_ns = links[first + (end - first - 1) * 2 / 3].usual_ns;
    }
}

/* Transfers are noisy, and often hidden. Short of a many-fold rise, the steps must stand out too.
 */
static bool is_change(const struct search *search, const struct stretch *stretch, struct series own)
{
    const struct series walls = search_series(search, search->walls_ns);
    const struct series before = series_part(own, 0, stretch->first);
    double growth_ns = stretch_growth_ns(search, stretch);
    struct stretch grown = *stretch;

    if (stretch->first < MIN_STEPS || growth_ns < LEAST_SHARE * search->usual_ns ||
        stretch_is_routine(search, stretch) || !stretch_stands_out(stretch, own, before, 0))
        return false;
    if (stretch->hit_count >= BRIEF_STEPS &&
        series_median(series_part(own, stretch->first, stretch->end)) >=
            SLOW_LINK_RATIO * series_mean(before))
        return true;
    grown.excess_ns = growth_ns * (double)stretch_length(stretch);
    return stretch_stands_out(
        &grown, walls, series_part(walls, 0, stretch->first),
        stretch_drift_ns(search, stretch, walls, series_jitter(walls), search->usual_ns));
}

/* Links that are slow at the same time are one finding. */
static void add_link(struct search *search, uint32_t index, double usual_ns,
                     const struct stretch *stretch)
{
    struct slowdown added = {.cause = CAUSE_SLOW_COMMUNICATION,
                             .subject = SUBJECT_LINKS,
                             .share = SHARE_PEERS,
                             .worst = index,
                             .stretch = *stretch,
                             .put_right = put_links_right};
    struct slowdown *slow = &added;

    BUFFER_EACH(struct slowdown, other, &search->slowdowns)
        if (other->subject == SUBJECT_LINKS &&
            2 * stretches_overlap(&other->stretch, stretch) >= stretch_length(stretch))
            slow = other;
    /* The rest waited for the slowest, in operations that were open beside its own. */
    if (stretch->excess_ns >= slow->stretch.excess_ns / SIDE_EFFECT_RATIO &&
        slow->named_count == BUFFER_COUNT(&slow->members, uint32_t))
        slow->named_count++;
    verdict_append(search->verdict, &slow->members, &index, sizeof(index));
    verdict_append(search->verdict, &slow->usual_ns, &usual_ns, sizeof(usual_ns));
    if (slow == &added)
        search_add(search, slow, search->excess_ns);
}

static void search_link(struct search *search, const struct watched_link *watched)
{
    bool was_always_slow =
        watched->like_ns && watched->usual_ns >= SLOW_LINK_RATIO * watched->like_ns;
    double usual_ns = was_always_slow ? watched->like_ns : watched->usual_ns;
    struct stretch found[MAX_EPISODES];

    for (size_t i = 0; i < search->count; i++)
        search->excess_ns[i] = watched->transfers_ns[i] - usual_ns;
    size_t count = stretches_find(search, search->excess_ns, SHARE_PEERS, found);
    for (size_t i = 0; i < count; i++)
        if (was_always_slow || is_change(search, &found[i], series_of(search, watched)))
            add_link(search, watched->link->index, usual_ns, &found[i]);
}

static int slowest_first(const void *left, const void *right)
{
    const struct watched_link *a = left, *b = right;

    return ORDER_BY(ORDER(b->excess_ns, a->excess_ns), ORDER(a->link->index, b->link->index));
}

/* Lists the links, the slowest first. The caller frees the result, which has their transfers. */
static float *watch_links(struct search *search, struct buffer *list)
{
    struct buffer links = {0};

    TABLE_EACH(link, link, &search->graph.links)
        if (is_watched(search, link))
            verdict_append(search->verdict, &links, &(struct watched_link){.link = link},
                           sizeof(struct watched_link));
    float *all_ns =
        calloc(BUFFER_COUNT(&links, struct watched_link) + 1, search->count * sizeof(float));
    float *next = all_ns;
    search->verdict->is_out_of_memory |= !all_ns;
    links.size = all_ns ? links.size : 0;
    BUFFER_EACH(struct watched_link, watched, &links) {
        watched->transfers_ns = next;
        next += search->count;
    }
    measure(search, &links);
    compare_shapes(&links);
    BUFFER_EACH(struct watched_link, watched, &links)
        watched->excess_ns =
            series_mean(series_of(search, watched)) -
            (watched->like_ns ? MIN(watched->like_ns, watched->usual_ns) : watched->usual_ns);
    buffer_sort(&links, sizeof(struct watched_link), slowest_first);
    *list = links;
    return all_ns;
}

void detect_slow_links(struct search *search)
{
    struct buffer links;
    float *all_ns = watch_links(search, &links);

    BUFFER_EACH(const struct watched_link, watched, &links)
        search_link(search, watched);
    buffer_free(&links);
    free(all_ns);
}

void links_list_suspects(struct search *search, struct buffer *ranks)
{
    struct buffer links;
    float *all_ns = watch_links(search, &links);
    const struct watched_link *slowest = links.data;
    size_t count = 0;

    BUFFER_EACH(const struct watched_link, watched, &links) {
        const struct buffer *members = &watched->link->members;
        bool is_usual = watched->shape == slowest->shape && watched->excess_ns <= 0;

        if (slowest->excess_ns > 0 && (watched == slowest || is_usual) &&
            BUFFER_COUNT(members, uint32_t) <= MAX_GROUP_MATES && count++ <= SEVERAL)
            verdict_append(search->verdict, ranks, members->data, members->size);
    }
    buffer_free(&links);
    free(all_ns);
}

/* The time in the stretch that the other slowdowns account for. */
static double explained_ns(const struct search *search, const struct stretch *stretch)
{
    double sum_ns = 0;

    BUFFER_EACH(const struct slowdown, slow, &search->slowdowns)
        if (!slow->is_dropped)
            sum_ns += slow->cost_ns * (double)stretches_overlap(&slow->stretch, stretch) /
                      (double)stretch_length(&slow->stretch);
    return sum_ns;
}

static bool has_finding(const struct search *search, const struct stretch *stretch)
{
    BUFFER_EACH(const struct slowdown, slow, &search->slowdowns)
        if (!slow->is_dropped &&
            2 * stretches_overlap(&slow->stretch, stretch) > stretch_length(stretch))
            return true;
    return false;
}

void detect_longer_waits(struct search *search)
{
    const struct series waits = search_series(search, search->other_values);
    bool has_no_links = sums_have_all_ranks(search->verdict) ||
                        (search->is_whole_job && !table_count(&search->graph.links));
    has_no_links &= !search->has_unwatched_devices;
    struct stretch found[MAX_EPISODES];

    for (size_t i = 0; i < search->count; i++) {
        search->other_values[i] = INFINITY;
        for (size_t r = 0; r < search->job->stepping_count; r++)
            search->other_values[i] =
                MIN(search->other_values[i], search_row(search, r, i)->shares[SHARE_PEERS]);
    }
    double usual_ns = series_median(
        series_part(waits, 0, series_count_usual(waits, LEAST_SHARE / 2 * search->usual_ns)));
    for (size_t i = 0; i < search->count; i++)
        search->excess_ns[i] =
            MIN(search->other_values[i] - usual_ns, MAX(0, search->walls_ns[i] - search->usual_ns));
    size_t count = stretches_find(search, search->excess_ns, SHARE_PEERS, found);
    for (size_t i = 0; i < count; i++) {
        struct slowdown slow = {.cause = has_no_links ? CAUSE_SLOW_COMMUNICATION : CAUSE_UNKNOWN,
                                .subject = SUBJECT_JOB,
                                .share = SHARE_PEERS,
                                .stretch = found[i],
                                .cost_ns = found[i].excess_ns,
                                .gain_ns = found[i].excess_ns};
        double growth_ns = stretch_growth_ns(search, &found[i]) * (double)stretch_length(&found[i]);
        double known_ns = explained_ns(search, &found[i]);

        /* Waits grow with the work, so they are the cause only if they are most of the rest. */
        if (known_ns < EXPLAINED_SHARE * growth_ns &&
            found[i].excess_ns >= EXPLAINED_SHARE * (growth_ns - known_ns) &&
            !(search->is_whole_job && has_finding(search, &found[i])) &&
            !comes_of_slower_cpus(search, &slow) && is_change(search, &found[i], waits))
            search_add(search, &slow, search->excess_ns);
    }
}
