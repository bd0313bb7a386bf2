/*
 * One trainer's records in order of start time, however its chunks hold them. At one time, steps
 * come first, and then the longer span. What several traces hold is given once, and what is
 * damaged is given as a Gap.
 */
#pragma once

#include "plugin/analysis/catalog.h"

struct stream;

struct stream_record {
    const struct rankscope_trainer *trainer;
    activity_t activity;
};

/* Adds the size of each chunk that it reaches to `*read_bytes`, atomically, unless that is NULL. */
struct stream *stream_new(const struct catalog *catalog, const struct catalog_shard *shard,
                          uint64_t *read_bytes);
void stream_free(struct stream *stream);
/* Returns 1 with a record that is valid until the next call, or 0 at the end. */
int stream_next(struct stream *stream, struct stream_record *record, error_text *error);
