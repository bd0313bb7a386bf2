/* Keeps a verdict on each job, and the means of its ranks' latest steps. */
#include "ipc/identity.h"
#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/live_verdict.h"
#include "plugin/cli/top/top.h"
#include "plugin/verdict/window.h"
#include "proto/util/text.h"

#include <string.h>

/* The table's means are over this time, or over so many steps if they are longer. */
#define MEANS_WINDOW ((struct step_window){10 * SECOND_NS, 12})
#define VERDICTS_PER_WINDOW 12
#define MAX_VERDICT_AGE_NS (30 * SECOND_NS)
/* A verdict is kept for at least this many times as long as it took to make. */
#define IDLE_FACTOR 10

static void job_clear(struct listed_job *job)
{
    free(job->name);
    buffer_free(&job->ranks);
    verdict_free(&job->verdict);
}

void job_list_clear(struct job_list *list)
{
    BUFFER_EACH(struct listed_job, job, &list->jobs)
        job_clear(job);
    buffer_free(&list->jobs);
}

static struct listed_job *find_or_add_job(struct job_list *list, const char *name)
{
    BUFFER_EACH(struct listed_job, job, &list->jobs)
        if (!strcmp(job->name, name))
            return job;
    struct listed_job *added = buffer_grow(&list->jobs, sizeof(*added));
    cli_check_memory(added);
    *added = (struct listed_job){.name = cli_format("%s", name)};
    return added;
}

static void add_trainer(void *context, const struct rankscope_trainer_status *trainer)
{
    struct job_list *list = context;
    struct listed_rank rank = {
        .rank = trainer->rank,
        .attempt = trainer->attempt,
        .pid = trainer->pid,
        .uid = trainer->uid,
        .step = trainer->step,
        .lost = trainer->lost,
        .waiting_ns = (int64_t)trainer->waiting_ns,
        .has_exited = !strcmp(trainer->state, "exited"),
        .is_stopped = !strcmp(trainer->state, "stopped"),
    };

    if (list->only_job && !job_name_selects(list->only_job, trainer->job))
        return;
    text_repair(rank.state, sizeof(rank.state), trainer->state);
    text_repair(rank.detail, sizeof(rank.detail), trainer->detail);
    struct listed_job *job = find_or_add_job(list, trainer->job);
    cli_check_memory(buffer_append(&job->ranks, &rank, sizeof(rank)));
    job->is_live |= !rank.has_exited;
}

static bool is_replaced(const struct listed_job *job, const struct listed_rank *rank)
{
    BUFFER_EACH(const struct listed_rank, other, &job->ranks) {
        bool runs_same_rank = other->rank == rank->rank && !other->has_exited;

        if (other->uid == rank->uid && (other->attempt > rank->attempt || runs_same_rank))
            return true;
    }
    return false;
}

static void drop_replaced(struct listed_job *job)
{
    struct listed_rank *ranks = job->ranks.data;

    for (size_t i = BUFFER_COUNT(&job->ranks, *ranks); i--;)
        if (ranks[i].has_exited && is_replaced(job, &ranks[i])) {
            job->ranks.size -= sizeof(*ranks);
            ranks[i] = ranks[BUFFER_COUNT(&job->ranks, *ranks)];
        }
}

static uint64_t fingerprint_of(const struct listed_job *job)
{
    uint64_t sum = 0;

    BUFFER_EACH(const struct listed_rank, rank, &job->ranks)
        sum += (uint64_t)rank->pid * (1 + rank->is_stopped + 2 * rank->has_exited);
    return sum;
}

static void find_rank_summary(const struct listed_job *listed, struct listed_rank *rank)
{
    rank->summary = (struct rank_summary){0};
    rank->job = NULL;
    BUFFER_EACH(struct judged_job *const, job, &listed->verdict.jobs)
        for (size_t r = 0; r < (*job)->rank_count; r++) {
            const struct rank_steps *steps = (*job)->ranks[r];

            if (steps->trainer.pid != rank->pid || steps->trainer.rank != rank->rank ||
                steps->trainer.attempt != rank->attempt)
                continue;
            rank->job = *job;
            rank->summary = rank_summary_of(&listed->verdict, *job, steps,
                                            listed->window_end_ns - listed->window_ns);
            rank->phases = (struct step_phases){0};
            for (size_t i = 0; i < (*job)->stepping_count; i++)
                if ((*job)->stepping[i] == steps)
                    step_phases_add_rank(&rank->phases, *job, i);
        }
}

static void find_rank_summaries(struct listed_job *job)
{
    job->outcome = OUTCOME_HEALTHY;
    BUFFER_EACH(struct listed_rank, rank, &job->ranks) {
        find_rank_summary(job, rank);
        job->outcome = MAX(job->outcome, rank->job ? rank->job->outcome : OUTCOME_INSUFFICIENT);
    }
}

static int64_t means_window_ns(const struct listed_job *job)
{
    int64_t start_ns = job->window_end_ns - MEANS_WINDOW.last_ns;

    BUFFER_EACH(struct rank_steps *const, rank, &job->verdict.rank_list)
        if (!(*rank)->exit.kind || !job->is_live)
            start_ns = MIN(start_ns, step_window_start_ns(MEANS_WINDOW, *rank, job->window_end_ns));
    return job->window_end_ns - start_ns;
}

static int renew_verdict(struct listed_job *job, struct rankscope_client *client, error_text *error)
{
    int64_t start_ns = monotonic_ns();
    int result =
        live_verdict_ask(&job->verdict, client, &(struct live_question){.job = job->name}, error);
    int64_t now_ns = monotonic_ns();

    if (result)
        return result;
    job->window_end_ns = clock_ns(CLOCK_REALTIME);
    job->window_ns = means_window_ns(job);
    find_rank_summaries(job);
    job->fingerprint = fingerprint_of(job);
    job->earliest_ns = now_ns + IDLE_FACTOR * (now_ns - start_ns);
    job->due_ns = start_ns + MIN(job->window_ns / VERDICTS_PER_WINDOW, MAX_VERDICT_AGE_NS);
    return 0;
}

static bool is_due(const struct listed_job *job)
{
    int64_t now_ns = monotonic_ns();

    /* A job that has just ended gets its last verdict at once, and keeps it. */
    if (job->fingerprint != fingerprint_of(job))
        return !job->is_live || now_ns >= job->earliest_ns;
    return job->is_live && now_ns >= MAX(job->earliest_ns, job->due_ns);
}

static int worst_first(const void *left, const void *right)
{
    const struct listed_job *a = left, *b = right;

    return ORDER_BY(ORDER(b->is_live, a->is_live), ORDER(b->outcome, a->outcome),
                    strcmp(a->name, b->name));
}

static int list_jobs(struct job_list *list, struct rankscope_client *client, error_text *error)
{
    size_t kept = 0;

    BUFFER_EACH(struct listed_job, job, &list->jobs) {
        job->ranks.size = 0;
        job->is_live = false;
    }
    int result = rankscope_client_list(client, add_trainer, list, error);
    struct listed_job *jobs = list->jobs.data;
    BUFFER_EACH(struct listed_job, job, &list->jobs) {
        drop_replaced(job);
        if (job->ranks.size)
            jobs[kept++] = *job;
        else
            job_clear(job);
    }
    list->jobs.size = kept * sizeof(*jobs);
    return result;
}

int job_list_refresh(struct job_list *list, error_text *error)
{
    struct rankscope_client *client = NULL;
    /* Reconnecting detects at once that the monitor is gone, and finds a restarted one. */
    int result = rankscope_client_open(&client, &list->client, error);

    if (!result)
        result = list_jobs(list, client, error);
    BUFFER_EACH(struct listed_job, job, &list->jobs)
        if (!result && is_due(job))
            result = renew_verdict(job, client, error);
        else if (!result)
            find_rank_summaries(job);
    rankscope_client_close(client);
    if (result)
        job_list_clear(list);
    else
        buffer_sort(&list->jobs, sizeof(struct listed_job), worst_first);
    return result;
}
