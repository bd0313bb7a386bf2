/* Sorts trainers into jobs, with one for each rank, and tells a job's processes from strangers. */
#include "ipc/identity.h"
#include "plugin/analysis/verdict/private.h"

static int by_job_and_start(const void *left, const void *right)
{
    const struct account *a = *(struct account *const *)left, *b = *(struct account *const *)right;
    const int orders[] = {
        strcmp(a->trainer.job, b->trainer.job),        ORDER(a->trainer.uid, b->trainer.uid),
        ORDER(a->trainer.attempt, b->trainer.attempt), ORDER(a->first_ns, b->first_ns),
        ORDER(a->trainer.rank, b->trainer.rank),       ORDER(a->trainer.pid, b->trainer.pid),
    };

    for (size_t i = 0; i < COUNT_OF(orders); i++)
        if (orders[i])
            return orders[i];
    return strcmp(a->trainer.host, b->trainer.host);
}

static int by_rank(const void *left, const void *right)
{
    return ORDER((*(struct account *const *)left)->trainer.rank,
                 (*(struct account *const *)right)->trainer.rank);
}

/* A launcher or a helper may have registered under a rank too, but only its trainer does these. */
enum signs {
    NONE,
    COLLECTIVES,
    STEPS
};

static enum signs signs_of_training(const struct account *account)
{
    if (account_step_count(account) || account->tail.number)
        return STEPS;
    return account->last_channel ? COLLECTIVES : NONE;
}

struct seat {
    struct entry entry; /* by rank */
    struct account *account;
};

static void close_job(struct verdict *verdict, struct table *seats)
{
    struct judged_job *job = table_count(seats) ? calloc(1, sizeof(*job)) : NULL;
    struct account **ranks = job ? calloc(table_count(seats), sizeof(void *)) : NULL;

    if (ranks && buffer_append(&verdict->jobs, &job, sizeof(void *))) {
        job->ranks = ranks;
        job->unread_count = verdict->unread_count;
        TABLE_EACH(seat, seat, seats) {
            ranks[job->rank_count++] = seat->account;
            job->lost += seat->account->lost;
            job->world_size = MAX(job->world_size, seat->account->trainer.world_size);
        }
        qsort(ranks, job->rank_count, sizeof(void *), by_rank);
        /* Where nobody says how many there are, ranks 0 and 2 still show that 1 is missing. */
        if (!job->world_size && job->rank_count > 1)
            job->world_size = ranks[job->rank_count - 1]->trainer.rank + 1;
        job->world_size = MAX(job->world_size, (uint32_t)job->rank_count);
    } else if (table_count(seats)) {
        verdict->is_out_of_memory = true;
        free(ranks);
        free(job);
    }
    table_clear(seats);
}

static bool is_same_job(const struct account *a, const struct account *b)
{
    return a->trainer.uid == b->trainer.uid && trainers_share_job(&a->trainer, &b->trainer);
}

/* A job that is run again keeps its name and attempt, so a rank that comes twice begins another. */
static bool is_another_run(const struct account *first, const struct account *second)
{
    if (second->first_ns >= first->last_ns)
        return signs_of_training(first);
    return signs_of_training(first) == STEPS && signs_of_training(second) == STEPS;
}

static bool takes_seat(const struct account *first, const struct account *second)
{
    int order = ORDER(signs_of_training(second), signs_of_training(first));

    return order ? order > 0 : second->last_ns >= first->last_ns;
}

static void seat_accounts(struct verdict *verdict, struct account **accounts, size_t count)
{
    struct table seats = {0};

    for (size_t i = 0; i < count; i++) {
        const uint32_t *rank = &accounts[i]->trainer.rank;
        struct seat *seat = table_find(&seats, rank, sizeof(*rank));

        if (i && (!is_same_job(accounts[i], accounts[i - 1]) ||
                  (seat && is_another_run(seat->account, accounts[i]))))
            close_job(verdict, &seats);
        seat = table_get(&seats, rank, sizeof(*rank), sizeof(*seat), SIZE_MAX);
        verdict->is_out_of_memory |= !seat;
        if (seat && (!seat->account || takes_seat(seat->account, accounts[i])))
            seat->account = accounts[i];
    }
    close_job(verdict, &seats);
}

struct process_key {
    uint32_t pid;
    char host[68];
};

static struct process_key key_of(const struct account *account, uint32_t pid)
{
    struct process_key key = {.pid = pid};

    strncpy(key.host, account->trainer.host, sizeof(key.host) - 1);
    return key;
}

struct addressed_process {
    struct entry entry; /* by struct process_key */
    char job[MAX_JOB_BYTES + 1];
};

static bool is_earlier_name(const struct table *addressed, const struct account *account)
{
    const struct process_key key = key_of(account, account->trainer.pid);
    const struct addressed_process *later = table_find(addressed, &key, sizeof(key));

    if (!later || account_step_count(account))
        return false;
    return job_name_adds_address(later->job, account->trainer.job);
}

void jobs_drop_earlier_names(struct verdict *verdict)
{
    struct account **kept = verdict->accounts.data;
    struct table addressed = {0};
    size_t count = 0;

    BUFFER_EACH(struct account *, account, &verdict->accounts) {
        const struct process_key key = key_of(*account, (*account)->trainer.pid);
        struct addressed_process *process;

        if (!strchr((*account)->trainer.job, ':'))
            continue;
        process = table_get(&addressed, &key, sizeof(key), sizeof(*process), SIZE_MAX);
        verdict->is_out_of_memory |= !process;
        if (process)
            snprintf(process->job, sizeof(process->job), "%s", (*account)->trainer.job);
    }
    BUFFER_EACH(struct account *, account, &verdict->accounts) {
        if (is_earlier_name(&addressed, *account))
            account_free(*account);
        else
            kept[count++] = *account;
    }
    verdict->accounts.size = count * sizeof(void *);
    table_clear(&addressed);
}

static void share_out_row(const struct table *members, const struct account *account,
                          struct step_row *row)
{
    if (row->knows_strangers)
        return;
    row->knows_strangers = true;
    EACH_LEAD(lead, account, row) {
        const struct actor *actor = lead->actor;
        bool is_member = actor->is_own;

        if (lead->type != LEAD_HELD_CPU && lead->type != LEAD_WOKE)
            continue;
        if (!is_member) {
            const struct process_key key = key_of(account, actor->pid);

            is_member = table_find(members, &key, sizeof(key));
        }
        if (lead->type == LEAD_HELD_CPU && (actor->is_own || !is_member))
            share_move(row, SHARE_JOB_CPU,
                       actor->is_own ? SHARE_OWN_CPU
                       : strncmp(actor->comm, "ksoftirqd/", strlen("ksoftirqd/"))
                           ? SHARE_FOREIGN_CPU
                           : SHARE_IRQ,
                       lead->ns);
        /* It waited for another rank, in something that nobody has marked as a collective. */
        if (lead->type == LEAD_WOKE && is_member && !actor->is_own)
            share_move(row, SHARE_LOCK, SHARE_PEERS,
                       lead->ns - share_move(row, SHARE_SLEEP, SHARE_PEERS, lead->ns));
    }
}

static void share_out_members(struct verdict *verdict, const struct judged_job *job)
{
    struct table members = {0};

    for (size_t i = 0; i < job->rank_count; i++)
        TABLE_EACH(actor, thread, &job->ranks[i]->threads) {
            const struct process_key key = key_of(job->ranks[i], thread->pid);

            if (thread->is_own &&
                !table_get(&members, &key, sizeof(key), sizeof(struct entry), SIZE_MAX))
                verdict->is_out_of_memory = true;
        }
    for (size_t i = 0; i < job->rank_count; i++) {
        for (size_t s = 0; s < account_step_count(job->ranks[i]); s++)
            share_out_row(&members, job->ranks[i], account_step(job->ranks[i], s));
        share_out_row(&members, job->ranks[i], &job->ranks[i]->tail);
    }
    table_clear(&members);
}

void jobs_gather(struct verdict *verdict)
{
    struct buffer sorted = {0};

    verdict_append(verdict, &sorted, verdict->accounts.data, verdict->accounts.size);
    if (sorted.size)
        qsort(sorted.data, BUFFER_COUNT(&sorted, void *), sizeof(void *), by_job_and_start);
    seat_accounts(verdict, sorted.data, BUFFER_COUNT(&sorted, void *));
    buffer_free(&sorted);
    BUFFER_EACH(struct judged_job *, job, &verdict->jobs)
        share_out_members(verdict, *job);
}

void job_free(struct judged_job *job)
{
    free(job->ranks);
    free(job->stepping);
    free(job->rows);
    free(job->uses);
    free(job);
}
