/* Matches steps by number, and sets aside the warm-up, pauses, and steps that have lost records. */
#include "plugin/verdict/private.h"

#define MAX_WARM_UP_STEPS 10
#define WARM_RATIO 1.08

/* A counter that goes back, as at each epoch, begins a new lap. */
struct cursor {
    size_t at;
    uint64_t lap;
};

static int cursor_order(const struct judged_job *job, const struct cursor *cursors, size_t a,
                        size_t b)
{
    int order = ORDER(cursors[a].lap, cursors[b].lap);

    return order ? order
                 : ORDER(rank_steps_at(job->stepping[a], cursors[a].at)->number,
                         rank_steps_at(job->stepping[b], cursors[b].at)->number);
}

static bool cursor_next(struct cursor *cursor, const struct rank_steps *rank)
{
    if (++cursor->at == rank_steps_count(rank))
        return false;
    cursor->lap +=
        rank_steps_at(rank, cursor->at)->number <= rank_steps_at(rank, cursor->at - 1)->number;
    return true;
}

/* One rank's records may begin at the end of an epoch, and another's at the start of the next. */
static void find_first_laps(const struct judged_job *job, struct cursor *cursors)
{
    uint64_t least = UINT64_MAX;

    for (size_t r = 0; r < job->stepping_count; r++)
        least = MIN(least, rank_steps_at(job->stepping[r], 0)->number);
    for (size_t r = 0; r < job->stepping_count; r++) {
        const struct rank_steps *rank = job->stepping[r];
        struct cursor ahead = {0};

        while (cursor_next(&ahead, rank) && !ahead.lap)
            continue;
        cursors[r].lap = !ahead.lap || rank_steps_at(rank, 0)->number - least <=
                                           rank_steps_at(rank, ahead.at - 1)->number / 2;
    }
}

static void match(struct judged_job *job, struct cursor *cursors)
{
    find_first_laps(job, cursors);
    for (bool has_more = true; has_more;) {
        size_t latest = 0;
        bool is_common = true;

        for (size_t r = 1; r < job->stepping_count; r++)
            if (cursor_order(job, cursors, r, latest) > 0)
                latest = r;
        for (size_t r = 0; r < job->stepping_count; r++)
            if (cursor_order(job, cursors, r, latest) < 0) {
                is_common = false;
                has_more &= cursor_next(&cursors[r], job->stepping[r]);
            }
        for (size_t r = 0; is_common && r < job->stepping_count; r++) {
            job->rows[job->step_count * job->stepping_count + r] =
                rank_steps_at(job->stepping[r], cursors[r].at);
            has_more &= cursor_next(&cursors[r], job->stepping[r]);
        }
        job->step_count += is_common;
    }
}

double step_wall_ns(const struct judged_job *job, size_t step)
{
    double sum_ns = 0;

    for (size_t r = 0; r < job->stepping_count; r++)
        sum_ns += (double)job_row(job, r, step)->wall_ns;
    return sum_ns / (double)job->stepping_count;
}

static double longest_wall_ns(const struct judged_job *job, size_t step)
{
    int64_t longest_ns = 0;

    for (size_t r = 0; r < job->stepping_count; r++)
        longest_ns = MAX(longest_ns, job_row(job, r, step)->wall_ns);
    return (double)longest_ns;
}

/* Neither a pause nor a warm-up excuses a step that was slow mostly for one of these. */
static bool has_hard_stall(const struct judged_job *job, size_t step, double usual_ns)
{
    double least_ns = MAX(usual_ns / 5, (longest_wall_ns(job, step) - usual_ns) / 2);

    for (size_t r = 0; r < job->stepping_count; r++) {
        const float *shares = job_row(job, r, step)->shares;

        if (shares[SHARE_STOPPED] + shares[SHARE_SWAP] + shares[SHARE_THROTTLED] +
                shares[SHARE_FOREIGN_CPU] >=
            least_ns)
            return true;
    }
    return false;
}

/* How often a range comes in a step, as a rule. */
static void count_ranges(const struct rank_steps *rank)
{
    size_t step_count = rank_steps_count(rank);

    BUFFER_EACH(const struct step_row, row, &rank->steps)
        EACH_CONTRIBUTION(item, rank, row)
            if (item->type == CONTRIBUTION_RANGE) {
                struct contributor *range = item->contributor;

                range->steps_seen++;
                /* Boyer and Moore's vote: the count that most of those steps have, if one does. */
                if (!range->votes)
                    range->usual_count = item->count;
                range->votes += range->usual_count == item->count ? 1 : -1;
            }
    TABLE_EACH(contributor, range, &rank->ranges)
        if (5 * range->steps_seen <= 2 * step_count || !strcmp(range->domain, DOMAIN_CHECKPOINT))
            range->usual_count = 0;
}

/* At a new epoch the loader's start is brief, and the wait for its first batch is not. */
static double range_ns(const struct step_row *row, const struct contribution *item)
{
    if (!item)
        return 0;
    return item->ns +
           (strcmp(item->contributor->domain, DOMAIN_LOADER) ? 0 : row->shares[SHARE_DATA]);
}

const struct contribution *row_pause(const struct rank_steps *rank, const struct step_row *row)
{
    const struct contribution *longest = NULL;

    EACH_CONTRIBUTION(item, rank, row) {
        const struct contributor *range = item->contributor;

        if (item->type != CONTRIBUTION_RANGE || item->count <= 2 * range->usual_count)
            continue;
        /* With no steps to compare, only a checkpoint is known to be rare. */
        if (!rank_steps_count(rank) && strcmp(range->domain, DOMAIN_CHECKPOINT) != 0)
            continue;
        if (range_ns(row, item) > range_ns(row, longest))
            longest = item;
    }
    return longest;
}

struct contribution row_find_range(const struct rank_steps *rank, const struct step_row *row,
                                   const char *domain, const char *name)
{
    struct contribution sum = {0};

    EACH_CONTRIBUTION(item, rank, row)
        if (item->type == CONTRIBUTION_RANGE && !strcmp(item->contributor->domain, domain) &&
            (!name || !strcmp(item->contributor->name, name))) {
            sum.ns += item->ns;
            sum.count += item->count;
        }
    return sum;
}

double row_pause_ns(const struct rank_steps *rank, const struct step_row *row)
{
    return range_ns(row, row_pause(rank, row));
}

static bool all_pause(const struct judged_job *job, size_t step, double usual_ns)
{
    double longest_ns = 0;

    for (size_t r = 0; r < job->stepping_count; r++) {
        double pause_ns = row_pause_ns(job->stepping[r], job_row(job, r, step));

        if (!pause_ns)
            return false;
        longest_ns = MAX(longest_ns, pause_ns);
    }
    /* A brief range that happens to fall in a slow step does not excuse it. */
    return longest_ns >= MAX(usual_ns / 50, (step_wall_ns(job, step) - usual_ns) / 3);
}

/* A save, or a rare range that is no mere wait, which took a third or more of the delay. */
static bool has_marked_pause(const struct rank_steps *rank, const struct step_row *row,
                             double usual_ns, double delay_ns)
{
    const struct contribution *range = row_pause(rank, row);

    if (!range || range_ns(row, range) < MAX(usual_ns / 50, delay_ns / 3))
        return false;
    if (!strcmp(range->contributor->domain, DOMAIN_CHECKPOINT))
        return true;
    /* An evaluation loads many batches. One long wait for a batch is a stall. */
    if (!strcmp(range->contributor->domain, DOMAIN_LOADER))
        return range->count > SEVERAL;
    return row->shares[SHARE_SLEEP] + row->shares[SHARE_LOCK] < usual_ns + delay_ns / 2;
}

static double overdue_ns(double usual_ns)
{
    return MAX(HANG_NS, HANG_STEPS * usual_ns);
}

/* Work that made the step overdue and showed progress all the while, as preparing data does. */
static bool has_unmarked_pause(const struct step_row *row, double usual_ns, double delay_ns)
{
    const float *shares = row->shares;
    double stalls_ns = shares[SHARE_DATA] + shares[SHARE_MAJOR_FAULTS] + shares[SHARE_RECLAIM] +
                       shares[SHARE_COMPACTION];

    if (stalls_ns + shares[SHARE_PEERS] >= delay_ns / 2)
        return false;
    if (shares[SHARE_SLEEP] + shares[SHARE_LOCK] >= delay_ns / 2 &&
        !row_shows_effort(row, delay_ns))
        return false;
    return (double)row->progress_ns - usual_ns >= MAX(overdue_ns(usual_ns), delay_ns / 2);
}

/* The time of a rank's first step that lies before its trace, and that no long span explains. */
static double unseen_start_ns(const struct rank_steps *rank, const struct step_row *row)
{
    if (row != rank_steps_at(rank, 0) || rank->lacks_scheduler || row->has_gap)
        return 0;
    return row->shares[SHARE_UNSEEN];
}

static bool some_rank_pauses(const struct judged_job *job, size_t step, double usual_ns)
{
    double whole_delay_ns = longest_wall_ns(job, step) - usual_ns;

    for (size_t r = 0; r < job->stepping_count; r++) {
        const struct step_row *row = job_row(job, r, step);
        double unseen_ns = unseen_start_ns(job->stepping[r], row);
        double delay_ns = whole_delay_ns - unseen_ns;

        /* The trace begins at the very end of a long step, too late to say what it was. */
        if (unseen_ns > overdue_ns(usual_ns) && delay_ns < 2 * overdue_ns(usual_ns))
            return true;
        if (has_marked_pause(job->stepping[r], row, usual_ns, delay_ns))
            return true;
        if (has_unmarked_pause(row, usual_ns, delay_ns))
            return true;
    }
    return false;
}

/* However often it comes, detect_pauses.c judges it. */
static bool some_rank_compiles(const struct judged_job *job, size_t step)
{
    for (size_t r = 0; r < job->stepping_count; r++) {
        const struct step_row *row = job_row(job, r, step);

        if (row_find_range(job->stepping[r], row, DOMAIN_COMPILE, NULL).ns >
            LEAST_SHARE * (double)row->wall_ns)
            return true;
    }
    return false;
}

/* What only some ranks do in most of the steps around this one is a slowdown. */
static bool is_pause(const struct judged_job *job, size_t step, double usual_ns)
{
    size_t first = step - MIN(step, SEVERAL - 1), end = MIN(step + SEVERAL, job->step_count);
    size_t nearby = 0;

    if (all_pause(job, step, usual_ns) || some_rank_compiles(job, step))
        return true;
    if (!some_rank_pauses(job, step, usual_ns))
        return false;
    for (size_t s = first; s < end; s++)
        nearby += some_rank_pauses(job, s, usual_ns);
    return nearby < SEVERAL;
}

/* A rank that leaves a pause late keeps the others waiting in the step that follows. */
static void set_aside_pauses(struct judged_job *job, double usual_ns)
{
    for (size_t s = 0; s < job->step_count; s++) {
        double least_ns = 0, most_ns = 0;

        if (!is_pause(job, s, usual_ns) || has_hard_stall(job, s, usual_ns))
            continue;
        job->uses[s] = STEP_PAUSE;
        for (size_t r = 0; r < job->stepping_count; r++) {
            double wall_ns = (double)job_row(job, r, s)->wall_ns;

            least_ns = r ? MIN(least_ns, wall_ns) : wall_ns;
            most_ns = MAX(most_ns, wall_ns);
        }
        if (s + 1 < job->step_count && most_ns - least_ns > usual_ns / 20 &&
            step_wall_ns(job, s + 1) < usual_ns + 1.5 * (most_ns - least_ns))
            job->uses[s + 1] = STEP_PAUSE;
    }
}

/* The first step holds the start-up. Those after it are warm-up for as long as they are slow. */
static void set_aside_warm_up(struct judged_job *job, double *walls_ns)
{
    uint64_t first = job_row(job, 0, 0)->number;
    size_t most = MIN(MAX_WARM_UP_STEPS, (job->step_count + 1) / 3),
           count = MIN(job->step_count - most, 2 * MAX_WARM_UP_STEPS);

    if (job->stepping[0]->saw_start)
        first = 0;
    if (first >= MAX_WARM_UP_STEPS)
        return;
    for (size_t s = 0; s < count; s++)
        walls_ns[s] = step_wall_ns(job, most + s);
    double warm_ns = median_of(walls_ns, count);
    if (!first)
        job->uses[0] = STEP_WARM_UP;
    for (size_t s = 0; s < most; s++)
        if (job->uses[s] ||
            (step_wall_ns(job, s) > WARM_RATIO * warm_ns && !has_hard_stall(job, s, warm_ns)))
            job->uses[s] = STEP_WARM_UP;
        else
            break;
}

static void choose_uses(struct verdict *verdict, struct judged_job *job, double *walls_ns,
                        bool is_cut)
{
    for (size_t s = 0; s < job->step_count; s++)
        walls_ns[s] = step_wall_ns(job, s);
    job->normal_ns = median_of(walls_ns, job->step_count);
    set_aside_pauses(job, job->normal_ns);
    set_aside_warm_up(job, walls_ns);
    for (size_t s = 0; s < job->step_count; s++)
        for (size_t r = 0; r < job->stepping_count; r++)
            if (job_row(job, r, s)->is_unsound || (is_cut && s == job->step_count - 1))
                job->uses[s] = STEP_UNSOUND;
    for (size_t s = 0; s < job->step_count; s++)
        if (step_touches_hole(job, s))
            job->uses[s] = STEP_UNSOUND;
    device_steps_set_aside(verdict, job, walls_ns);
    for (size_t s = 0; s < job->step_count; s++)
        job->judged_count += job->uses[s] == STEP_JUDGED;
}

void steps_match(struct verdict *verdict, struct judged_job *job, bool is_cut)
{
    size_t fewest = SIZE_MAX;

    job->stepping_count = 0;
    job->stepping = calloc(job->rank_count, sizeof(void *));
    verdict->is_out_of_memory |= !job->stepping;
    for (size_t r = 0; job->stepping && r < job->rank_count; r++)
        if (rank_steps_count(job->ranks[r])) {
            job->stepping[job->stepping_count++] = job->ranks[r];
            fewest = MIN(fewest, rank_steps_count(job->ranks[r]));
            count_ranges(job->ranks[r]);
        }
    if (!job->stepping || !job->stepping_count)
        return;
    job->rows = calloc(fewest * job->stepping_count, sizeof(void *));
    job->uses = calloc(fewest, sizeof(*job->uses));
    struct cursor *cursors = calloc(job->stepping_count, sizeof(*cursors));
    double *walls_ns = calloc(fewest, sizeof(*walls_ns));
    if (job->rows && job->uses && cursors && walls_ns) {
        match(job, cursors);
        if (job->step_count)
            choose_uses(verdict, job, walls_ns, is_cut);
    } else {
        verdict->is_out_of_memory = true;
    }
    free(cursors);
    free(walls_ns);
}
