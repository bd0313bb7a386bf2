/* How far a rank has come in each communicator, and where it departed from its earlier steps. */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/buffer.h"
#include "proto/util/table.h"

#define MAX_OPERATIONS 8 /* kept for each communicator */
#define MAX_DEPARTURES 4

/* What the members of a communicator must agree on. */
struct signature {
    uint64_t count; /* elements; 0 if unknown */
    char name[48], data_type[16];
};

/* A collective, a send or a receive that the rank entered. Zero is unknown, but for `seq`. */
struct operation {
    struct signature call;
    uint64_t seq, step;
    int64_t start_ns, end_ns;
    uint32_t tid, peer;
    uint32_t period_steps; /* it is not in every step, and has come on time at this interval */
    uint16_t usual_steps;  /* how many earlier steps, up to a limit, had this call at this place */
    bool has_peer, is_open, is_async;
    bool is_early;  /* earlier steps made it only after other calls, which this one has not made */
    char phase[16]; /* the range of the domain "phase" that the training thread was in */
};

/* The first place at which one step's calls differ from those of the steps before it. */
struct departure {
    uint64_t seq, step;
    struct signature made;  /* without a name if the step ended there */
    struct signature usual; /* without a name if earlier steps ended there */
};

struct communicator {
    struct entry entry; /* by the communicator's name */
    uint64_t last_seq;
    struct operation current; /* its oldest that had not ended, or else its latest */
    bool is_unnumbered; /* its numbers count from where recording began, which differs by rank */
    /* False if only a Group record has named it. `last_seq` and `current` are then zero. */
    bool is_used;

    /*
     * The rest may be empty. The communicator owns the arrays, which come from malloc(). For a
     * hang, it is enough that one rank of a group has its members.
     */
    uint32_t job_group; /* its name, as a number, while it is judged */
    uint32_t member_count, operation_count, departure_count;
    uint32_t *members;            /* global ranks, in the group's order */
    struct operation *operations; /* its latest on the host, oldest first */
    struct departure *departures; /* the same */
    char description[64];

    struct usual_calls *usual; /* only while records are added; never copied or stored */
    struct {
        uint64_t begun;          /* 1 + the number of the last timed operation that it has begun */
        struct operation latest; /* the oldest of those that had not ended, or else the latest */
    } on_device;                 /* never stored */
};

/* Where the rank is in its step, while records are added. All zeros is its start. */
struct call_cursor {
    uint32_t calls; /* in all communicators */
    int64_t phase_end_ns;
    char phase[16];
};

struct rank_steps;

/* Adds it if it is not there. NULL past the limit. */
struct communicator *rank_steps_get_communicator(struct rank_steps *rank, const char *name);
/* Copies `original` with its arrays. These two return false when out of memory. */
bool rank_steps_set_communicator(struct rank_steps *rank, const char *name,
                                 const struct communicator *original, bool is_last);
bool rank_steps_copy_communicators(struct rank_steps *rank, const struct rank_steps *from);
void communicators_free(struct table *communicators);
/* Marks as ended the open operations that were last seen before `ns`. */
void communicators_close_before(struct table *communicators, int64_t ns);

/* These take records in order of start time, and return false when out of memory. */
bool communicators_add_operation(struct rank_steps *rank, struct call_cursor *cursor,
                                 const activity_t *record, uint64_t step);
bool communicators_add_group(struct rank_steps *rank, const char *name, const uint32_t *members,
                             uint32_t member_count, const char *description);
void communicators_add_range(struct call_cursor *cursor, const activity_t *record);
bool communicators_end_step(struct rank_steps *rank, struct call_cursor *cursor, uint64_t step);

/* For a timed collective. Returns whether it has ended. */
bool communicator_note_on_device(struct communicator *communicator, const activity_t *record);
/* Forgets the operations that the device has not begun. If it waits, those it is in are open. */
void communicator_follow_device(struct communicator *communicator, bool is_waiting, int64_t now_ns);

/* These three are for a builder that runs while the rank does; see live_builder.h. */
/* Notes the later end of an operation that was added while it was open. */
void communicators_update_operation(struct rank_steps *rank, const activity_t *record);
/* For a copy of `from`. False when out of memory. */
bool communicators_copy_usual(struct rank_steps *rank, const struct rank_steps *from);
size_t communicator_bytes(const struct communicator *communicator);

static inline const char *communicator_name(const struct communicator *communicator)
{
    return table_key(communicator);
}
