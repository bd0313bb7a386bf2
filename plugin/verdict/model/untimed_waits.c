/*
 * Divides the device's time in spans that hold both work and waits for peers. A rank that waits
 * for another has longer spans too, so a rise in them counts as work only as far as the rank's
 * spans of pure work have risen.
 */
#include "plugin/verdict/model/slowdowns.h"

#include <math.h>

double search_usual_ns(const struct search *search, size_t rank, enum share share)
{
    const struct series series = search_share_series(search, rank, share, search->values);

    return series_median(
        series_part(series, 0, series_count_usual(series, LEAST_SHARE / 2 * search->usual_ns)));
}

double role_usual_ns(const struct search *search, const struct role *role, enum share share)
{
    size_t count = 0;

    BUFFER_EACH(const uint32_t, rank, &role->members)
        search->other_values[count++] = search_usual_ns(search, *rank, share);
    return median_of(search->other_values, count);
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

static void divide_role(const struct search *search, const struct role *role)
{
    double pure_ns = role_usual_ns(search, role, SHARE_KERNELS), work_ns = INFINITY;

    if (pure_ns < LEAST_PURE_SHARE * search->usual_ns)
        pure_ns = 0;
    BUFFER_EACH(const uint32_t, rank, &role->members) {
        double own_pure_ns = search_usual_ns(search, *rank, SHARE_KERNELS);

        work_ns = MIN(work_ns, search_usual_ns(search, *rank, SHARE_UNTIMED) /
                                   slowness(own_pure_ns, pure_ns));
    }
    BUFFER_EACH(const uint32_t, rank, &role->members) {
        double own_ns = search_usual_ns(search, *rank, SHARE_UNTIMED);

        for (size_t i = 0; i < search->count; i++) {
            struct step_row *row = search_row(search, *rank, i);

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

void untimed_waits_divide(const struct search *search)
{
    for (size_t i = 0; i < search->job->role_count; i++)
        if (has_untimed(search, &search->job->roles[i]))
            divide_role(search, &search->job->roles[i]);
}
