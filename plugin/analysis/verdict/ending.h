/* Where each rank stood when the trace ended, for ending.c to judge and last_words.c to tell. */
#pragma once

#include "plugin/analysis/verdict/private.h"

struct stand {
    const struct account *account;
    const struct channel *waits_in; /* NULL if in no collective */
    int64_t still_ns;               /* since it last began anything */
    enum share doing;               /* what it has spent most time on since its last step */
    bool is_behind;                 /* another rank has entered a collective that it has not */
    bool is_stopped, has_ended;
    bool is_in_kernel; /* one that is overdue, while its thread waits or spins */
    bool is_guilty;
};

enum hang {
    NO_HANG,
    MAY_HANG,
    HANGS
};

struct ending {
    const struct judged_job *job;
    struct stand *stands; /* by rank */
    size_t count;
    const struct stand *waiter; /* the one that has waited longest in a collective, if any has */
    size_t counts[SHARE_COUNT]; /* of the ranks that are doing each */
    size_t in_kernels;
    enum hang hang;
    int64_t limit_ns; /* a wait that long is a hang */
};

/* How far its rank has come. Without numbers, a rank inside a collective is ahead of one outside.
 */
static inline uint64_t channel_place(const struct channel *channel)
{
    return channel->is_unnumbered ? channel->is_open : channel->last_seq;
}

/* `guilty` is NULL if all ranks wait alike. */
void ending_tell_hang(struct verdict *verdict, const struct ending *ending,
                      const struct stand *guilty);
void ending_tell_death(struct verdict *verdict, const struct ending *ending,
                       const struct stand *dead);
