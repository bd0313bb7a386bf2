/*
 * Takes the verdict's suspects, and adds the ranks whose faults a mean row would hide: those that
 * stood out in single steps, or that stand still in a rare way. Being read blames no rank.
 */
#include "plugin/clickhouse/suspects.h"

#include "plugin/verdict/support.h"

/* So many ranks are read for each way of standing out, with their groups. */
#define OF_EACH_SIGN 4
#define MATES_IN_GROUP 8
#define MAX_HOST_MATES 16
#define OF_EACH_STATE 4
#define MAX_STANDING 24
/* Of ranks that come last in turn, by this share of a step's busy time, the latest are read. */
#define TURN_SHARE 0.05
#define MAX_TURN_RANKS 256
#define MAX_TURN_ROWS 128000

struct candidate {
    struct summary_rank *rank;
    double score;
};

struct choice {
    struct job_summary *summary;
    struct candidate *list; /* the ranks that have data */
    size_t count;
};

/* How many more of a group's members are read. */
struct quota {
    struct entry entry; /* by the communicator's name */
    size_t left;
};

static int highest_first(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;

    return a->score != b->score ? ORDER(b->score, a->score) : ORDER(a->rank->rank, b->rank->rank);
}

/* Puts those with a score above 0 first, in order, and chooses up to `wanted`. Returns how many. */
static size_t choose_highest(struct choice *choice, size_t wanted)
{
    struct candidate *list = choice->list;
    size_t count = 0;

    for (size_t i = 0; i < choice->count; i++)
        if (list[i].score > 0) {
            const struct candidate scored = list[i];

            list[i] = list[count];
            list[count++] = scored;
        }
    qsort(list, count, sizeof(*list), highest_first);
    for (size_t i = 0; i < MIN(count, wanted); i++)
        list[i].rank->is_chosen = true;
    return MIN(count, wanted);
}

static double lead_of(const struct step_extreme *extreme)
{
    return extreme->most_ns - extreme->mean_ns;
}

static bool stands_out(const struct summary_step *step, const struct step_extreme *extreme)
{
    return lead_of(extreme) > TURN_SHARE * step->busy.mean_ns;
}

static void add_up_leads(struct job_summary *summary)
{
    TABLE_EACH(summary_step, step, &summary->steps) {
        struct summary_rank *busiest = job_summary_rank(summary, step->busy.rank);
        struct summary_rank *stalled = job_summary_rank(summary, step->stall.rank);

        if (busiest && stands_out(step, &step->busy)) {
            busiest->lead_ns += lead_of(&step->busy);
            busiest->last_lead = MAX(busiest->last_lead, (double)step->number + 1);
        }
        if (stalled && stands_out(step, &step->stall)) {
            stalled->stall_ns += lead_of(&step->stall);
            stalled->last_lead = MAX(stalled->last_lead, (double)step->number + 1);
        }
    }
}

static void choose_outliers(struct choice *choice)
{
    static const size_t signs[] = {
        offsetof(struct summary_rank, lead_ns), offsetof(struct summary_rank, stall_ns),
        offsetof(struct summary_rank, peak_ns), offsetof(struct summary_rank, rise_ns)};
    struct candidate *list = choice->list;
    size_t step_count = MAX(table_count(&choice->summary->steps), 1);

    add_up_leads(choice->summary);
    for (size_t sign = 0; sign < COUNT_OF(signs); sign++) {
        for (size_t i = 0; i < choice->count; i++)
            memcpy(&list[i].score, (const char *)list[i].rank + signs[sign], sizeof(double));
        size_t count = choose_highest(choice, OF_EACH_SIGN);
        for (size_t i = 0; i < count; i++)
            list[i].rank->is_outlier = true;
        /* What slows a whole node lets one of its ranks come last every time. */
        if (!sign && count) {
            for (size_t i = 0; i < choice->count; i++)
                list[i].score = !strcmp(list[i].rank->host, list[0].rank->host);
            choose_highest(choice, MAX_HOST_MATES);
        }
    }
    for (size_t i = 0; i < choice->count; i++)
        list[i].score = list[i].rank->last_lead;
    choose_highest(choice, MIN(MAX_TURN_RANKS, MAX_TURN_ROWS / step_count));
}

static void choose_number(const struct job_summary *summary, uint32_t number)
{
    struct summary_rank *rank = job_summary_rank(summary, number);

    if (rank && rank_has_data(rank))
        rank->is_chosen = true;
}

/* Chooses the rank's peers, and gives each of its groups a quota. */
static bool add_quotas(const struct job_summary *summary, const struct rank_steps *mean,
                       struct table *quotas)
{
    BUFFER_EACH(const struct segment, segment, &mean->segments) {
        const char *name = communicator_name(segment->communicator);

        if (segment->peer != NO_PEER) {
            choose_number(summary, segment->peer);
            continue;
        }
        struct quota *quota = table_get(quotas, name, strlen(name), sizeof(*quota), SIZE_MAX);
        if (!quota)
            return false;
        quota->left = MATES_IN_GROUP;
    }
    return true;
}

static bool choose_mates(const struct choice *choice, const struct verdict *sums)
{
    struct table quotas = {0};
    bool ok = true;

    BUFFER_EACH(struct rank_steps *const, mean, &sums->rank_list)
        if (job_summary_rank(choice->summary, (*mean)->trainer.rank)->is_outlier)
            ok &= add_quotas(choice->summary, *mean, &quotas);
    BUFFER_EACH(struct rank_steps *const, mean, &sums->rank_list)
        TABLE_EACH(communicator, group, &(*mean)->communicators) {
            const char *name = communicator_name(group);
            struct quota *quota = table_find(&quotas, name, strlen(name));

            if (quota && quota->left) {
                quota->left--;
                choose_number(choice->summary, (*mean)->trainer.rank);
            }
        }
    table_clear(&quotas);
    return ok;
}

static size_t count_chosen(const struct candidate *list, size_t count)
{
    size_t chosen = 0;

    for (size_t i = 0; i < count; i++)
        chosen += list[i].rank->is_chosen;
    return chosen;
}

/*
 * The verdict compares a rank with the median of its role. So the ranks nearest to that are added,
 * until as many of the chosen are on either side of it.
 */
static void keep_median(struct choice *choice, const struct judged_job *job,
                        const struct role *role)
{
    struct candidate *list = choice->list;
    size_t count = 0;

    BUFFER_EACH(const uint32_t, member, &role->members)
        list[count++] = (struct candidate){
            job_summary_rank(choice->summary, job->stepping[*member]->trainer.rank),
            row_busy_ns(job_row(job, *member, 0))};
    if (!count_chosen(list, count))
        return;
    qsort(list, count, sizeof(*list), highest_first);
    size_t middle = count / 2, busier = count_chosen(list, middle);
    size_t others = count_chosen(list + middle + 1, count - middle - 1);
    list[middle].rank->is_chosen = true;
    for (size_t i = middle + 1; others < busier && i < count; i++) {
        others += !list[i].rank->is_chosen;
        list[i].rank->is_chosen = true;
    }
    for (size_t i = middle; busier < others && i--;) {
        busier += !list[i].rank->is_chosen;
        list[i].rank->is_chosen = true;
    }
}

/* By state; in each, those that have come least far, and then those that ended soonest. */
static int by_standing(const void *left, const void *right)
{
    const struct summary_rank *a = ((const struct candidate *)left)->rank,
                              *b = ((const struct candidate *)right)->rank;

    return ORDER_BY(strcmp(a->state, b->state), ORDER(a->still_step, b->still_step),
                    ORDER(a->progress, b->progress), ORDER(a->still_ns, b->still_ns),
                    ORDER(a->rank, b->rank));
}

/* These are enough to show that a job stands still. */
static void choose_standing(struct choice *choice)
{
    struct candidate *list = choice->list;
    size_t chosen = 0;

    qsort(list, choice->count, sizeof(*list), by_standing);
    for (size_t i = 0, place = 0; i < choice->count && chosen < MAX_STANDING; i++) {
        struct summary_rank *rank = list[i].rank;

        place = i && !strcmp(rank->state, list[i - 1].rank->state) ? place + 1 : 0;
        chosen += place < OF_EACH_STATE && !rank->is_chosen;
        rank->is_chosen |= place < OF_EACH_STATE;
    }
}

int suspects_choose(struct job_summary *summary, struct verdict *sums, error_text *error)
{
    struct choice choice = {.summary = summary,
                            .list = calloc(table_count(&summary->ranks) + 1, sizeof(*choice.list))};
    struct buffer suspects = {0};
    int result = choice.list ? 0 : fail_memory(error);

    if (!result && sums->rank_list.size)
        result = verdict_find_suspects(sums, &suspects, error);
    if (!result) {
        BUFFER_EACH(const uint32_t, number, &suspects)
            choose_number(summary, *number);
        TABLE_EACH(summary_rank, rank, &summary->ranks)
            if (rank_has_data(rank))
                choice.list[choice.count++].rank = rank;
        choose_standing(&choice);
        choose_outliers(&choice);
        if (!choose_mates(&choice, sums))
            result = fail_memory(error);
        BUFFER_EACH(struct judged_job *const, job, &sums->jobs)
            for (size_t i = 0; i < (*job)->role_count; i++)
                keep_median(&choice, *job, &(*job)->roles[i]);
    }
    buffer_free(&suspects);
    free(choice.list);
    return result;
}

static struct summary_step *step_of(const struct job_summary *summary, const struct step_row *row)
{
    return table_find(&summary->steps, &row->number, sizeof(row->number));
}

static void find_read_busy(struct job_summary *summary, const struct rank_steps *rank)
{
    BUFFER_EACH(const struct step_row, row, &rank->steps) {
        struct summary_step *step = step_of(summary, row);

        if (step)
            step->read_busy_ns = MAX(step->read_busy_ns, row_busy_ns(row));
    }
}

/* The steps between the first and the last go too, or the quiet ones would be taken for usual. */
static size_t mark_left_out(struct job_summary *summary)
{
    uint64_t first = UINT64_MAX, last = 0;
    size_t count = 0;

    TABLE_EACH(summary_step, step, &summary->steps) {
        const struct summary_rank *busiest = job_summary_rank(summary, step->busy.rank);

        if (busiest && rank_is_compared(busiest) && !busiest->is_chosen &&
            step->busy.most_ns > step->read_busy_ns + TURN_SHARE * step->busy.mean_ns) {
            first = MIN(first, step->number);
            last = MAX(last, step->number);
        }
    }
    TABLE_EACH(summary_step, step, &summary->steps) {
        const struct summary_rank *busiest = job_summary_rank(summary, step->busy.rank);

        step->is_left_out =
            step->number >= first && step->number <= last && !(busiest && busiest->is_outlier);
        count += step->is_left_out;
    }
    return count;
}

static void drop_left_out(const struct job_summary *summary, struct rank_steps *rank)
{
    bool has_dropped = false;
    size_t kept = 0;

    BUFFER_EACH(struct step_row, row, &rank->steps) {
        const struct summary_step *step = step_of(summary, row);

        row->follows_dropped |= has_dropped;
        has_dropped = step && step->is_left_out;
        rank->saw_start &= kept || !has_dropped;
        if (!has_dropped)
            *rank_steps_at(rank, kept++) = *row;
    }
    rank->steps.size = kept * sizeof(struct step_row);
}

size_t suspects_drop_unread_turns(struct job_summary *summary)
{
    TABLE_EACH(summary_rank, rank, &summary->ranks)
        if (rank->rank_steps)
            find_read_busy(summary, rank->rank_steps);
    size_t count = mark_left_out(summary);
    TABLE_EACH(summary_rank, rank, &summary->ranks)
        if (count && rank->rank_steps)
            drop_left_out(summary, rank->rank_steps);
    return count;
}
