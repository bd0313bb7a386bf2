/* Counts the records that a trace file had no room for, so that it can end with their Gaps. */
#pragma once

#include "proto/util/base.h"
#include "proto/util/buffer.h"
#include "proto/util/table.h"

#include <rankscope/client.h>

/* All zeros is an empty one. */
struct unwritten {
    struct table trainers;
    uint64_t records;  /* without the Gaps among them */
    struct buffer end; /* the last page's TraceEnd */
};

int unwritten_add(struct unwritten *unwritten, const struct rankscope_page *page,
                  error_text *error);
/* Appends a chunk with a Gap for each trainer, and the end. False when out of memory. */
bool unwritten_append(const struct unwritten *unwritten, struct buffer *out);
void unwritten_free(struct unwritten *unwritten);
