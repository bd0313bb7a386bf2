/* Rebuilds each rank's steps every round, which frees the threads and ranges of dropped rows. */
#include "plugin/watch/history.h"

#define MAX_ROWS_OF_RANK 512
#define MAX_ROWS_OF_JOB 32768
#define MIN_ROWS_OF_RANK 32

struct trainer_key trainer_key_of(const struct rankscope_trainer *trainer)
{
    return (struct trainer_key){trainer->uid, trainer->pid, trainer->rank, trainer->attempt};
}

static struct due_trainer *find_due(const struct table *due, const struct rank_steps *steps)
{
    const struct trainer_key key = trainer_key_of(&steps->trainer);

    return table_find(due, &key, sizeof(key));
}

static struct rank_steps *begin_rank_steps(struct verdict *joined, const struct rank_steps *first,
                                           const struct rank_steps *earlier, size_t most_rows)
{
    struct rank_steps *steps = rank_steps_new(&first->trainer);
    size_t end = earlier ? earlier->in_table_count : 0;

    if (!steps || !buffer_append(&joined->rank_list, &steps, sizeof(void *))) {
        rank_steps_free(steps);
        return NULL;
    }
    steps->first_ns = first->first_ns;
    steps->is_exit_in_table = first->is_exit_in_table;
    steps->saved_ns = first->saved_ns;
    steps->saw_start = first->saw_start && end <= most_rows;
    steps->first_new = steps->in_table_count = MIN(end, most_rows);
    return rank_steps_copy_rows(steps, earlier, end - steps->in_table_count, end) ? steps : NULL;
}

static size_t count_ended(const struct rank_steps *steps, int64_t by_ns)
{
    size_t count = 0;

    while (count < rank_steps_count(steps) &&
           rank_steps_at(steps, count)->start_ns + rank_steps_at(steps, count)->wall_ns <= by_ns)
        count++;
    return count;
}

/* Only the latest records of a long standstill are read. An earlier round saw how it began. */
static void recall_tail(struct step_row *tail, const struct step_row *earlier, int64_t seen_from_ns)
{
    double unseen_ns = MIN((double)(seen_from_ns - tail->start_ns), tail->shares[SHARE_UNSEEN]),
           scale = unseen_ns / (double)MAX(earlier->wall_ns, 1);

    if (unseen_ns <= 0 || !earlier->wall_ns || earlier->start_ns != tail->start_ns)
        return;
    tail->shares[SHARE_UNSEEN] -= (float)unseen_ns;
    tail->parts[PART_UNKNOWN] -= MIN(tail->parts[PART_UNKNOWN], (int64_t)unseen_ns);
    for (int share = 0; share < SHARE_COUNT; share++)
        tail->shares[share] += (float)(scale * earlier->shares[share]);
    for (int part = 0; part < PART_COUNT; part++)
        tail->parts[part] += (int64_t)(scale * (double)earlier->parts[part]);
}

static bool add_due(struct verdict *joined, struct due_trainer *due, size_t most_rows,
                    int64_t settled_ns)
{
    const struct rank_steps *fresh = due->fresh, *earlier = due->earlier;
    struct rank_steps *steps =
        begin_rank_steps(joined, earlier ? earlier : fresh, earlier, most_rows);
    size_t first = count_ended(fresh, due->in_table_until_ns), end = count_ended(fresh, settled_ns);
    size_t read_end = count_ended(fresh, due->stepped_ns);

    if (!steps)
        return false;
    if (read_end > first)
        due->lost_steps -= MIN(due->lost_steps, read_end - first);
    if (end > first) {
        due->new_rows = end - first;
        steps->in_table_count += end - first;
        due->in_table_until_ns =
            rank_steps_at(fresh, end - 1)->start_ns + rank_steps_at(fresh, end - 1)->wall_ns;
    }
    if (!steps->is_exit_in_table) {
        steps->is_exit_in_table = fresh->exit.kind && end == rank_steps_count(fresh);
        steps->has_new_standstill = fresh->exit.kind ? steps->is_exit_in_table : end <= first;
    }
    /* A rank that stands still has no record of its last collectives in the window. */
    if (earlier)
        rank_steps_copy_communicators(steps, earlier);
    communicators_close_before(&steps->communicators, INT64_MAX);
    if (!rank_steps_copy_rows(steps, fresh, first, rank_steps_count(fresh)) ||
        !rank_steps_copy_final_state(steps, fresh))
        return false;
    if (earlier)
        recall_tail(&steps->tail, &earlier->tail, fresh->trainer.scheduler_since_ns);
    return true;
}

static bool carry_over(struct verdict *joined, const struct rank_steps *earlier, size_t most_rows)
{
    struct rank_steps *steps = begin_rank_steps(joined, earlier, earlier, most_rows);

    return steps && rank_steps_copy_final_state(steps, earlier);
}

int history_join(struct verdict *verdict, const struct verdict *earlier, struct table *due,
                 int64_t settled_ns, int64_t since_ns, error_text *error)
{
    size_t most_rows = MAX_ROWS_OF_JOB / MAX(table_count(due), 1);
    struct verdict joined = {0};
    bool ok = true;

    most_rows = MIN(MAX(most_rows, MIN_ROWS_OF_RANK), MAX_ROWS_OF_RANK);
    BUFFER_EACH(struct rank_steps *const, steps, &verdict->rank_list) {
        struct due_trainer *trainer = find_due(due, *steps);

        if (trainer)
            trainer->fresh = *steps;
    }
    BUFFER_EACH(struct rank_steps *const, steps, &earlier->rank_list) {
        struct due_trainer *trainer = find_due(due, *steps);

        if (trainer && trainer->fresh)
            trainer->earlier = *steps;
        else if ((*steps)->last_ns > since_ns)
            ok &= carry_over(&joined, *steps, most_rows);
    }
    TABLE_EACH(due_trainer, trainer, due) {
        /* Those that are not among the fresh steps have been evicted. */
        trainer->lost_steps = trainer->pending_steps;
        ok &= !trainer->fresh || add_due(&joined, trainer, most_rows, settled_ns);
    }
    verdict_free(verdict);
    *verdict = joined;
    return ok ? verdict_judge(verdict, false, error) : fail_memory(error);
}
