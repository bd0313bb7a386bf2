/*
 * Divides the device's time in spans that hold both work and waits for peers. A rank that waits
 * for another has longer spans too, so a rise in them counts as work only as far as the rank's
 * spans of pure work have risen.
 */
#include "plugin/verdict/model/slowdowns.h"

#include <math.h>

struct usual_times {
    double untimed_ns, pure_ns;
};

/* The medians of the steps before the untimed spans first grew. */
static struct usual_times find_usual(const struct search *search, uint32_t rank)
{
    const struct series untimed = search_share_series(search, rank, SHARE_UNTIMED, search->values);
    size_t count = series_count_usual(untimed, LEAST_SHARE / 2 * search->usual_ns);
    double untimed_ns = series_median(series_part(untimed, 0, count));
    const struct series pure = search_share_series(search, rank, SHARE_KERNELS, search->values);

    return (struct usual_times){untimed_ns, series_median(series_part(pure, 0, count))};
}

static bool has_untimed(const struct search *search, const struct role *role)
{
    BUFFER_EACH(const uint32_t, rank, &role->members)
        for (size_t i = 0; i < search->count; i++)
            if (search_row(search, *rank, i)->shares[SHARE_UNTIMED] > 0)
                return true;
    return false;
}

static double slowness(double pure_ns, double usual_pure_ns)
{
    return usual_pure_ns ? MAX(1, pure_ns / usual_pure_ns) : 1;
}

static void divide_role(struct search *search, const struct role *role)
{
    size_t count = 0;

    BUFFER_EACH(const uint32_t, rank, &role->members)
        search->other_values[count++] = find_usual(search, *rank).pure_ns;
    double pure_ns = median_of(search->other_values, count), work_ns = INFINITY;
    if (pure_ns < LEAST_PURE_SHARE * search->usual_ns)
        pure_ns = 0;
    BUFFER_EACH(const uint32_t, rank, &role->members) {
        const struct usual_times usual = find_usual(search, *rank);

        work_ns = MIN(work_ns, usual.untimed_ns / slowness(usual.pure_ns, pure_ns));
    }
    BUFFER_EACH(const uint32_t, rank, &role->members) {
        double own_ns = MIN(find_usual(search, *rank).untimed_ns, search->usual_ns);

        for (size_t i = 0; i < search->count; i++) {
            struct step_row *row = search_row(search, *rank, i);

            search->has_unwatched_devices |= row_is_unwatched(row);
            /* With no device times at all, the host's share of it may differ between ranks. */
            if (!row->shares[SHARE_KERNELS])
                share_move(row, SHARE_UNTIMED, SHARE_UNSEEN,
                           search->job->world_size > 1 ? own_ns : INFINITY);
            else
                share_move(row, SHARE_UNTIMED, SHARE_KERNELS,
                           work_ns * slowness(row->shares[SHARE_KERNELS], pure_ns));
            share_move(row, SHARE_UNTIMED, SHARE_PEERS, INFINITY);
        }
    }
}

void untimed_waits_divide(struct search *search)
{
    for (size_t i = 0; i < search->job->role_count; i++)
        if (has_untimed(search, &search->job->roles[i]))
            divide_role(search, &search->job->roles[i]);
}
