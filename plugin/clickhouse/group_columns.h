/* The columns of a row's segments, and of the groups that they are in. */
#pragma once

#include "plugin/clickhouse/codec.h"
#include "plugin/verdict/steps/rank_steps.h"

struct flat_groups {
    size_t group_count, segment_count;
    struct flat_group {
        struct view name, members, description;
    } groups[MAX_SEGMENTS_OF_ROW];
    struct flat_segment {
        struct segment value;
        uint8_t group; /* a place in `groups`, from 1 as in SQL */
    } segments[MAX_SEGMENTS_OF_ROW];
};

void groups_describe(struct codec *codec, struct flat_groups *flat);
/*
 * `flat` and `members` start empty, and the former borrows from the latter and from the rank. The
 * rank's unfinished step also lists its other groups. False when out of memory.
 */
bool groups_flatten(struct flat_groups *flat, const struct rank_steps *rank,
                    const struct step_row *row, struct buffer *members);
/* Of `prefix` and of the segments' channels. Rows with the same one can be summed by element. */
uint32_t groups_checksum(const struct flat_groups *flat, struct view prefix);

bool groups_are_sane(const struct flat_groups *flat);
/* These two take sane columns, and return false when out of memory. */
bool groups_restore_segments(struct flat_groups *flat, struct rank_steps *rank,
                             struct step_row *row);
/* Adds the members of those groups that fit in `room`, and takes their number from it. */
bool groups_restore_members(const struct flat_groups *flat, struct rank_steps *rank, size_t *room);
