/*
 * Reads one trainer's records in order of start time; see record_order.h. A record that several
 * traces hold comes once, and damaged records come as a Gap.
 */
#pragma once

#include "plugin/analysis/catalog.h"

struct stream_record {
    const struct rankscope_trainer *trainer;
    activity_t activity;
};

/* Adds each chunk's size to `*read_bytes`, atomically, if given. NULL when out of memory. */
struct stream *stream_new(const struct catalog *catalog, const struct catalog_shard *shard,
                          uint64_t *read_bytes);
void stream_free(struct stream *stream);
/* Returns 1 with a record that is valid until the next call, or 0 at the end. */
int stream_next(struct stream *stream, struct stream_record *record, error_text *error);
