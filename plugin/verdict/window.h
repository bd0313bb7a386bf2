/* The window: the latest steps, which a live verdict is about. Older rows are only a baseline. */
#pragma once

#include "plugin/verdict/steps/rank_steps.h"

struct step_window {
    int64_t last_ns;
    uint32_t min_steps; /* it reaches further back if it would have fewer */
};

/* Of the triggers, the metrics, `top`, and `why` without --last. */
#define DEFAULT_WINDOW ((struct step_window){60 * SECOND_NS, 20})

/* Where the window that ends at `now_ns` begins for the rank. */
static inline int64_t step_window_start_ns(struct step_window window, const struct rank_steps *rank,
                                           int64_t now_ns)
{
    size_t count = rank_steps_count(rank), wanted = MIN(count, window.min_steps);
    int64_t start_ns = MAX(now_ns - window.last_ns, 0);

    return wanted ? MIN(start_ns, rank_steps_at(rank, count - wanted)->start_ns) : start_ns;
}

static inline bool row_is_in_window(const struct rank_steps *rank, const struct step_row *row)
{
    return row->start_ns + row->wall_ns >= rank->since_ns;
}
