/* What the built-in tools share: JSON lines, the cells of tables, and sums of snapshots. */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/json.h"
#include "proto/util/text.h"

#include <rankscope/tool.h>

#define CLOCK_HEADING "FROM (UTC)"
#define CLOCK_COLUMN "%-26s"

/* These two functions open a JSON line, for the caller to fill and close. `shard` may be NULL. */
void tool_json_begin(FILE *out, const char *tool, const struct rankscope_shard *shard);
void tool_json_begin_interval(FILE *out, const char *tool,
                              const struct rankscope_interval *interval);

/* "12.5%", or "-" for none at all. */
struct short_text text_of_share(uint64_t part, uint64_t whole);
/* "12.5 ms", or "-" for none at all. */
struct short_text text_of_time(uint64_t ns);
/* The UTC date and time of an interval's start, with as many decimals as its length needs. */
struct short_text text_of_interval(const struct rankscope_interval *interval);

/* Adds member by member. The structs hold only uint64_t counters. */
static inline void counters_add(void *total, const void *more, size_t size)
{
    for (size_t i = 0; i < size / sizeof(uint64_t); i++)
        ((uint64_t *)total)[i] += ((const uint64_t *)more)[i];
}
/* One line of folded stacks, whose text must be printable. */
void tool_print_folded(const struct rankscope_shard *shard, const char *tool, const char *stack,
                       uint64_t total_ns);
