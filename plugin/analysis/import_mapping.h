/*
 * Kineto's traces in a catalog. Each is converted once, on its own. Who it belongs to depends on
 * the other inputs, so that is laid over its records as they are read.
 */
#pragma once

#include "plugin/analysis/catalog.h"
#include "plugin/import/kineto/kineto.h"

/* What our own trace has of a trainer. */
struct own_trace {
    int64_t first_ns, last_ns;
    bool has_steps, has_collectives, has_loader;
    /* The kernel's events around Kineto's window. */
    int64_t scheduler_since_ns, memory_since_ns, covered_until_ns;
};

struct overlay {
    const char *path;
    struct kineto_process *process; /* borrowed from the catalog's files */
    struct catalog_shard *shard;
    bool is_joined; /* to a trainer of our own traces */
    uint64_t step_offset;
    struct own_trace own;
};

/* Converts one file. Call it after our own traces have been read. */
int overlays_add(struct catalog *catalog, const struct kineto_options *options, error_text *error);
/* After the last file: gives each process its trainer, and the trainer its chunks. */
int overlays_place(struct catalog *catalog, const struct analysis_listener *listener,
                   error_text *error);
void overlays_free(struct catalog *catalog);

/* NULL for a trace of our own format. */
static inline const struct overlay *overlay_of(const struct catalog *catalog, uint32_t trace)
{
    size_t after = BUFFER_COUNT(&catalog->paths, char *) - trace;
    size_t count = BUFFER_COUNT(&catalog->overlays, struct overlay);

    return after <= count ? (const struct overlay *)catalog->overlays.data + (count - after) : NULL;
}

/* False for a record that our own trace has too. */
bool overlay_apply(const struct overlay *overlay, struct rankscope_trainer *trainer,
                   activity_t *record);
