/* Stores a rank's final state as one message for the verdict, and in part as columns for SQL. */
#include "plugin/clickhouse/standstill_columns.h"

#include "plugin/verdict/steps/codec.h"
#include "plugin/verdict/support.h"

enum {
    COLLECTIVE_IS_OPEN = 1,
    COLLECTIVE_IS_ASYNC = 2,
    COLLECTIVE_IS_UNNUMBERED = 4,
    COLLECTIVE_IS_LAST = 8,
};

void standstill_describe(struct codec *codec, struct flat_standstill *state)
{
    CODEC_TEXT(codec, "state", state->name);
    CODEC_NUMBER(codec, "began_ns", state->began_ns);
    CODEC_NUMBER(codec, "saved_ns", state->saved_ns);
    CODEC_NUMBER(codec, "exit_ns", state->exit_ns);
    CODEC_NUMBER(codec, "exit_status", state->status);
    CODEC_NUMBER(codec, "exit_signal", state->signal);
    CODEC_NUMBER(codec, "oom_killed", state->oom_killed);
    CODEC_TEXT(codec, "kernel", state->kernel.name);
    CODEC_NUMBER(codec, "kernel_since_ns", state->kernel.since_ns);
    CODEC_NUMBER(codec, "kernel_until_ns", state->kernel.until_ns);
    CODEC_NUMBER(codec, "kernel_device", state->kernel.device_id);
    CODEC_NUMBER(codec, "kernel_stream", state->kernel.stream_id);
    CODEC_ARRAY(codec, "communicators", state->count, state->groups, CODEC_TEXT, comm_name);
    CODEC_ARRAY(codec, "collective_names", state->count, state->groups, CODEC_TEXT,
                current.call.name);
    CODEC_ARRAY(codec, "collective_seqs", state->count, state->groups, CODEC_NUMBER, current.seq);
    CODEC_ARRAY(codec, "collective_last_seqs", state->count, state->groups, CODEC_NUMBER, last_seq);
    CODEC_ARRAY(codec, "collective_since_ns", state->count, state->groups, CODEC_NUMBER,
                current.start_ns);
    CODEC_ARRAY(codec, "collective_until_ns", state->count, state->groups, CODEC_NUMBER,
                current.end_ns);
    CODEC_ARRAY(codec, "collective_flags", state->count, state->groups, CODEC_NUMBER, flags);
    /* As a String, it would make `SELECT *` print bytes that are not text. */
    CODEC_VIEW(codec, "final_state", state->message);
}

static void keep_communicator(struct flat_standstill *state, const struct communicator *group,
                              bool is_last)
{
    struct flat_communicator *place = &state->groups[state->count];

    if (state->count == MAX_LISTED_COMMUNICATORS) {
        place = state->groups;
        for (size_t i = 1; i < MAX_LISTED_COMMUNICATORS; i++)
            if (state->groups[i].current.end_ns < place->current.end_ns)
                place = &state->groups[i];
        if (place->current.end_ns >= group->current.end_ns)
            return;
    }
    state->count += state->count < MAX_LISTED_COMMUNICATORS;
    place->last_seq = group->last_seq;
    place->current = group->current;
    place->flags =
        (uint8_t)(group->current.is_open * COLLECTIVE_IS_OPEN |
                  group->current.is_async * COLLECTIVE_IS_ASYNC |
                  group->is_unnumbered * COLLECTIVE_IS_UNNUMBERED | is_last * COLLECTIVE_IS_LAST);
    text_repair(place->comm_name, sizeof(place->comm_name), communicator_name(group));
}

/* Ranks in a rare state are the ones to look at. */
static const char *state_of(const struct rank_steps *rank)
{
    enum share most = SHARE_UNSEEN;

    if (rank->exit.kind)
        return rank_steps_has_died(rank) ? "died" : "exited";
    for (enum share share = 0; share < SHARE_COUNT; share++)
        most = rank->tail.shares[share] > rank->tail.shares[most] ? share : most;
    if (rank->running_kernel.since_ns && most != SHARE_STOPPED)
        return "kernel";
    if (most == SHARE_PEERS)
        return "collective";
    return most == SHARE_WORK ? "running" : cause_table[share_words[most].cause].name;
}

/* Stacks and messages stay on the node, and the groups' members have a column, where they take less
 * room. */
static bool encode_final_state(const struct rank_steps *rank, struct buffer *message)
{
    struct rank_steps *copy = rank_steps_new(&rank->trainer);
    bool ok = copy && rank_steps_copy_final_state(copy, rank, false);

    if (ok) {
        TABLE_EACH(communicator, group, &copy->communicators)
            group->member_count = 0;
        ok = rank_steps_encode(copy, 0, 0, true, message);
    }
    rank_steps_free(copy);
    return ok;
}

bool standstill_flatten(struct flat_standstill *state, const struct rank_steps *rank,
                        struct buffer *message)
{
    *state = (struct flat_standstill){
        .began_ns = rank->began_ns,
        .saved_ns = rank->saved_ns,
        .exit_ns = rank->exit.end_ns,
        .status = rank->exit.status,
        .signal = rank->exit.signal,
        .oom_killed = rank->exit.oom_killed,
        .kernel = rank->running_kernel,
    };
    snprintf(state->name, sizeof(state->name), "%s", state_of(rank));
    TABLE_EACH(communicator, group, &rank->communicators)
        if (group->is_used)
            keep_communicator(state, group, group == rank->last_communicator);
    if (!encode_final_state(rank, message))
        return false;
    state->message = (struct view){message->data, message->size};
    return true;
}

static bool is_sane(const struct flat_standstill *state)
{
    const int64_t times[] = {state->began_ns, state->saved_ns, state->exit_ns,
                             state->kernel.since_ns, state->kernel.until_ns};
    bool sane = true;

    for (size_t i = 0; i < COUNT_OF(times); i++)
        sane &= is_time(times[i]);
    for (size_t i = 0; i < state->count; i++)
        sane &=
            is_time(state->groups[i].current.start_ns) && is_time(state->groups[i].current.end_ns);
    return sane;
}

bool standstill_restore_columns(struct rank_steps *rank, const struct flat_standstill *state)
{
    bool ok = is_sane(state);

    rank->began_ns = state->began_ns;
    rank->saved_ns = state->saved_ns;
    rank->running_kernel = state->kernel;
    rank->exit = (activity_t){.kind = state->exit_ns ? RANKSCOPE_EXIT : 0,
                              .end_ns = state->exit_ns,
                              .status = state->status,
                              .signal = state->signal,
                              .oom_killed = state->oom_killed};
    for (const struct flat_communicator *flat = state->groups; flat < state->groups + state->count;
         flat++) {
        struct communicator group = {.last_seq = flat->last_seq,
                                     .current = flat->current,
                                     .is_unnumbered = flat->flags & COLLECTIVE_IS_UNNUMBERED,
                                     .is_used = true};

        group.current.is_open = flat->flags & COLLECTIVE_IS_OPEN;
        group.current.is_async = flat->flags & COLLECTIVE_IS_ASYNC;
        ok &= rank_steps_set_communicator(rank, flat->comm_name, &group,
                                          flat->flags & COLLECTIVE_IS_LAST);
    }
    return ok;
}

bool standstill_restore_message(struct rank_steps *rank, const struct flat_standstill *state)
{
    struct rank_steps *decoded;
    bool ok = !rank_steps_decode(&decoded, state->message.data, state->message.size) &&
              !decoded->lacks_final_state && rank_steps_copy_final_state(rank, decoded, false);

    rank_steps_free(decoded);
    return ok;
}
