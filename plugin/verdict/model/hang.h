/* The ranks' final state in a trace, which hang.c judges and explain_hang.c describes. */
#pragma once

#include "plugin/verdict/private.h"

/* A trace sees the open steps of one host's living ranks within so long of each other. */
#define SEEN_WITHIN_NS (500 * MS_NS)

/* What shows that a rank in an overdue step is not stuck. The later ones say more. */
enum progress {
    PROGRESS_NONE,
    PROGRESS_RANGES, /* it has lately begun a range or a collective */
    PROGRESS_WORK,   /* its page faults, I/O or kernels keep ending, or its workers' do */
    PROGRESS_PAUSE,  /* it is awake in a checkpoint, or in another rare range */
};

struct stand {
    const struct rank_steps *rank;
    const struct communicator *waits_in; /* NULL if in no collective */
    int64_t still_ns;                    /* since it last began anything */
    enum share doing;                    /* what holds it up: see progress_doing() */
    bool is_behind;                      /* another rank has entered a collective that it has not */
    enum progress progress;
    bool is_stopped, is_asleep, has_ended;
    bool is_in_kernel; /* one that is overdue, while its thread waits or spins */
    bool is_guilty;
};

enum hang {
    NO_HANG,
    MAY_HANG,
    HANGS
};

struct final_state {
    struct verdict *verdict;
    const struct judged_job *job;
    struct stand *stands; /* by rank */
    size_t count;
    const struct stand *waiter; /* the one that has waited longest in a collective, if any has */
    const struct stand *busy;   /* the one with the best sign of progress, if any has one */
    size_t counts[SHARE_COUNT]; /* of the ranks that are doing each */
    size_t in_kernels;
    enum hang hang;
    int64_t limit_ns;       /* a wait that long is a hang */
    int64_t pause_limit_ns; /* after which even a rank that shows progress is hung */
};

/* How far its rank has come. Without numbers, a rank in a collective is ahead of one outside. */
static inline uint64_t communicator_place(const struct communicator *communicator)
{
    return communicator->is_unnumbered ? communicator->current.is_open : communicator->last_seq;
}

/* progress.c. Sets the stand's `is_asleep` and `progress`, from its other members. */
void progress_find(const struct final_state *state, struct stand *stand);
/* How long the wait that it is now in has lasted, or 0 if that is under half of the hang limit. */
int64_t progress_long_wait_ns(const struct final_state *state, const struct rank_steps *rank);
/* What ended by this time does not explain a hang: the start of that wait, or a hang limit ago. */
int64_t progress_recent_after_ns(const struct final_state *state, const struct rank_steps *rank);
/* The long wait that the rank is now in, or else what has taken most time since its last step. */
enum share progress_doing(const struct final_state *state, const struct rank_steps *rank);
/* How long the stop that it is now in has lasted. */
int64_t progress_stopped_ns(const struct rank_steps *rank);
bool progress_is_save(const struct stand *stand);
/* It follows "is" or "was". */
error_text text_of_progress(const struct stand *stand);

/* `guilty` is NULL if all ranks wait alike. */
void explain_hang(const struct final_state *state, const struct stand *guilty);
void explain_death(const struct final_state *state, const struct stand *dead);
/* `dead` gave up its wait for `busy`, which was making progress. */
void explain_timeout(const struct final_state *state, const struct stand *busy,
                     const struct stand *dead);
void explain_overdue(const struct final_state *state);
