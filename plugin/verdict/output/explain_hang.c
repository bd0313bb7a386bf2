/* Puts a hang or a death into words: who waits for whom, and what the rank at the root did. */
#include "plugin/verdict/model/hang.h"

#include <inttypes.h>

void write_ranks(const struct buffer *ranks, FILE *out)
{
    const uint32_t *numbers = ranks->data;

    if (BUFFER_COUNT(ranks, uint32_t) == 2)
        fprintf(out, "ranks %u and %u", numbers[0], numbers[1]);
    else
        fprintf(out, "rank%s %s", ranks->size > sizeof(uint32_t) ? "s" : "",
                text_of_ranks(ranks).text);
}

void write_group(const struct group *group, FILE *out)
{
    fprintf(out, "\"%s\"", group->name);
    if (group->declared && *group->declared->description)
        fprintf(out, " (%s)", group->declared->description);
}

void write_operation(const struct group *group, const struct operation *operation, FILE *out)
{
    if (is_setup(group)) {
        fputs(group->name, out);
        return;
    }
    fprintf(out, "%s %" PRIu64, operation->call.name, operation->seq);
    if (*group->name) {
        fputs(" of ", out);
        write_group(group, out);
    }
}

void write_exit(const activity_t *exit, FILE *out)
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

static void write_wait(const struct hang_finding *found, FILE *out)
{
    const struct edge *wait = found->wait;

    write_ranks(&found->entered, out);
    fputs(" entered ", out);
    write_operation(wait->group, wait->operation, out);
    if (wait->to->rank) {
        fprintf(out, ", which waits for rank %u", rank_number(wait->to->rank));
    } else if (found->late.size) {
        fputs(", and ", out);
        write_ranks(&found->late, out);
        fputs(" did not", out);
    }
    if (found->indirect_count)
        fprintf(out, "; %zu rank(s) wait directly, and %zu through them", found->direct_count,
                found->indirect_count);
}

static void write_who(const struct job_state *state, const struct hang_finding *found, FILE *out)
{
    const struct finding *finding = &found->finding;

    if (finding->hits_every_rank)
        fputs(finding->rank || found->conflict ? "every rank" : "every rank alike", out);
    else if (finding->ranks.size > (finding->rank ? sizeof(uint32_t) : 0))
        write_ranks(&finding->ranks, out);
    else if (!finding->rank)
        fputs("none of the ranks here", out);
    if (finding->rank)
        fprintf(out, "%srank %u on %s",
                finding->ranks.size > sizeof(uint32_t) ? "; first of all " : "",
                finding->rank->trainer.rank, finding->rank->trainer.host);
    if (found->wait && (state->count > 1 || found->absent.size)) {
        fputs("; ", out);
        write_wait(found, out);
    }
}

static void write_progress(const struct rank_state *rank, FILE *out)
{
    const struct contribution *range = row_pause(rank->rank, &rank->rank->tail);

    if (rank->progress == PROGRESS_WORK)
        fputs("working, with I/O, page faults, kernels or busy workers", out);
    else if (rank->progress != PROGRESS_PAUSE || !range)
        fputs("still beginning ranges or collectives", out);
    else if (!strcmp(range->contributor->domain, DOMAIN_CHECKPOINT))
        fputs("saving a checkpoint", out);
    else if (!strcmp(range->contributor->domain, DOMAIN_LOADER))
        fputs("going through a loader's batches", out);
    else if (!strcmp(range->contributor->name, "evaluate"))
        fputs("evaluating", out);
    else
        fprintf(out, "busy in \"%s\"", range->contributor->name);
}

static const char *words_for_worker(enum cause cause, const struct place *place)
{
    switch (cause) {
    case CAUSE_STOPPED:
        return "is stopped";
    case CAUSE_IO_WAIT:
        return "waits for I/O";
    case CAUSE_BLOCKED:
        return place->wait_kind && strcmp(place->wait_kind, WAIT_LOCK) != 0
                   ? "is blocked"
                   : "is blocked on a lock";
    default:
        return "is still loading";
    }
}

static void write_stuck(struct hang_finding *found, FILE *out)
{
    const struct rank_steps *rank = found->subject->rank;
    const struct contributor *thread = rank_steps_thread(rank, rank->tid), *worker = found->worker;

    fprintf(out, "%s %s %s", share_words[found->share].verb, TIME(found->share_ns),
            share_words[found->share].rest);
    if (thread && thread->native_stack && thread->wait.state != RANKSCOPE_SLEEPING &&
        !found->subject->is_stopped)
        fprintf(out, ", in the kernel's %s", thread->native_stack);
    source_print(found->subject->rank, &found->source, out);
    if (worker)
        fprintf(out, "; %s, %s", text_of_contributor(rank, worker).text,
                words_for_worker(found->worker_cause, &found->finding.place));
    if (found->wait && found->wait->group->kind == GROUP_NEW_GROUP)
        found->finding.advice = ADVICE_FOR_NEW_GROUP;
    else if (found->wait && found->wait->group->kind == GROUP_INIT)
        found->finding.advice = "see what this rank does before it calls init_process_group";
}

static void write_kernel(struct hang_finding *found, FILE *out)
{
    const struct running_kernel *kernel = &found->subject->rank->running_kernel;

    if (!kernel->is_span)
        fprintf(out, "its kernel %s has run for", kernel->name);
    else if (strcmp(kernel->name, STREAM_OTHER) != 0)
        fprintf(out, "work that it launched in \"%s\" has run for", kernel->name);
    else
        fputs("work that it launched outside any phase has run for", out);
    fprintf(out, " %s and not ended, on device %u, stream %u",
            TIME(kernel->until_ns - kernel->since_ns), kernel->device_id, kernel->stream_id);
    if (kernel->may_be_wait)
        fputs("; it includes collectives that were not timed, so it may be waiting for another",
              out);
    found->finding.advice =
        "check that device's health and error log, and then the kernel's inputs";
}

static void write_death(struct hang_finding *found, FILE *out)
{
    const struct rank_steps *rank = found->subject->rank;
    const activity_t *worker = &rank->worker_exit;
    const struct operation *awaited = found->wait ? found->wait->operation : NULL;
    const struct growth growth = memory_find_growth(rank);

    fprintf(out, "pid %u ", rank->trainer.pid);
    if (found->finding.exception && !rank->exit.kind)
        fputs("has not exited", out);
    else
        write_exit(&rank->exit, out);
    if (found->worker_died) {
        fprintf(out, ", after its worker %s, pid %u, ", rank->worker_comm, worker->pid);
        write_exit(worker, out);
    }
    if (rank->exit.oom_killed && growth.step_bytes) {
        fprintf(out, ", after %s", text_of_growth(growth).text);
        found->finding.advice = ADVICE_FOR_LEAK;
    } else if (rank->exit.oom_killed || (found->worker_died && worker->oom_killed)) {
        found->finding.advice =
            "raise its memory limit, or use fewer loader workers; dmesg has the kernel's report";
    } else if (rank->exit.kind && !rank_steps_has_died(rank)) {
        found->finding.advice =
            awaited && !awaited->usual_steps
                ? "make every rank call that operation before it exits"
                : "make every rank take the same number of steps; this one may have had less data";
    }
}

static void write_timeout(const struct job_state *state, struct hang_finding *found, FILE *out)
{
    fputs("it was not stuck but ", out);
    write_progress(found->subject, out);
    fprintf(out, ", and rank %u failed after waiting %s for it", rank_number(state->waiter),
            TIME(state->waiter->waited_ns));
    found->finding.advice = "the process group's time-out is too short for that: raise it, or "
                            "share that work among the ranks";
}

static void write_transfer(struct hang_finding *found, FILE *out)
{
    if (found->wait->group->kind == GROUP_INIT) {
        fputs("every rank has called init_process_group, and they have not connected", out);
        found->finding.advice = "check that MASTER_ADDR and MASTER_PORT are the same on every "
                                "rank, and that each node can reach the others' interfaces";
    } else if (found->wait->group->kind == GROUP_NEW_GROUP) {
        fputs("every rank has called new_group, and the group has not connected", out);
        found->finding.advice = ADVICE_FOR_NEW_GROUP;
    } else if (is_message(found->wait->operation)) {
        fputs("no rank is late for this message, and it has not arrived", out);
    } else {
        fputs("every member has entered this collective, and it has not ended", out);
        if (strcasestr(found->wait->operation->call.name, "broadcast"))
            found->finding.advice = "check that every member gives the same source rank, and then "
                                    "the links between them";
    }
}

static void write_absent(const struct job_state *state, struct hang_finding *found, FILE *out)
{
    const struct group *group = found->wait->group;

    if (group->kind == GROUP_INIT) {
        write_ranks(&found->absent, out);
        fprintf(out, " of %zu never came, as far as this data shows",
                group->member_count + group->absent_count);
        found->finding.advice = "check the world size, and that each rank was launched; if they "
                                "run on other nodes, ask those too, with --hosts";
        return;
    }
    fputs("they wait for the network, or for ", out);
    write_ranks(&found->absent, out);
    fprintf(out, " of %u, missing from this data, which may only be saving or evaluating",
            state->job->world_size);
    found->finding.advice = ADVICE_FOR_ABSENT_RANKS;
}

/* Its message follows, among the finding's details. */
static void write_exception(const struct hang_finding *found, FILE *out)
{
    const struct rank_steps *rank = found->subject->rank;
    const struct raised *raised = found->finding.exception;

    if (raised == &rank->exception)
        fputs("; it raised ", out);
    else if (raised->pid == rank->trainer.pid)
        fprintf(out, "; its thread %u raised ", raised->tid);
    else
        fprintf(out, "; its worker, pid %u, raised ", raised->pid);
    fputs(raised->type, out);
    if (raised->class == EXCEPTION_NO_SHARED_MEMORY || raised->class == EXCEPTION_NO_DESCRIPTORS)
        fprintf(out, ", out of %s",
                raised->class == EXCEPTION_NO_DESCRIPTORS ? "descriptors" : "shared memory");
}

static void write_evidence(const struct job_state *state, struct hang_finding *found, FILE *out)
{
    switch (found->kind) {
    case HANG_STUCK:
    case HANG_IN_KERNEL:
        (found->kind == HANG_STUCK ? write_stuck : write_kernel)(found, out);
        if (found->subject->rank->exit.kind) {
            fputs("; then it ", out);
            write_exit(&found->subject->rank->exit, out);
        }
        break;
    case HANG_DIED:
        write_death(found, out);
        break;
    case HANG_TIMED_OUT:
        write_timeout(state, found, out);
        break;
    case HANG_CONFLICT:
        write_conflict(found, out);
        break;
    case HANG_TRANSFER:
        write_transfer(found, out);
        break;
    case HANG_ABSENT:
        write_absent(state, found, out);
        break;
    }
    if (found->finding.exception)
        write_exception(found, out);
}

static void write_headline(const struct hang_finding *found, FILE *out)
{
    const struct finding *finding = &found->finding;

    if (finding->outcome != OUTCOME_FAILED)
        fprintf(out, "for %s%s ", TIME(finding->cost_ns),
                finding->outcome == OUTCOME_SLOW ? " so far" : "");
    if (found->wait && found->wait->group->kind == GROUP_INIT)
        fputs("in init_process_group", out);
    else if (found->subject && !found->subject->rank->began_ns && found->finding.place.stack)
        fputs("since it was attached", out);
    else
        fprintf(out, "in step %" PRIu64, finding->first_step);
}

void explain_hang(const struct job_state *state, struct hang_finding *found)
{
    struct finding *finding = &found->finding;
    struct verdict_text text;

    finding->headline = finding->who = finding->evidence = "";
    if (verdict_text_open(&text, state->verdict)) {
        write_headline(found, text.out);
        finding->headline = verdict_text_close(&text);
    }
    if (verdict_text_open(&text, state->verdict)) {
        write_who(state, found, text.out);
        finding->who = verdict_text_close(&text);
    }
    if (verdict_text_open(&text, state->verdict)) {
        write_evidence(state, found, text.out);
        finding->evidence = verdict_text_close(&text);
    }
    if (found->conflict && verdict_text_open(&text, state->verdict)) {
        write_sides_stacks(found->conflict, text.out);
        finding->details = verdict_text_close(&text);
    }
    if (found->followers.size && finding->ranks.size && verdict_text_open(&text, state->verdict)) {
        write_ranks(&found->followers, text.out);
        fputs(", which failed, timed out or got a signal as a result", text.out);
        finding->ruled_out = verdict_text_close(&text);
    }
}

void explain_overdue(const struct job_state *state)
{
    const struct rank_state *busy = state->busy;
    struct verdict_text text;

    if (!verdict_text_open(&text, state->verdict))
        return;
    if (busy) {
        fprintf(text.out, "the step in progress is overdue, at %s: rank %u is ",
                TIME(busy->rank->tail.wall_ns), rank_number(busy));
        write_progress(busy, text.out);
    } else if (state->waiter && state->waiter->wait->group->kind == GROUP_INIT) {
        fprintf(text.out, "the job's start is overdue: rank %u has been in %s for %s",
                rank_number(state->waiter), state->waiter->wait->group->name,
                TIME(state->waiter->waited_ns));
    } else {
        fputs("the step in progress is overdue: it may be a long one, or a hang", text.out);
    }
    verdict_add_note(state->verdict, state->job, verdict_text_close(&text));
}
