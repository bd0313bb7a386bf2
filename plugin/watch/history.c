/* Each round builds its accounts anew, so that threads and ranges of dropped rows go with them. */
#include "plugin/watch/history.h"

#define MAX_ROWS_OF_RANK 512
#define MAX_ROWS_OF_JOB 32768
#define MIN_ROWS_OF_RANK 32

struct trainer_key trainer_key_of(const struct rankscope_trainer *trainer)
{
    return (struct trainer_key){trainer->uid, trainer->pid, trainer->rank, trainer->attempt};
}

static struct due_trainer *find_due(const struct table *due, const struct account *account)
{
    const struct trainer_key key = trainer_key_of(&account->trainer);

    return table_find(due, &key, sizeof(key));
}

static struct account *begin_account(struct verdict *joined, const struct account *first,
                                     const struct account *earlier, size_t most_rows)
{
    struct account *account = account_new(&first->trainer);
    size_t end = earlier ? earlier->booked_count : 0;

    if (!account || !buffer_append(&joined->accounts, &account, sizeof(void *))) {
        account_free(account);
        return NULL;
    }
    account->first_ns = first->first_ns;
    account->is_exit_booked = first->is_exit_booked;
    account->saved_ns = first->saved_ns;
    account->saw_start = first->saw_start && end <= most_rows;
    account->first_new = account->booked_count = MIN(end, most_rows);
    return account_copy_steps(account, earlier, end - account->booked_count, end) ? account : NULL;
}

static size_t count_ended(const struct account *account, int64_t by_ns)
{
    size_t count = 0;

    while (count < account_step_count(account) &&
           account_step(account, count)->start_ns + account_step(account, count)->wall_ns <= by_ns)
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
    const struct account *fresh = due->fresh, *earlier = due->earlier;
    struct account *account = begin_account(joined, earlier ? earlier : fresh, earlier, most_rows);
    size_t first = count_ended(fresh, due->booked_until_ns), end = count_ended(fresh, settled_ns);
    size_t read_end = count_ended(fresh, due->stepped_ns);

    if (!account)
        return false;
    if (read_end > first)
        due->lost_steps -= MIN(due->lost_steps, read_end - first);
    if (end > first) {
        due->new_rows = end - first;
        account->booked_count += end - first;
        due->booked_until_ns =
            account_step(fresh, end - 1)->start_ns + account_step(fresh, end - 1)->wall_ns;
    }
    if (!account->is_exit_booked) {
        account->is_exit_booked = fresh->exit.kind && end == account_step_count(fresh);
        account->has_new_standstill = fresh->exit.kind ? account->is_exit_booked : end <= first;
    }
    /* A rank that stands still has no record of its last collectives in the window. */
    if (earlier)
        account_copy_channels(account, earlier);
    TABLE_EACH(channel, channel, &account->channels)
        channel->is_open = false;
    if (!account_copy_steps(account, fresh, first, account_step_count(fresh)) ||
        !account_copy_ending(account, fresh))
        return false;
    if (earlier)
        recall_tail(&account->tail, &earlier->tail, fresh->trainer.scheduler_since_ns);
    return true;
}

static bool carry_over(struct verdict *joined, const struct account *earlier, size_t most_rows)
{
    struct account *account = begin_account(joined, earlier, earlier, most_rows);

    return account && account_copy_ending(account, earlier);
}

int history_join(struct verdict *verdict, const struct verdict *earlier, struct table *due,
                 int64_t settled_ns, int64_t since_ns, error_text *error)
{
    size_t most_rows = MAX_ROWS_OF_JOB / MAX(table_count(due), 1);
    struct verdict joined = {0};
    bool fits = true;

    most_rows = MIN(MAX(most_rows, MIN_ROWS_OF_RANK), MAX_ROWS_OF_RANK);
    BUFFER_EACH(struct account *const, account, &verdict->accounts) {
        struct due_trainer *trainer = find_due(due, *account);

        if (trainer)
            trainer->fresh = *account;
    }
    BUFFER_EACH(struct account *const, account, &earlier->accounts) {
        struct due_trainer *trainer = find_due(due, *account);

        if (trainer && trainer->fresh)
            trainer->earlier = *account;
        else if ((*account)->last_ns > since_ns)
            fits &= carry_over(&joined, *account, most_rows);
    }
    TABLE_EACH(due_trainer, trainer, due) {
        /* Those that are not among the fresh steps have been evicted. */
        trainer->lost_steps = trainer->unbooked_steps;
        fits &= !trainer->fresh || add_due(&joined, trainer, most_rows, settled_ns);
    }
    verdict_free(verdict);
    *verdict = joined;
    return fits ? verdict_judge(verdict, false, error) : fail_memory(error);
}
