/* Keeps a verdict on each job's latest steps, and fetches no more records than that takes. */
#include "ipc/identity.h"
#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/verdict_source.h"
#include "plugin/cli/top/top.h"
#include "proto/util/text.h"

#include <stdlib.h>
#include <string.h>

#define MIN_WINDOW_NS (10 * SECOND_NS)
#define MAX_WINDOW_NS (3600 * SECOND_NS)
#define ENOUGH_STEPS 12
/* A verdict stands for this part of its window, so no record is fetched much more often. */
#define WINDOW_TURNS 12
#define MAX_VERDICT_AGE_NS (30 * SECOND_NS)
/* And for at least so many times what it took to make. */
#define REST_FACTOR 10

static void job_clear(struct watched_job *job)
{
    free(job->name);
    buffer_free(&job->ranks);
    verdict_free(&job->verdict);
}

void watch_clear(struct watch *watch)
{
    BUFFER_EACH(struct watched_job, job, &watch->jobs)
        job_clear(job);
    buffer_free(&watch->jobs);
}

static struct watched_job *job_named(struct watch *watch, const char *name)
{
    struct watched_job *added;

    BUFFER_EACH(struct watched_job, job, &watch->jobs)
        if (!strcmp(job->name, name))
            return job;
    added = buffer_grow(&watch->jobs, sizeof(*added));
    if (added)
        *added = (struct watched_job){.name = strdup(name)};
    return added && added->name ? added : NULL;
}

static void add_trainer(void *context, const struct rankscope_trainer_status *trainer)
{
    struct watch *watch = context;
    struct watched_rank rank = {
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
    struct watched_job *job;

    if (watch->only_job && !job_name_selects(watch->only_job, trainer->job))
        return;
    text_repair(rank.state, sizeof(rank.state), trainer->state);
    text_repair(rank.detail, sizeof(rank.detail), trainer->detail);
    job = job_named(watch, trainer->job);
    if (!job || !buffer_append(&job->ranks, &rank, sizeof(rank)))
        cli_die("out of memory");
    job->is_live |= !rank.has_exited;
}

static bool is_replaced(const struct watched_job *job, const struct watched_rank *rank)
{
    BUFFER_EACH(const struct watched_rank, other, &job->ranks)
        if (other->uid == rank->uid &&
            (other->attempt > rank->attempt || (other->rank == rank->rank && !other->has_exited)))
            return true;
    return false;
}

static void drop_replaced(struct watched_job *job)
{
    struct watched_rank *ranks = job->ranks.data;

    for (size_t i = BUFFER_COUNT(&job->ranks, *ranks); i--;)
        if (ranks[i].has_exited && is_replaced(job, &ranks[i])) {
            job->ranks.size -= sizeof(*ranks);
            ranks[i] = ranks[BUFFER_COUNT(&job->ranks, *ranks)];
        }
}

static uint64_t fingerprint_of(const struct watched_job *job)
{
    uint64_t sum = 0;

    BUFFER_EACH(const struct watched_rank, rank, &job->ranks)
        sum += (uint64_t)rank->pid * (1 + rank->is_stopped + 2 * rank->has_exited);
    return sum;
}

static void find_rank_summary(const struct watched_job *watched, struct watched_rank *rank)
{
    rank->summary = (struct rank_summary){0};
    rank->job = NULL;
    BUFFER_EACH(struct judged_job *const, job, &watched->verdict.jobs)
        for (size_t r = 0; r < (*job)->rank_count; r++) {
            const struct rank_steps *rank_steps = (*job)->ranks[r];

            if (rank_steps->trainer.pid != rank->pid || rank_steps->trainer.rank != rank->rank ||
                rank_steps->trainer.attempt != rank->attempt)
                continue;
            rank->job = *job;
            rank->summary = rank_summary_of(&watched->verdict, *job, rank_steps,
                                            watched->judged_ns - watched->window_ns);
        }
}

static void find_rank_summaries(struct watched_job *job)
{
    job->outcome = OUTCOME_HEALTHY;
    BUFFER_EACH(struct watched_rank, rank, &job->ranks) {
        find_rank_summary(job, rank);
        job->outcome = MAX(job->outcome, rank->job ? rank->job->outcome : OUTCOME_INSUFFICIENT);
    }
}

/* Sets where the next window begins. Returns whether this one has missed steps that it needs. */
static bool plan_window(struct watched_job *job)
{
    bool is_short = false;

    job->from_ns = job->judged_ns;
    BUFFER_EACH(const struct watched_rank, rank, &job->ranks) {
        const struct rank_steps *rank_steps = rank->summary.rank_steps;
        size_t count = rank_steps ? rank_steps_count(rank_steps) : 0;

        if (rank->has_exited && job->is_live)
            continue;
        is_short |= count < MIN(rank->step, ENOUGH_STEPS) || (!rank_steps && rank->has_exited);
        if (count)
            job->from_ns =
                MIN(job->from_ns,
                    rank_steps_at(rank_steps, count - MIN(count, ENOUGH_STEPS))->start_ns);
    }
    return is_short;
}

static int judge(struct watched_job *job, struct rankscope_client *client, error_text *error)
{
    int64_t began_ns = monotonic_ns(), window_ns = 0, now_ns;
    bool may_widen = !job->from_ns;

    /* The margin is for the time until the monitor takes the request. */
    if (job->from_ns)
        window_ns = clock_ns(CLOCK_REALTIME) - job->from_ns + SECOND_NS / 2;
    do {
        int result;

        job->window_ns = MIN(MAX(window_ns, MIN_WINDOW_NS), MAX_WINDOW_NS);
        job->judged_ns = clock_ns(CLOCK_REALTIME);
        verdict_free(&job->verdict);
        result = judge_monitor(&job->verdict, client, job->name, job->window_ns, false, error);
        if (result)
            return result;
        find_rank_summaries(job);
        window_ns = 3 * job->window_ns;
    } while (plan_window(job) && may_widen && job->window_ns < MAX_WINDOW_NS);
    now_ns = monotonic_ns();
    job->fingerprint = fingerprint_of(job);
    job->rested_ns = now_ns + REST_FACTOR * (now_ns - began_ns);
    job->due_ns = began_ns + MIN(MAX(job->judged_ns - job->from_ns, MIN_WINDOW_NS) / WINDOW_TURNS,
                                 MAX_VERDICT_AGE_NS);
    return 0;
}

static bool is_due(const struct watched_job *job)
{
    int64_t now_ns = monotonic_ns();

    /* A job that has just ended gets its last verdict at once, and keeps it. */
    if (job->fingerprint != fingerprint_of(job))
        return !job->is_live || now_ns >= job->rested_ns;
    return job->is_live && now_ns >= MAX(job->rested_ns, job->due_ns);
}

static int worst_first(const void *left, const void *right)
{
    const struct watched_job *a = left, *b = right;
    int order = ORDER(b->is_live, a->is_live);

    order = order ? order : ORDER(b->outcome, a->outcome);
    return order ? order : strcmp(a->name, b->name);
}

static int list_jobs(struct watch *watch, struct rankscope_client *client, error_text *error)
{
    struct watched_job *jobs;
    size_t kept = 0;
    int result;

    BUFFER_EACH(struct watched_job, job, &watch->jobs) {
        job->ranks.size = 0;
        job->is_live = false;
    }
    result = rankscope_client_list(client, add_trainer, watch, error);
    jobs = watch->jobs.data;
    BUFFER_EACH(struct watched_job, job, &watch->jobs) {
        drop_replaced(job);
        if (job->ranks.size)
            jobs[kept++] = *job;
        else
            job_clear(job);
    }
    watch->jobs.size = kept * sizeof(*jobs);
    return result;
}

int watch_refresh(struct watch *watch, error_text *error)
{
    struct rankscope_client *client = NULL;
    /* A new connection tells at once that the monitor is gone, and finds its successor. */
    int result = rankscope_client_open(&client, &watch->client, error);

    if (!result)
        result = list_jobs(watch, client, error);
    BUFFER_EACH(struct watched_job, job, &watch->jobs)
        if (!result && is_due(job))
            result = judge(job, client, error);
        else if (!result)
            find_rank_summaries(job);
    rankscope_client_close(client);
    if (result)
        watch_clear(watch);
    else if (watch->jobs.size)
        qsort(watch->jobs.data, BUFFER_COUNT(&watch->jobs, struct watched_job),
              sizeof(struct watched_job), worst_first);
    return result;
}
