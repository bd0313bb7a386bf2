/*
 * Between two timing events, a device that ran out of work looks like one whose work took longer.
 * That can happen only while the host is still launching the span, so a row's contributions say
 * what the launching threads did in that time. The rest of the device's time is certain.
 */
#include "plugin/verdict/model/slowdowns.h"

/* The first are never a wait for the device. The last four may be one, as for room in its queue. */
static const enum share causes[] = {
    SHARE_STOPPED, SHARE_GC,         SHARE_THROTTLED, SHARE_FOREIGN_CPU,  SHARE_SWAP,
    SHARE_RECLAIM, SHARE_COMPACTION, SHARE_IO,        SHARE_MAJOR_FAULTS, SHARE_DATA,
    SHARE_SLEEP,   SHARE_LOCK,       SHARE_JOB_CPU,   SHARE_WORK,
};
#define SURE_CAUSES (COUNT_OF(causes) - 4)

struct launching {
    double shares_ns[SHARE_COUNT];
    double device_ns, certain_ns;
};

static double device_ns(const struct step_row *row)
{
    return row->shares[SHARE_KERNELS] + row->shares[SHARE_UNTIMED];
}

static struct launching launching_of(const struct rank_steps *rank, const struct step_row *row)
{
    struct launching found = {.device_ns = device_ns(row), .certain_ns = device_ns(row)};
    double *ns = found.shares_ns, held_own_ns = 0, held_other_ns = 0;

    EACH_CONTRIBUTION(item, rank, row) {
        const struct contributor *who = item->contributor;
        bool is_stranger = !who->is_own && !who->job_rank;

        held_own_ns += is_stranger && item->type == CONTRIBUTION_HELD_CPU ? item->ns : 0;
        held_other_ns += is_stranger && item->type == CONTRIBUTION_HELD_WORKER ? item->ns : 0;
        if (item->type >= SHARE_COUNT || who->pid != rank->trainer.pid)
            continue;
        if (who->tid == rank->tid) {
            ns[item->type] += item->ns;
            found.certain_ns -= item->ns;
        } else if (!strcmp(who->comm, ASCEND_LAUNCH_THREAD) && item->type > SHARE_KERNELS) {
            /* It also records the events, so it can starve the device at any time. */
            ns[item->type] += item->ns;
        }
    }
    held_own_ns = MIN(held_own_ns, ns[SHARE_JOB_CPU]);
    ns[SHARE_JOB_CPU] -= held_own_ns;
    ns[SHARE_FOREIGN_CPU] = MIN(ns[SHARE_FOREIGN_CPU], held_other_ns) + held_own_ns;
    return found;
}

/* The mean of the rank's steps before its device's time first rose, without the slowest. */
static struct launching find_usual(const struct search *search, uint32_t rank, double least_ns)
{
    struct launching usual = {0};
    double count = 0;

    for (size_t i = 0; i < search->count; i++)
        search->values[i] = device_ns(search_row(search, rank, i));
    const struct series series = search_series(search, search->values);
    size_t end = series_count_usual(series, least_ns);
    usual.device_ns = series_median(series_part(series, 0, end));
    for (size_t i = 0; i < end; i++) {
        const struct launching step =
            launching_of(search->job->stepping[rank], search_row(search, rank, i));

        if (step.device_ns > usual.device_ns + least_ns)
            continue;
        count++;
        usual.certain_ns += (step.certain_ns - usual.certain_ns) / count;
        for (int share = 0; share < SHARE_COUNT; share++)
            usual.shares_ns[share] += (step.shares_ns[share] - usual.shares_ns[share]) / count;
    }
    return usual;
}

static void charge_row(const struct rank_steps *rank, struct step_row *row,
                       const struct launching *usual)
{
    const struct launching step = launching_of(rank, row);
    double left_ns = step.device_ns - usual->device_ns;
    /* A slower device has more left to do when the host is done, and so does one that waits. */
    bool is_as_quick = step.certain_ns <= usual->certain_ns && !row->shares[SHARE_UNTIMED];

    for (size_t i = 0; i < (is_as_quick ? COUNT_OF(causes) : SURE_CAUSES); i++) {
        double ns = MIN(left_ns, step.shares_ns[causes[i]] - usual->shares_ns[causes[i]]);
        double moved_ns = share_move(row, SHARE_UNTIMED, causes[i], ns);

        left_ns -= moved_ns + share_move(row, SHARE_KERNELS, causes[i], ns - moved_ns);
    }
}

static void charge_role(const struct search *search, const struct role *role)
{
    double least_ns = LEAST_SHARE / 2 * search->usual_ns;
    struct launching typical = {0};
    size_t count = 0;

    BUFFER_EACH(const uint32_t, rank, &role->members)
        search->other_values[count++] = find_usual(search, *rank, least_ns).device_ns;
    double typical_ns = median_of(search->other_values, count);
    BUFFER_EACH(const uint32_t, rank, &role->members)
        if (typical.device_ns != typical_ns)
            typical = find_usual(search, *rank, least_ns);
    BUFFER_EACH(const uint32_t, rank, &role->members) {
        struct launching usual = find_usual(search, *rank, least_ns);

        if (usual.device_ns > typical_ns + least_ns)
            usual = typical;
        for (size_t i = 0; i < search->count; i++) {
            struct step_row *row = search_row(search, *rank, i);

            if (!row->kernels && row->shares[SHARE_KERNELS] > 0 &&
                device_ns(row) > usual.device_ns + least_ns)
                charge_row(search->job->stepping[*rank], row, &usual);
        }
    }
}

void launch_stalls_charge(const struct search *search)
{
    if (!step_has_device(search->job, search->steps[search->count / 2]))
        return;
    for (size_t i = 0; i < search->job->role_count; i++)
        charge_role(search, &search->job->roles[i]);
}
