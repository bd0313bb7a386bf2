/* Samples a job's ranks. The sample keeps the job's median, which the verdict compares with. */
#include "plugin/clickhouse/job_summary.h"

#define WHOLE_JOB 64
#define BY_COST 12
#define BY_MEAN 4
#define OF_EACH_STATE 4
#define MAX_STANDING 24
#define MIN_OF_HALF 24
#define NEIGHBOURS 4
#define MAX_HOST_MATES 16
/* Some rank is the busiest in every step. By less than this share, that is chance. */
#define LEAST_LEAD 0.01

struct candidate {
    struct summary_rank *rank;
    double score;
};

static int highest_first(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;

    return a->score != b->score ? ORDER(b->score, a->score) : ORDER(a->rank->rank, b->rank->rank);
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

static void choose_highest(struct candidate *list, size_t count, size_t wanted)
{
    qsort(list, count, sizeof(*list), highest_first);
    for (size_t i = 0; i < MIN(count, wanted) && list[i].score > 0; i++)
        list[i].rank->is_chosen = true;
}

static void choose_standing(struct candidate *list, size_t count)
{
    size_t chosen = 0;

    qsort(list, count, sizeof(*list), by_standing);
    for (size_t i = 0, place = 0; i < count && chosen < MAX_STANDING; i++) {
        struct summary_rank *rank = list[i].rank;

        place = i && !strcmp(rank->state, list[i - 1].rank->state) ? place + 1 : 0;
        chosen += place < OF_EACH_STATE && !rank->is_chosen;
        rank->is_chosen |= place < OF_EACH_STATE;
    }
}

static void choose_suspects(struct job_summary *summary, struct candidate *list, size_t count)
{
    /* Where waits are not marked, all ranks are as busy, and only the others tell them apart. */
    static const size_t means[] = {
        offsetof(struct summary_rank, busy_ns), offsetof(struct summary_rank, stall_ns),
        offsetof(struct summary_rank, running_ns), offsetof(struct summary_rank, arrival_ns)};

    TABLE_EACH(summary_step, step, &summary->steps) {
        struct summary_rank *rank = job_summary_rank(summary, step->rank);

        if (rank && step->most_busy_ns > (1 + LEAST_LEAD) * step->mean_busy_ns)
            rank->cost_ns += step->most_busy_ns - step->mean_busy_ns;
    }
    for (size_t i = 0; i < count; i++)
        list[i].score = list[i].rank->cost_ns;
    choose_highest(list, count, BY_COST);
    /* What slows a whole node lets one of its ranks come last every time. */
    if (list->score > 0) {
        for (size_t i = 0; i < count; i++)
            list[i].score = !strcmp(list[i].rank->host, list[0].rank->host);
        choose_highest(list, count, MAX_HOST_MATES);
    }
    for (size_t m = 0; m < COUNT_OF(means); m++) {
        for (size_t i = 0; i < count; i++)
            memcpy(&list[i].score, (const char *)list[i].rank + means[m], sizeof(double));
        choose_highest(list, count, BY_MEAN);
    }
    choose_standing(list, count);
}

static size_t count_chosen(const struct candidate *list, size_t count)
{
    size_t chosen = 0;

    for (size_t i = 0; i < count; i++)
        chosen += list[i].rank->is_chosen;
    return chosen;
}

/* Until so many are chosen. A fixed shuffle, in runs of neighbours, as their rows lie together. */
static void choose_ordinary(struct candidate *list, size_t count, size_t wanted)
{
    for (size_t i = 0; i < count; i++)
        list[i].score = list[i].rank->is_chosen
                            ? 0
                            : 1.0 + (uint32_t)((list[i].rank->rank / NEIGHBOURS + 1) * 2654435761U);
    choose_highest(list, count, wanted - count_chosen(list, count));
}

/* The job's median rank, and as many that are busier as are less busy. */
static void choose_balance(struct candidate *list, size_t count)
{
    size_t busier = count / 2, others = count - busier - 1, each;
    struct candidate *rest = list + busier + 1;

    for (size_t i = 0; i < count; i++)
        list[i].score = list[i].rank->busy_ns;
    qsort(list, count, sizeof(*list), highest_first);
    list[busier].rank->is_chosen = true;
    each = MAX(MIN_OF_HALF, MAX(count_chosen(list, busier), count_chosen(rest, others)));
    choose_ordinary(list, busier, each);
    choose_ordinary(rest, others, each);
}

bool sample_choose(struct job_summary *summary)
{
    struct candidate *list = calloc(table_count(&summary->ranks) + 1, sizeof(*list));
    size_t count = 0;

    if (!list)
        return false;
    TABLE_EACH(summary_rank, rank, &summary->ranks)
        if (rank_has_data(rank))
            list[count++].rank = rank;
    if (count <= WHOLE_JOB) {
        choose_ordinary(list, count, count);
    } else {
        choose_suspects(summary, list, count);
        choose_balance(list, count);
    }
    free(list);
    return true;
}
