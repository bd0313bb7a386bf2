/* Puts a hang or a death into words: who entered which collective, and what the rest did. */
#include "plugin/verdict/model/hang.h"

#include <inttypes.h>

/* As when all meet the same error: none has a rank to wait for, and each exits by itself. */
static bool all_failed_alike(const struct final_state *state)
{
    for (size_t r = 0; r < state->count; r++)
        if (!state->stands[r].rank->exit.status ||
            state->stands[r].rank->exit.status != state->stands[0].rank->exit.status)
            return false;
    return !state->waiter;
}

static struct finding begin(const struct final_state *state, const struct stand *stand,
                            enum outcome outcome)
{
    const struct stand *fallback = state->waiter ? state->waiter : state->stands;
    const struct rank_steps *rank = (stand ? stand : fallback)->rank;
    struct finding finding = {
        .job = state->job,
        .outcome = outcome,
        .culprit_cpu = -1,
        .rank = stand ? rank : NULL,
        .first_step = rank->tail.wall_ns || !rank_steps_count(rank)
                          ? rank->tail.number
                          : rank_steps_at(rank, rank_steps_count(rank) - 1)->number + 1,
    };
    bool is_all = outcome == OUTCOME_FAILED && all_failed_alike(state);

    finding.last_step = finding.first_step;
    for (size_t r = 0; r < state->count; r++) {
        const struct stand *other = &state->stands[r];

        finding.cost_ns = MAX(finding.cost_ns, other->rank->tail.wall_ns);
        if (other == stand || is_all || (stand && outcome == OUTCOME_HUNG && other->is_guilty))
            verdict_append(state->verdict, &finding.ranks, &other->rank->trainer.rank,
                           sizeof(uint32_t));
    }
    finding.hits_every_rank =
        state->count > 1 && BUFFER_COUNT(&finding.ranks, uint32_t) == state->count;
    return finding;
}

static bool has_entered(const struct communicator *own, const struct communicator *awaited)
{
    return own->is_unnumbered ? own->current.is_open : own->last_seq >= awaited->current.seq;
}

static void write_entrants(const struct final_state *state, const struct stand *guilty, FILE *out)
{
    const struct communicator *awaited = state->waiter->waits_in;
    struct buffer lists[2] = {{0}}; /* those that have not entered, and those that have */

    /* Of a chain of waits, the link that ends at the guilty rank. */
    for (size_t r = 0; guilty && r < state->count; r++) {
        const struct communicator *theirs = state->stands[r].waits_in;
        const struct communicator *own =
            theirs ? table_find(&guilty->rank->communicators, table_key(theirs),
                                strlen(table_key(theirs)))
                   : NULL;

        awaited = own && !has_entered(own, theirs) ? theirs : awaited;
    }
    const char *name = table_key(awaited);
    for (size_t r = 0; r < state->count; r++) {
        const struct stand *stand = &state->stands[r];
        const struct communicator *own =
            table_find(&stand->rank->communicators, name, strlen(name));

        if (own || stand->is_guilty)
            verdict_append(state->verdict, &lists[own && has_entered(own, awaited)],
                           &stand->rank->trainer.rank, sizeof(uint32_t));
    }
    fprintf(out, "rank%s %s entered %s %" PRIu64 "%s%s%s",
            lists[1].size > sizeof(uint32_t) ? "s" : "", text_of_ranks(&lists[1]).text,
            awaited->current.call.name, awaited->current.seq, *name ? " of \"" : "", name,
            *name ? "\"" : "");
    if (lists[0].size)
        fprintf(out, ", and %s did not", text_of_ranks(&lists[0]).text);
    buffer_free(&lists[0]);
    buffer_free(&lists[1]);
}

static void write_who(const struct final_state *state, const struct stand *stand,
                      struct finding *finding)
{
    struct verdict_text text;

    if (!verdict_text_open(&text, state->verdict))
        return;
    if (!stand)
        fputs("none of the ranks here", text.out);
    else if (BUFFER_COUNT(&finding->ranks, uint32_t) > 1)
        fprintf(text.out, "%s%s; first of all ", finding->hits_every_rank ? "every rank" : "ranks ",
                finding->hits_every_rank ? "" : text_of_ranks(&finding->ranks).text);
    if (stand)
        fprintf(text.out, "rank %u on %s", stand->rank->trainer.rank, stand->rank->trainer.host);
    if (state->waiter && state->count > 1) {
        fputs("; ", text.out);
        write_entrants(state, stand, text.out);
    }
    finding->who = verdict_text_close(&text);
}

static void write_exit(const activity_t *exit, FILE *out)
{
    if (exit->oom_killed)
        fputs("was killed by the kernel, out of memory", out);
    else if (exit->signal)
        fprintf(out, "was killed by signal %u (%s)", exit->signal, strsignal((int)exit->signal));
    else if (exit->kind)
        fprintf(out, "exited with status %u", exit->status);
    else
        fputs("ended; how, only kernel events would say", out);
}

/* The others that have died did so after it, and are not to blame. */
static const char *followers_of(const struct final_state *state, const struct stand *first)
{
    struct buffer ranks = {0};
    const char *text = NULL;

    for (const struct stand *stand = state->stands; stand < state->stands + state->count; stand++)
        if (stand != first && rank_steps_has_died(stand->rank))
            verdict_append(state->verdict, &ranks, &stand->rank->trainer.rank, sizeof(uint32_t));
    if (ranks.size && first)
        text = verdict_printf(state->verdict, "rank%s %s, which failed or timed out as a result",
                              ranks.size > sizeof(uint32_t) ? "s" : "", text_of_ranks(&ranks).text);
    buffer_free(&ranks);
    return text;
}

/* A death costs all that `dead` did since its last checkpoint, as far back as the trace goes. */
static struct finding begin_failure(const struct final_state *state, const struct stand *named,
                                    const struct rank_steps *dead)
{
    struct finding finding = begin(state, named, OUTCOME_FAILED);

    finding.cause = CAUSE_DIED;
    finding.cost_ns = MAX(finding.cost_ns, dead->last_ns - MAX(dead->saved_ns, dead->first_ns));
    finding.headline = verdict_printf(state->verdict, "in step %" PRIu64, finding.first_step);
    write_who(state, named, &finding);
    return finding;
}

void explain_death(const struct final_state *state, const struct stand *dead)
{
    const struct rank_steps *rank = dead->rank;
    const activity_t *worker = &rank->worker_exit;
    struct finding finding = begin_failure(state, dead, rank);
    bool ran_out = rank->exit.oom_killed;
    struct verdict_text text;

    if (verdict_text_open(&text, state->verdict)) {
        fprintf(text.out, "pid %u ", rank->trainer.pid);
        write_exit(&rank->exit, text.out);
        if (!rank->exit.signal && worker->signal &&
            worker->end_ns >= rank->tail.start_ns - 5 * SECOND_NS) {
            fprintf(text.out, ", after its worker %s, pid %u, ", rank->worker_comm, worker->pid);
            write_exit(worker, text.out);
            finding.culprit_pid = finding.culprit_tid = worker->pid;
            memcpy(finding.culprit_comm, rank->worker_comm, sizeof(finding.culprit_comm));
            ran_out |= worker->oom_killed;
        }
        finding.evidence = verdict_text_close(&text);
    }
    finding.ruled_out = finding.hits_every_rank ? NULL : followers_of(state, dead);
    if (ran_out)
        finding.advice =
            "raise its memory limit, or use fewer loader workers; dmesg has the kernel's report";
    else if (rank->exit.kind && !rank_steps_has_died(rank))
        finding.advice =
            "make every rank take the same number of steps; this one may have had less data";
    verdict_add(state->verdict, &finding);
}

/* Idle workers wait on a pipe, and busy ones for a CPU. Neither is stuck. */
static bool is_stuck_wait(const activity_t *wait)
{
    return wait->on_lock || wait->state == RANKSCOPE_BLOCKED || wait->state == RANKSCOPE_IO ||
           wait->state == RANKSCOPE_STOPPED;
}

static const struct contributor *find_stuck_worker(const struct final_state *state,
                                                   const struct stand *stand)
{
    const struct rank_steps *rank = stand->rank;
    int64_t wait_ns = progress_long_wait_ns(state, rank);
    int64_t stuck_ns = wait_ns ? wait_ns : stand->still_ns;
    const struct contributor *found = NULL;
    int most = 0;

    TABLE_EACH(contributor, thread, &rank->threads) {
        const activity_t *wait = &thread->wait;
        bool is_waiting = wait->end_ns >= rank->began_ns + stand->still_ns - stuck_ns / 2 &&
                          2 * (wait->end_ns - wait->start_ns) >= stuck_ns;
        int score = thread->has_open_range;

        if (is_waiting && is_stuck_wait(wait))
            score += wait->state == RANKSCOPE_STOPPED ? 4 : 2;
        if (thread->is_own && thread->tid == thread->pid && thread->pid != rank->trainer.pid &&
            score > most) {
            most = score;
            found = thread;
        }
    }
    return found;
}

static void write_stuck_worker(const struct stand *stand, const struct contributor *worker,
                               struct finding *finding, FILE *out)
{
    const activity_t *wait = worker ? &worker->wait : NULL;
    const char *state = "is still loading";

    if (!worker)
        return;
    if (wait->end_ns > stand->rank->began_ns && is_stuck_wait(wait)) {
        finding->cause = wait->state == RANKSCOPE_IO ? CAUSE_IO_WAIT : CAUSE_BLOCKED;
        state = wait->state == RANKSCOPE_IO ? "waits for I/O" : "is blocked on a lock";
        if (wait->state == RANKSCOPE_STOPPED) {
            finding->cause = CAUSE_STOPPED;
            state = "is stopped";
        }
    }
    finding_blame(finding, worker);
    fprintf(out, "; %s, %s", text_of_contributor(stand->rank, worker).text, state);
    source_print_stack(worker, out);
}

static void write_state(const struct final_state *state, const struct stand *stand,
                        struct finding *finding, FILE *out)
{
    const struct rank_steps *rank = stand->rank;
    const struct step_row *tail = &rank->tail;
    const struct contributor *thread = rank_steps_thread(rank, rank->tid);
    struct inquiry inquiry = {.rank = rank,
                              .rows = &tail,
                              .row_count = 1,
                              .share = stand->is_stopped ? SHARE_STOPPED : stand->doing,
                              .after_ns = progress_recent_after_ns(state, rank)};

    inquiry.excess_ns = MAX(tail->shares[inquiry.share], 1);
    finding->cause = share_words[inquiry.share].cause;
    if (inquiry.share == SHARE_PEERS) {
        finding->cause = CAUSE_BLOCKED;
        fprintf(out, "waited %s in another collective", TIME(inquiry.excess_ns));
        if (stand->waits_in)
            fprintf(out, ", %s %" PRIu64 " of \"%s\"", stand->waits_in->current.call.name,
                    stand->waits_in->current.seq, (const char *)table_key(stand->waits_in));
        finding->advice = "make every rank call the same collectives in the same order";
    } else {
        fprintf(out, "%s %s %s", share_words[inquiry.share].verb, TIME(inquiry.excess_ns),
                share_words[inquiry.share].rest);
    }
    source_print_stack(thread, out);
    if (thread && thread->native_stack && thread->wait.state != RANKSCOPE_SLEEPING &&
        !stand->is_stopped)
        fprintf(out, ", in the kernel's %s", thread->native_stack);
    state->verdict->is_out_of_memory |= !source_find(&inquiry, finding, out);
    if (finding->cause == CAUSE_DATALOADER ||
        (finding->cause == CAUSE_BLOCKED && inquiry.share != SHARE_PEERS))
        write_stuck_worker(stand, find_stuck_worker(state, stand), finding, out);
}

static void write_kernel(const struct stand *stand, struct finding *finding, FILE *out)
{
    const struct running_kernel *kernel = &stand->rank->running_kernel;

    finding->cause = CAUSE_SLOW_DEVICE;
    fprintf(out, "its kernel %s has run for %s and not ended, on device %u, stream %u",
            kernel->name, TIME(kernel->until_ns - kernel->since_ns), kernel->device_id,
            kernel->stream_id);
    finding->advice = "check that device's health and error log, and then the kernel's inputs";
}

static bool any_has_ended(const struct final_state *state)
{
    for (size_t r = 0; r < state->count; r++)
        if (state->stands[r].has_ended)
            return true;
    return false;
}

void explain_hang(const struct final_state *state, const struct stand *guilty)
{
    struct finding finding = begin(state, guilty, OUTCOME_HUNG);
    struct verdict_text text;

    /* It is still getting through ranges, and may yet arrive. */
    if (guilty && !guilty->has_ended && !guilty->is_stopped && !guilty->is_in_kernel &&
        finding.cost_ns < state->pause_limit_ns &&
        guilty->still_ns < MIN(state->limit_ns, finding.cost_ns) / 4)
        finding.outcome = OUTCOME_SLOW;
    finding.headline =
        verdict_printf(state->verdict, "for %s%s in step %" PRIu64, TIME(finding.cost_ns),
                       finding.outcome == OUTCOME_SLOW ? " so far" : "", finding.first_step);
    write_who(state, guilty, &finding);
    /* Any of them may only be waiting for another, in something that is not marked. */
    if (finding.hits_every_rank) {
        finding.rank = NULL;
        finding.who = "every rank alike";
    }
    if (!guilty && state->count == state->job->world_size) {
        finding.cause = CAUSE_SLOW_COMMUNICATION;
        finding.evidence = "every rank has entered a collective, and none has come out";
    } else if (!guilty) {
        finding.evidence =
            verdict_printf(state->verdict,
                           "all wait in a collective, for the network or for one of the "
                           "%zu missing rank(s), which may only be saving or evaluating",
                           state->job->world_size - state->count);
        finding.may_be_remote_pause =
            finding.cost_ns < state->pause_limit_ns && !any_has_ended(state);
        finding.advice = ADVICE_FOR_ABSENT_RANKS;
    } else if (verdict_text_open(&text, state->verdict)) {
        if (guilty->is_in_kernel && !guilty->is_stopped)
            write_kernel(guilty, &finding, text.out);
        else
            write_state(state, guilty, &finding, text.out);
        if (guilty->rank->exit.kind) {
            fputs("; then it ", text.out);
            write_exit(&guilty->rank->exit, text.out);
        }
        finding.evidence = verdict_text_close(&text);
    }
    if (guilty && finding.cause == CAUSE_BLOCKED && !finding.advice &&
        strstr(finding.evidence ? finding.evidence : "", ", at "))
        finding.advice =
            "look at that line; a lock that was held at a fork stays held in the child";
    finding.ruled_out = finding.hits_every_rank ? NULL : followers_of(state, guilty);
    verdict_add(state->verdict, &finding);
}

void explain_timeout(const struct final_state *state, const struct stand *busy,
                     const struct stand *dead)
{
    struct finding finding = begin_failure(state, busy, dead->rank);

    finding.evidence = verdict_printf(
        state->verdict, "it was not stuck but %s, and rank %u failed after waiting %s for it",
        text_of_progress(busy).text, dead->rank->trainer.rank,
        TIME(dead->waits_in->current.end_ns - dead->waits_in->current.start_ns));
    finding.ruled_out = followers_of(state, busy);
    finding.advice = "raise the process group's time-out, or share that work among the ranks";
    verdict_add(state->verdict, &finding);
}

void explain_overdue(const struct final_state *state)
{
    const struct stand *busy = state->busy;

    if (busy)
        verdict_note(
            state->verdict, state->job, "the step in progress is overdue, at %s: rank %u is %s",
            TIME(busy->rank->tail.wall_ns), busy->rank->trainer.rank, text_of_progress(busy).text);
    else
        verdict_note(state->verdict, state->job,
                     "the step in progress is overdue: it may be a long one, or a hang");
}
