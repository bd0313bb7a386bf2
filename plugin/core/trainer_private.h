/* The part of a trainer that only trainer.c and registry.c see. */
#pragma once

#include "plugin/core/registry.h"

struct trainer_private {
    struct trainer trainer;
    unsigned references;
    bool is_discarded;
    uint64_t refused; /* records that the store could not keep, and that no Gap counts yet */
    struct store_log *detail;
    unsigned detail_readers, detail_windows;
    unsigned profilers; /* see trainer_begin_profiling() */
    int64_t profiled_since_ns;
    const char *profiler_name;
    max_align_t states[]; /* each trainer_observer's state for this trainer */
};

static inline struct trainer_private *private_of(const struct trainer *trainer)
{
    return (struct trainer_private *)trainer;
}
