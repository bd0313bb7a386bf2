/* Finds the line of a hang or a death, and the exception that came before all else. */
#include "plugin/verdict/model/hang.h"
#include "plugin/verdict/model/profile.h"

static bool has_begun_phase_since(const struct rank_steps *rank, int64_t ns)
{
    TABLE_EACH(contributor, range, &rank->ranges)
        if (range->last_ns > ns && !strcmp(range->domain, DOMAIN_PHASE))
            return true;
    return false;
}

/* The exception after which the rank did not go on, or NULL. */
static const struct raised *find_final(const struct rank_steps *rank)
{
    const struct raised *raised = &rank->exception;
    bool is_recent = raised->last_ns >= rank_steps_end_ns(rank) - EXCEPTION_NS;

    if (!raised->first_ns || raised->first_ns < rank->tail.start_ns ||
        (rank->exit.kind && !rank_steps_has_died(rank)))
        return NULL;
    if (raised->is_uncaught)
        return raised;
    if (has_begun_phase_since(rank, raised->last_ns))
        return NULL;
    /* Only samples show that clean-up code is still running. */
    if (raised->is_handled)
        return is_recent || !rank->sample_count ? raised : NULL;
    return is_recent && rank->exit.status ? raised : NULL;
}

/* A loader has some batches ready, so the trainer goes on for a while after its worker has failed.
 */
static const struct raised *find_workers(const struct rank_steps *rank)
{
    const struct raised *raised = &rank->worker_exception;
    size_t count = rank_steps_count(rank);

    if (!raised->first_ns || raised->class == EXCEPTION_OF_WAIT)
        return NULL;
    if (count > PREFETCHED_STEPS &&
        raised->last_ns < rank_steps_at(rank, count - PREFETCHED_STEPS)->start_ns)
        return NULL;
    return raised;
}

/* How far into its step it was raised, which compares across hosts. */
static int64_t time_in_step_ns(const struct rank_steps *rank, int64_t ns)
{
    return ns - rank->tail.start_ns;
}

static bool came_before(const struct rank_steps *a, int64_t a_ns, const struct rank_steps *b,
                        int64_t b_ns)
{
    if (!strcmp(a->trainer.host, b->trainer.host))
        return a_ns <= b_ns;
    if (a->tail.number != b->tail.number)
        return a->tail.number < b->tail.number;
    return time_in_step_ns(a, a_ns) <= time_in_step_ns(b, b_ns);
}

static const struct raised *find_failure(const struct rank_steps *rank)
{
    const struct raised *raised = find_final(rank);

    return raised && raised->class != EXCEPTION_OF_WAIT ? raised : NULL;
}

/* Whether another rank had died, or given up a wait, before that. */
static bool follows_another(const struct job_state *state, const struct rank_steps *first)
{
    EACH_RANK(other, state) {
        const struct rank_steps *rank = other->rank;
        const struct raised *raised = find_final(rank);

        if (rank == first || find_failure(rank) || (!raised && !rank_steps_has_died(rank)))
            continue;
        if (!came_before(first, first->exception.first_ns, rank,
                         raised ? raised->first_ns : rank->exit.end_ns))
            return true;
    }
    return false;
}

bool exceptions_find_roots(struct job_state *state, struct buffer *roots)
{
    const struct rank_steps *first = NULL;

    EACH_RANK(rank, state)
        if (find_failure(rank->rank) &&
            (!first || !came_before(first, first->exception.first_ns, rank->rank,
                                    rank->rank->exception.first_ns)))
            first = rank->rank;
    if (!first || follows_another(state, first))
        return false;
    /* A backend raises errors of its own at a mismatch. Clean-up code is what makes one. */
    if (state->conflicts.size && !first->exception.is_handled)
        return false;
    if (!first->exception.is_uncaught && !state->first_dead && state->hang != HANGS)
        return false;
    EACH_RANK(rank, state) {
        const struct raised *raised = find_failure(rank->rank);

        if (rank->rank == first)
            state->first_raised = rank;
        if (raised && !strcmp(raised->type, first->exception.type) &&
            rank->rank->tail.number == first->tail.number)
            verdict_append(state->verdict, roots, &rank, sizeof(void *));
    }
    return true;
}

static void take_exception(struct finding *finding, const struct raised *raised,
                           const struct rank_steps *rank)
{
    const struct raised *workers = find_workers(rank);
    struct stack_frame frame;

    finding->exception = raised;
    if (raised->class != EXCEPTION_OWN && raised->class != EXCEPTION_OF_WAIT && workers)
        finding->exception = workers;
    finding->place = (struct place){.stack = finding->exception->stack,
                                    .is_in_worker = finding->exception != &rank->exception};
    if (stack_find_own(finding->place.stack, &frame))
        return;
    const struct contributor *thread = rank_steps_thread(rank, rank->tid);
    if (finding->exception != raised && raised->stack)
        finding->place.stack = raised->stack;
    else if (raised == workers && thread && thread->python_stack)
        finding->place.stack = thread->python_stack;
}

/* A rank that has ended was last sampled on its way out, so its longest wait counts. */
static struct place find_thread_standing(const struct rank_steps *rank,
                                         const struct contributor *thread, unsigned types)
{
    const struct contributor *site = NULL;
    struct profile profile = {.types = types};

    /* Sites do not say which process they are of, and a rank may have other children. */
    if (thread && stack_from(thread->python_stack, WORKER_LOOP))
        profile.root = WORKER_LOOP;
    if (rank->exit.kind) {
        profile_add_row(&profile, rank, &rank->tail);
        site = profile_find_excess(&profile, NULL);
        profile_free(&profile);
    }
    if (!site && thread && thread->sampled_ns >= rank->tail.start_ns)
        site = thread;
    return place_of(site);
}

static struct place find_standing(const struct rank_steps *rank)
{
    return find_thread_standing(rank, rank_steps_thread(rank, rank->tid), SAMPLES_OF_TRAINING);
}

static struct place find_stuck(const struct hang_finding *found, const struct rank_steps *rank)
{
    const struct contributor *other = found->worker ? found->worker : found->source.gil_holder;
    struct place place = find_standing(rank), its = {0};
    struct stack_frame frame;

    if (other)
        its = find_thread_standing(rank, other,
                                   SAMPLES_OF(found->worker ? CONTRIBUTION_SAMPLE_OF_WORKER
                                                            : CONTRIBUTION_SAMPLE_OF_THREAD));
    if (!its.stack)
        return place;
    its.is_in_worker = true;
    if (!stack_find_own(its.stack, &frame) && place.stack)
        its.stack = place.stack;
    return its;
}

void hang_find_place(struct hang_finding *found, const struct rank_state *timed)
{
    struct finding *finding = &found->finding;
    const struct rank_steps *rank = timed->rank;
    const struct raised *raised = find_final(rank), *workers = find_workers(rank);
    bool waits_for_worker = found->kind == HANG_STUCK && !found->worker &&
                            (finding->cause == CAUSE_DATALOADER ||
                             (finding->cause == CAUSE_BLOCKED && workers && workers->is_uncaught));

    if (found->kind == HANG_DIED) {
        if (raised)
            take_exception(finding, raised, rank);
    } else if (waits_for_worker && workers) {
        take_exception(finding, workers, rank);
    } else if (found->kind == HANG_STUCK) {
        finding->place = find_stuck(found, rank);
    } else if (found->kind == HANG_TIMED_OUT) {
        finding->place.stack = find_standing(rank).stack;
    } else if (found->kind != HANG_IN_KERNEL) {
        /* The call that it waited in, which the error that ended the wait gives exactly. */
        finding->place.stack = raised && raised->stack ? raised->stack : find_standing(rank).stack;
    }
}
