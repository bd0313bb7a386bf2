/* Puts a mismatch or a deadlock into words: what each side called, and how that came about. */
#include "plugin/verdict/model/hang.h"
#include "plugin/verdict/output/explain_place.h"

#include <inttypes.h>

static void write_call(const struct signature *call, FILE *out)
{
    fputs(call->name, out);
    if (call->count)
        fprintf(out, " of %" PRIu64 " %s", call->count,
                *call->data_type ? call->data_type : "elements");
}

static void write_place(const struct side *side, FILE *out)
{
    const struct operation *operation = side->operation;
    const struct rank_steps *rank = side->first->rank;
    const struct contributor *thread = rank_steps_thread(rank, operation->tid);

    if (!operation->tid)
        return;
    fprintf(out, " (%s%s", operation->phase, *operation->phase ? ", " : "");
    if (operation->tid == rank->tid)
        fprintf(out, "training thread, tid %u", operation->tid);
    else if (thread && (thread->python_name || *thread->comm))
        fprintf(out, "thread %s, tid %u", thread->python_name ? thread->python_name : thread->comm,
                operation->tid);
    else
        fprintf(out, "another thread, tid %u", operation->tid);
    fputc(')', out);
}

void write_sides_stacks(const struct conflict *conflict, FILE *out)
{
    for (const struct side *side = conflict->sides; side < conflict->sides + conflict->side_count;
         side++) {
        /* A stack is of the latest call only. */
        const struct contributor *thread =
            side->operation && side->operation->is_open
                ? rank_steps_thread(side->first->rank, side->operation->tid)
                : NULL;

        if (!thread || !thread->python_stack || side->first->has_ended)
            continue;
        fprintf(out, "; rank %u stands", rank_number(side->first));
        write_standing(thread->python_stack, out);
    }
}

static void write_departure(const struct conflict *conflict, FILE *out)
{
    const struct departure *departure = conflict->departure;

    fprintf(out, "in step %" PRIu64 ", rank %u ", departure->step, rank_number(conflict->odd));
    if (!*departure->made.name) {
        fputs("left out its usual ", out);
        write_call(&departure->usual, out);
        return;
    }
    fputs(*departure->usual.name ? "called " : "called an extra ", out);
    write_call(&departure->made, out);
    if (*departure->usual.name) {
        fputs(" where its earlier steps called ", out);
        write_call(&departure->usual, out);
    }
}

static void write_origin(const struct conflict *conflict, FILE *out)
{
    if (conflict->skipped_backward) {
        fprintf(out, "; in step %" PRIu64 ", rank %u ran a forward pass with no backward",
                conflict->skipped_step, rank_number(conflict->skipped_backward));
    } else if (conflict->left_loop) {
        fprintf(out, "; the loader of rank %u ended in step %" PRIu64 ", and the others' did not",
                rank_number(conflict->left_loop), conflict->left_loop->rank->tail.number);
    } else if (conflict->departure) {
        fputs("; ", out);
        write_departure(conflict, out);
    }
}

static const char *advice_for_calls(const struct conflict *conflict)
{
    const struct side *sides = conflict->sides;

    if (conflict->skipped_backward)
        return "decide on all ranks together whether to skip a batch";
    if (conflict->left_loop)
        return "give every rank the same number of batches, or use DDP's Join";
    if (conflict->group->kind == GROUP_MESSAGES ||
        !strcmp(sides[0].operation->call.name, sides[1].operation->call.name))
        return "give the same size and type on every rank, and make each call on all of them";
    return "make every rank call the same collectives in the same order; look for a condition on "
           "the rank, or an error that took one out of its loop";
}

static void write_calls(const struct conflict *conflict, FILE *out)
{
    fprintf(out, "as operation %" PRIu64 " of ", conflict->sides->operation->seq);
    write_group(conflict->group, out);
    for (size_t i = 0; i < conflict->side_count; i++) {
        const struct side *side = &conflict->sides[i];

        fputs(i ? ", but " : ", ", out);
        write_ranks(&side->ranks, out);
        fputs(" called ", out);
        write_call(&side->operation->call, out);
        write_place(side, out);
    }
}

static const struct side *waiting_side(const struct conflict *conflict)
{
    return &conflict->sides[!conflict->sides[0].operation];
}

static void write_waiting_side(const struct conflict *conflict, FILE *out)
{
    const struct side *side = waiting_side(conflict);

    write_ranks(&side->ranks, out);
    fprintf(out, " entered as operation %" PRIu64 " of ", side->operation->seq);
    write_group(conflict->group, out);
    write_place(side, out);
}

static const char *write_skipped(const struct conflict *conflict, FILE *out)
{
    const struct operation *awaited = waiting_side(conflict)->operation;
    const struct edge *wait = conflict->odd->wait;

    fprintf(out, "rank %u ended %s without the ", rank_number(conflict->odd),
            *awaited->phase ? awaited->phase : "its step");
    write_call(&awaited->call, out);
    fputs(" that ", out);
    write_waiting_side(conflict, out);
    if (wait) {
        fputs("; it went on to ", out);
        write_operation(wait->group, wait->operation, out);
    } else if (conflict->odd->rank->exit.kind) {
        fputs("; then it ", out);
        write_exit(&conflict->odd->rank->exit, out);
    }
    if (strcmp(awaited->phase, "backward") != 0)
        return NULL;
    return "if some parameters get no gradient on this rank, use them all, or set "
           "find_unused_parameters; skip a backward pass only on all ranks together";
}

static void write_shifted(const struct conflict *conflict, FILE *out)
{
    write_departure(conflict, out);
    fputs(", and other ranks did not; the wrong calls were paired from then on, until the ", out);
    write_call(&waiting_side(conflict)->operation->call, out);
    fputs(" that ", out);
    write_waiting_side(conflict, out);
}

static void write_cycle(const struct conflict *conflict, FILE *out)
{
    for (size_t i = 0; i < conflict->side_count; i++) {
        const struct side *side = &conflict->sides[i];
        const struct operation *operation = side->operation;

        fputs(i ? "; " : "", out);
        write_ranks(&side->ranks, out);
        fputs(side->ranks.size > sizeof(uint32_t) ? " wait in " : " waits in ", out);
        if (side->group->kind == GROUP_NEW_GROUP) {
            fprintf(out, "new_group, after %" PRIu64 " earlier call(s) of it", operation->seq);
        } else if (!side->awaited) {
            write_operation(side->group, operation, out);
        } else if (is_message(operation)) {
            fprintf(out, "a %s %s rank %u, in ", operation->call.name,
                    strcasestr(operation->call.name, "send") ? "to" : "from",
                    rank_number(side->awaited));
            write_group(side->group, out);
        } else {
            write_operation(side->group, operation, out);
            fprintf(out, " for rank %u", rank_number(side->awaited));
        }
        if (conflict->kind == CONFLICT_CYCLE && conflict->odd &&
            side->first->rank->tail.number > SEVERAL && !is_as_usual(operation))
            fputs(", unlike in earlier steps", out);
        write_place(side, out);
    }
}

static const char *advice_for_cycle(const struct conflict *conflict)
{
    for (size_t i = 0; i < conflict->side_count; i++)
        if (!is_message(conflict->sides[i].operation))
            return "make every rank call these operations, and in the same order";
    return "reorder one side so that each send meets a receive with its tag, or post both "
           "directions together, as with batch_isend_irecv";
}

void write_conflict(struct hang_finding *found, FILE *out)
{
    const struct conflict *conflict = found->conflict;
    const char **advice = &found->finding.advice;

    switch (conflict->kind) {
    case CONFLICT_CALLS:
        write_calls(conflict, out);
        write_origin(conflict, out);
        *advice = advice_for_calls(conflict);
        break;
    case CONFLICT_SKIPPED:
        *advice = write_skipped(conflict, out);
        break;
    case CONFLICT_SHIFTED:
        write_shifted(conflict, out);
        break;
    case CONFLICT_NEW_GROUP:
        write_cycle(conflict, out);
        *advice = ADVICE_FOR_NEW_GROUP;
        break;
    case CONFLICT_CYCLE:
        write_cycle(conflict, out);
        *advice = advice_for_cycle(conflict);
        break;
    }
    if (conflict->has_more_sides)
        fputs("; and so on", out);
    if (found->conflict_count > 1)
        fprintf(out, "; there are %zu more like it", found->conflict_count - 1);
}
