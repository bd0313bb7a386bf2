/* A rank's steps: its records, reduced to a row and a few contributions for each step. */
#pragma once

#include "plugin/analysis/ledger.h"
#include "plugin/verdict/steps/communicators.h"
#include "plugin/verdict/steps/segments.h"
#include "proto/record/holders.h"
#include "proto/util/table.h"

/* The ledger's parts, told apart as finely as causes need. A step's shares add up to its length. */
enum share {
    SHARE_WORK,
    SHARE_UNSEEN,
    SHARE_SLEEP,
    SHARE_LOCK,
    SHARE_IN_API,      /* asleep in a call to the device's runtime */
    SHARE_KERNELS,     /* its device was computing. From here on, each share shows its own cause. */
    SHARE_FOREIGN_CPU, /* waiting for a CPU behind a process that is not the job's */
    SHARE_OWN_CPU,     /* behind the rank's own threads and workers */
    SHARE_JOB_CPU,     /* behind other ranks, or nobody that is known */
    SHARE_THROTTLED,
    SHARE_IRQ,
    SHARE_MINOR_FAULTS,
    SHARE_MAJOR_FAULTS,
    SHARE_SWAP,
    SHARE_RECLAIM,
    SHARE_COMPACTION,
    SHARE_IO,
    SHARE_GC,
    SHARE_GIL,
    SHARE_DATA,
    SHARE_STOPPED,
    SHARE_PEERS,   /* the only one in which the rank holds nobody up */
    SHARE_UNTIMED, /* its device's work or waits for peers, which untimed_waits.c tells apart */
    SHARE_COUNT,
};

/*
 * What a contributor did. A value below SHARE_COUNT means that this other thread had that share, or
 * that the training thread had it while it launched work that seemed to keep its device busy.
 */
enum contribution_type {
    CONTRIBUTION_HELD_CPU = SHARE_COUNT, /* it held the CPU that the training thread waited for */
    CONTRIBUTION_HELD_WORKER,            /* it seemed foreign, and held a worker's CPU */
    CONTRIBUTION_WOKE,                   /* it ended so much of the training thread's sleep */
    CONTRIBUTION_FED,                    /* the same, inside loader waits */
    CONTRIBUTION_RANGE,                  /* the training thread was in it */
    CONTRIBUTION_PHASE, /* the training thread's time in a phase, which has a range's name */
    /* The time that samples with this stack stand for: of the training thread, by phase; */
    CONTRIBUTION_SAMPLE,
    CONTRIBUTION_SAMPLE_OUTSIDE = CONTRIBUTION_SAMPLE + PHASE_BETWEEN, /* or in PHASE_OTHER */
    CONTRIBUTION_SAMPLE_OF_THREAD, /* of the trainer's other threads, */
    CONTRIBUTION_SAMPLE_OF_WORKER, /* and of the main threads of its other processes */
    CONTRIBUTION_TYPE_COUNT,
};

static inline bool contribution_is_sample(unsigned type)
{
    return type >= CONTRIBUTION_SAMPLE;
}

/* The type of the training thread's samples in that phase. */
static inline unsigned sample_type_of_phase(enum phase phase)
{
    return CONTRIBUTION_SAMPLE + MIN(phase, PHASE_BETWEEN);
}

static inline bool contribution_has_name(unsigned type)
{
    return type == CONTRIBUTION_RANGE || type == CONTRIBUTION_PHASE;
}

/* The outermost frame that is kept of a PyTorch loader's worker. */
#define WORKER_LOOP "_worker_loop"

/*
 * A thread, a process (as its main thread), the name of a range, or a site: an abridged stack,
 * together with the kind of thing that it waited on.
 */
struct contributor {
    struct entry entry;
    uint32_t pid, tid;
    char comm[COMM_BYTES];
    const char *name, *domain;         /* of a range, without digits; else NULL */
    bool is_own;                       /* the trainer has records of it */
    const struct rank_steps *job_rank; /* the other rank that it belongs to, while it is judged */
    bool has_open_range;
    int64_t last_ns; /* when the training thread was last in it, or woken by it; 0 if unknown */
    uint32_t steps_seen, votes, usual_count; /* of a range; the last is 0 if most steps lack it */
    uint32_t cpu;                            /* where it last held the training thread up */
    int64_t back_ns;                         /* when its latest span off the CPU ended */
    activity_t wait;    /* its latest long one, without text; of kind 0 if it had none */
    char *native_stack; /* the kernel's, of that wait */
    char *python_stack, *python_name;   /* from its latest Sample */
    int64_t sampled_ns, stack_since_ns; /* when that was, and since when all had that stack */
    const char *site;                   /* its stack; else NULL */
    char wait_kind[8];                  /* of a site or of the latest Sample; empty if it ran */
    char *wait_name, *mount;            /* the latest that are known */

    uint32_t contributions[CONTRIBUTION_TYPE_COUNT]; /* their indexes, in the current step */
};

struct contribution {
    struct contributor *contributor;
    float ns;
    uint16_t type, count;
};

struct step_row {
    uint64_t number;
    int64_t start_ns, wall_ns;
    int64_t parts[PART_COUNT];
    float shares[SHARE_COUNT];
    float arrival_ns;        /* from its start to its last collective's */
    float profiled_ns;       /* of its time, in which a profiler ran */
    uint32_t kernels, calls; /* that the device ran, and that any thread made */
    uint32_t first_contribution, contribution_count;
    uint32_t first_segment, segment_count;
    int64_t hole_ns;         /* of its time, which no trace has */
    int64_t progress_ns;     /* of its time, in which page faults, I/O or kernels kept ending */
    float effort_ns;         /* the time that those took, on all its threads */
    uint64_t resident_bytes; /* of the trainer's process; 0 if it was not read in this step */
    bool is_unsound;         /* it may lack markers or collectives */
    bool has_gap;
    bool follows_dropped; /* the rows before it were thinned out on purpose, which is no hole */
    bool knows_strangers; /* its waits for a CPU have been shared out by who held it */
};

/* The oldest kernel that had not ended. */
struct running_kernel {
    int64_t since_ns, until_ns; /* 0: there is none */
    uint32_t device_id, stream_id, task_id, steps_outlasted;
    char name[96];
    bool is_span;     /* it is known only as the span between two timing events, with that name */
    bool may_be_wait; /* the span also holds waits for peers */
};

/* The values are those of steps.proto. */
enum exception_class {
    EXCEPTION_OWN,
    EXCEPTION_OF_WAIT,   /* a wait for a peer or a batch timed out, or its other end went away */
    EXCEPTION_OF_WORKER, /* it only reports that a loader's worker has failed */
    EXCEPTION_NO_SHARED_MEMORY,
    EXCEPTION_NO_DESCRIPTORS,
};

struct raised {
    int64_t first_ns, last_ns; /* when it was seen; 0: there is none */
    uint32_t pid, tid;
    uint8_t class;                /* enum exception_class */
    bool is_uncaught, is_handled; /* with neither, it was only logged */
    char type[64];
    char *message, *stack; /* either may be NULL */
};

/* The loss has not been finite since this step. */
struct bad_loss {
    int64_t since_ns; /* 0: it is finite */
    uint64_t step;
    bool has_diverged; /* for so long that it will not recover */
};

/* A member of this or of its parts also needs a field in steps.proto and a row in layouts.c. */
struct rank_steps {
    struct rankscope_trainer trainer;    /* owns its text */
    struct buffer steps;                 /* of struct step_row, in order of time */
    struct buffer contributions;         /* of struct contribution */
    struct buffer segments;              /* of struct segment */
    struct table threads, ranges, sites; /* of struct contributor */
    struct buffer facts;
    uint64_t sample_count, torn_count; /* of stacks that were read, and that were dropped */
    struct table communicators;
    uint32_t tid; /* of the training thread */
    uint64_t lost;
    bool lacks_scheduler, lacks_memory;
    bool saw_start; /* the trace holds the trainer's first step */

    int64_t first_ns, last_ns; /* of its records */
    int64_t since_ns;          /* rows that end before this are only a baseline */
    /* What came after its last finished step. */
    bool lacks_final_state; /* nothing is known of it, as in a database while the rank steps on */
    struct step_row tail;
    bool has_open_step;
    enum share wait_share; /* of the training thread's latest long wait */
    int64_t began_ns;      /* when the training thread last began a step, range or collective */
    int64_t progressed_ns; /* when the latest of those faults, I/O waits or kernels ended */
    int64_t counted_ns;    /* when it was last seen to have heavy I/O or busy workers */
    int64_t unwatched_ns;  /* the holes since began_ns, in which it may have begun more */
    int64_t loaded_ns;     /* when the training thread was last in a loader; 0 if unknown */
    int64_t saved_ns;      /* the end of its last checkpoint */
    const struct communicator *last_communicator;
    struct running_kernel running_kernel;
    activity_t exit, worker_exit; /* without text; the latter only if it ended badly */
    char worker_comm[COMM_BYTES];
    struct raised exception, worker_exception; /* the latter of any other thread or process */
    struct bad_loss bad_loss;

    size_t first_new, in_table_count; /* for the publisher: see struct publisher_reader */
    bool has_new_standstill;
};

/* Builds a rank's steps from records in order of start time. */
struct rank_steps_builder;

struct hole {
    int64_t from_ns, to_ns;
};

/* `holes` is of struct hole, in order of time, or NULL. It is borrowed until the end. */
struct rank_steps_builder *rank_steps_builder_new(const struct rankscope_trainer *trainer,
                                                  const struct buffer *holes);
int rank_steps_builder_add(struct rank_steps_builder *builder,
                           const struct rankscope_trainer *trainer, const activity_t *activity);
/* The caller owns the result, and may then only free the builder. NULL when out of memory. */
struct rank_steps *rank_steps_builder_finish(struct rank_steps_builder *builder);
void rank_steps_builder_free(struct rank_steps_builder *builder);

struct rank_steps *rank_steps_new(const struct rankscope_trainer *trainer);
void rank_steps_free(struct rank_steps *rank);
/* These three add what is not there. NULL past the limit of each. */
struct contributor *rank_steps_get_thread(struct rank_steps *rank, uint32_t pid, uint32_t tid,
                                          const char *comm);
struct contributor *rank_steps_get_range(struct rank_steps *rank, const char *domain,
                                         const char *name);
struct contributor *rank_steps_get_site(struct rank_steps *rank, const char *wait_kind,
                                        const char *stack);
/* Copies the contribution and its contributor. Those of one row must be added consecutively. */
bool rank_steps_add_contribution(struct rank_steps *rank, struct step_row *row,
                                 const struct contribution *contribution);
/* The same for a segment. Its communicator becomes the rank's own of that name. */
bool rank_steps_add_segment(struct rank_steps *rank, struct step_row *row,
                            const struct segment *segment, const char *comm_name);
bool rank_steps_copy_rows(struct rank_steps *rank, const struct rank_steps *from, size_t first,
                          size_t end);
/*
 * All that came after its last finished step, but for its threads' stacks. Samples, and the
 * messages and stacks of exceptions, are the job owner's, and are copied only `with_texts`.
 */
bool rank_steps_copy_final_state(struct rank_steps *rank, const struct rank_steps *from,
                                 bool with_texts);
bool rank_steps_copy_exceptions(struct rank_steps *rank, const struct rank_steps *from,
                                bool with_texts);
/* All of it, under another description of its trainer. NULL when out of memory. */
struct rank_steps *rank_steps_copy(const struct rank_steps *from,
                                   const struct rankscope_trainer *trainer);
/* Adds the same trainer's rows that come after the last, and takes what `later` has after those. */
bool rank_steps_join(struct rank_steps *rank, const struct rank_steps *later);
size_t rank_steps_count_ended(const struct rank_steps *rank, int64_t by_ns);
void contributor_free_stacks(struct contributor *thread);
/* Replaces `*place` with a copy, unless `text` is NULL. False when out of memory. */
bool text_replace(char **place, const char *text);
void raised_free(struct raised *raised);

struct fact {
    const char *name, *text;
};

/* Moves to the next fact, or from all zeros to the first. False after the last. */
bool rank_steps_next_fact(const struct rank_steps *rank, struct fact *fact);
/* NULL if it has none of that name. */
const char *rank_steps_fact(const struct rank_steps *rank, const char *name);
bool rank_steps_set_fact(struct rank_steps *rank, const char *name, const char *text);

static inline size_t rank_steps_count(const struct rank_steps *rank)
{
    return BUFFER_COUNT(&rank->steps, struct step_row);
}

static inline struct step_row *rank_steps_at(const struct rank_steps *rank, size_t index)
{
    return (struct step_row *)rank->steps.data + index;
}

/* The first of the row's `segment_count`. */
static inline const struct segment *row_segments(const struct rank_steps *rank,
                                                 const struct step_row *row)
{
    return row->segment_count ? (const struct segment *)rank->segments.data + row->first_segment
                              : NULL;
}

static inline int64_t rank_steps_end_ns(const struct rank_steps *rank)
{
    return rank->tail.start_ns + rank->tail.wall_ns;
}

/* While the training thread sleeps, the I/O and faults of a logger or a poll are no progress. */
static inline bool row_shows_effort(const struct step_row *row, double during_ns)
{
    return row->effort_ns >= during_ns / 10;
}

static inline bool row_is_unwatched(const struct step_row *row)
{
    return row->shares[SHARE_UNTIMED] > 0 && !row->shares[SHARE_KERNELS];
}

static inline bool rank_steps_has_died(const struct rank_steps *rank)
{
    return rank->exit.signal || rank->exit.status;
}

static inline struct contributor *rank_steps_thread(const struct rank_steps *rank, uint32_t tid)
{
    return table_find(&rank->threads, &tid, sizeof(tid));
}

/* Visits each contribution of a row as `const struct contribution *name`. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared. */
#define EACH_CONTRIBUTION(name, rank, row)                                                         \
    for (const struct contribution *                                                               \
             name = (row)->contribution_count                                                      \
                        ? (const struct contribution *)(rank)->contributions.data +                \
                              (row)->first_contribution                                            \
                        : NULL,                                                                    \
            *name##_end = name ? name + (row)->contribution_count : NULL;                          \
         name != name##_end; name++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Moves up to `ns` from one share to another, and returns how much that was. */
static inline float share_move(struct step_row *row, enum share from, enum share to, double ns)
{
    float moved = (float)MAX(0, MIN(ns, row->shares[from]));

    row->shares[from] -= moved;
    row->shares[to] += moved;
    return moved;
}
