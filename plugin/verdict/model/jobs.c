/* Groups trainers into jobs, one for each rank, and tells a job's processes from foreign ones. */
#include "ipc/identity.h"
#include "plugin/analysis/training_runs.h"
#include "plugin/verdict/private.h"

static struct run_member member_of(struct rank_steps *rank)
{
    size_t step_count = rank_steps_count(rank);
    struct run_member member = {
        .trainer = &rank->trainer,
        .item = rank,
        .first_ns = rank->first_ns,
        .last_ns = rank->last_ns,
        .first_step = rank->tail.number,
        .last_step = rank->tail.number,
        .has_exited = rank->exit.kind != 0,
    };

    if (step_count) {
        member.first_step = rank_steps_at(rank, 0)->number;
        member.last_step = rank_steps_at(rank, step_count - 1)->number;
    }
    if (step_count || rank->tail.number)
        member.signs = SIGNS_STEPS;
    else if (rank->last_communicator)
        member.signs = SIGNS_COLLECTIVES;
    return member;
}

static bool add_job(void *context, const struct run *run)
{
    struct verdict *verdict = context;
    struct judged_job *job = calloc(1, sizeof(*job));
    struct rank_steps **ranks = calloc(run->count, sizeof(void *));

    if (!job || !ranks || !buffer_append(&verdict->jobs, &job, sizeof(void *))) {
        free(ranks);
        free(job);
        return false;
    }
    *job = (struct judged_job){.ranks = ranks,
                               .rank_count = run->count,
                               .attempt = run->attempt,
                               .shares_name = run->shares_name,
                               .is_mixed = run->is_mixed,
                               .unread_count = verdict->unread_count};
    for (size_t r = 0; r < run->count; r++) {
        ranks[r] = run->members[r]->item;
        job->lost += ranks[r]->lost;
        job->world_size = MAX(job->world_size, ranks[r]->trainer.world_size);
    }
    /* Where nobody says how many there are, ranks 0 and 2 still show that 1 is missing. */
    if (!job->world_size && job->rank_count > 1)
        job->world_size = ranks[job->rank_count - 1]->trainer.rank + 1;
    job->world_size = MAX(job->world_size, (uint32_t)job->rank_count);
    return true;
}

struct process_key {
    uint32_t pid;
    char host[68];
};

static struct process_key key_of(const struct rank_steps *rank, uint32_t pid)
{
    struct process_key key = {.pid = pid};

    strncpy(key.host, rank->trainer.host, sizeof(key.host) - 1);
    return key;
}

struct addressed_process {
    struct entry entry; /* by struct process_key */
    char job[MAX_JOB_BYTES + 1];
};

static bool is_earlier_name(const struct table *addressed, const struct rank_steps *rank)
{
    const struct process_key key = key_of(rank, rank->trainer.pid);
    const struct addressed_process *later = table_find(addressed, &key, sizeof(key));

    if (!later || rank_steps_count(rank))
        return false;
    return job_name_adds_address(later->job, rank->trainer.job);
}

void jobs_drop_earlier_names(struct verdict *verdict)
{
    struct rank_steps **kept = verdict->rank_list.data;
    struct table addressed = {0};
    size_t count = 0;

    BUFFER_EACH(struct rank_steps *, rank, &verdict->rank_list) {
        const struct process_key key = key_of(*rank, (*rank)->trainer.pid);

        if (!strchr((*rank)->trainer.job, ':'))
            continue;
        struct addressed_process *process =
            table_get(&addressed, &key, sizeof(key), sizeof(*process), SIZE_MAX);
        verdict->is_out_of_memory |= !process;
        if (process)
            snprintf(process->job, sizeof(process->job), "%s", (*rank)->trainer.job);
    }
    BUFFER_EACH(struct rank_steps *, rank, &verdict->rank_list) {
        if (is_earlier_name(&addressed, *rank))
            rank_steps_free(*rank);
        else
            kept[count++] = *rank;
    }
    verdict->rank_list.size = count * sizeof(void *);
    table_clear(&addressed);
}

static enum share cpu_wait_share(const struct contributor *holder)
{
    if (holder->is_own)
        return SHARE_OWN_CPU;
    return strncmp(holder->comm, "ksoftirqd/", strlen("ksoftirqd/")) ? SHARE_FOREIGN_CPU
                                                                     : SHARE_IRQ;
}

struct member {
    struct entry entry; /* by struct process_key */
    const struct rank_steps *rank;
};

static void find_other_ranks(const struct table *members, const struct rank_steps *rank)
{
    TABLE_EACH(contributor, thread, &rank->threads) {
        const struct process_key key = key_of(rank, thread->pid);
        const struct member *member = table_find(members, &key, sizeof(key));

        thread->job_rank = member && member->rank != rank ? member->rank : NULL;
    }
}

static void share_out_row(const struct rank_steps *rank, struct step_row *row)
{
    if (row->knows_strangers)
        return;
    row->knows_strangers = true;
    EACH_CONTRIBUTION(item, rank, row) {
        const struct contributor *who = item->contributor;
        bool is_member = who->is_own || who->job_rank;

        if (item->type == CONTRIBUTION_HELD_CPU && (who->is_own || !is_member))
            share_move(row, SHARE_JOB_CPU, cpu_wait_share(who), item->ns);
        /* It waited for another rank, in something that nobody has marked as a collective. */
        if (item->type == CONTRIBUTION_WOKE && is_member && !who->is_own)
            share_move(row, SHARE_LOCK, SHARE_PEERS,
                       item->ns - share_move(row, SHARE_SLEEP, SHARE_PEERS, item->ns));
    }
}

static void add_member(struct verdict *verdict, struct table *members,
                       const struct rank_steps *rank, uint32_t pid)
{
    const struct process_key key = key_of(rank, pid);
    struct member *member = table_get(members, &key, sizeof(key), sizeof(*member), SIZE_MAX);

    verdict->is_out_of_memory |= !member;
    if (member)
        member->rank = rank;
}

static void share_out_members(struct verdict *verdict, const struct judged_job *job)
{
    struct table members = {0};

    for (size_t i = 0; i < job->rank_count; i++) {
        add_member(verdict, &members, job->ranks[i], job->ranks[i]->trainer.pid);
        TABLE_EACH(contributor, thread, &job->ranks[i]->threads)
            if (thread->is_own)
                add_member(verdict, &members, job->ranks[i], thread->pid);
    }
    for (size_t i = 0; i < job->rank_count; i++) {
        find_other_ranks(&members, job->ranks[i]);
        for (size_t s = 0; s < rank_steps_count(job->ranks[i]); s++)
            share_out_row(job->ranks[i], rank_steps_at(job->ranks[i], s));
        share_out_row(job->ranks[i], &job->ranks[i]->tail);
    }
    table_clear(&members);
}

void jobs_gather(struct verdict *verdict)
{
    struct buffer members = {0};

    BUFFER_EACH(struct rank_steps *, rank, &verdict->rank_list) {
        const struct run_member member = member_of(*rank);

        verdict_append(verdict, &members, &member, sizeof(member));
    }
    if (!training_runs_each(members.data, BUFFER_COUNT(&members, struct run_member), add_job,
                            verdict))
        verdict->is_out_of_memory = true;
    buffer_free(&members);
    BUFFER_EACH(struct judged_job *, job, &verdict->jobs)
        share_out_members(verdict, *job);
}

uint32_t job_find_rank(const struct judged_job *job, uint32_t number)
{
    size_t low = 0, high = job->stepping_count;

    while (low < high)
        if (job->stepping[(low + high) / 2]->trainer.rank < number)
            low = (low + high) / 2 + 1;
        else
            high = (low + high) / 2;
    return low < job->stepping_count && job->stepping[low]->trainer.rank == number ? (uint32_t)low
                                                                                   : NO_INDEX;
}

void job_free(struct judged_job *job)
{
    free(job->ranks);
    free(job->stepping);
    free(job->rows);
    free(job->uses);
    for (size_t i = 0; i < job->role_count; i++)
        buffer_free(&job->roles[i].members);
    free(job->roles);
    free(job->rank_roles);
    table_clear(&job->waits);
    free(job);
}
