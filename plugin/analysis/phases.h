/* The phases of a step, and which of them the training thread is in at each instant. */
#pragma once

#include "proto/record/activity.h"

enum phase {
    PHASE_DATALOADER,
    PHASE_FORWARD,
    PHASE_BACKWARD,
    PHASE_OPTIMIZER,
    PHASE_COMMUNICATION,
    PHASE_BETWEEN, /* outside the others, between the optimizer and the next forward pass */
    PHASE_OTHER,
    PHASE_COUNT,
};

/* Rows are stored under these names, so none may ever change. */
extern const char *const phase_names[PHASE_COUNT];

/* The changes of phase that are still of use, in order of time. All zeros is PHASE_OTHER for good.
 */
struct phase_line {
    struct phase_change {
        int64_t ns;
        enum phase phase;
    } changes[32];
    size_t count;
};

/* PHASE_COUNT for a record that is no range of a pass or of an optimizer. */
enum phase phase_of_record(const activity_t *record);
enum phase phase_line_at(const struct phase_line *line, int64_t ns);
/* Forgets what came before `ns`. Returns whether there is then room for another range. */
bool phase_line_make_room(struct phase_line *line, int64_t ns);
/* It needs that room. A range replaces those that it overlaps, so an inner one must come later. */
void phase_line_add(struct phase_line *line, enum phase phase, int64_t from_ns, int64_t to_ns);
/* Adds `share` of the time in that span to the phases that have it. It may be negative. */
void phase_line_divide(const struct phase_line *line, int64_t from_ns, int64_t to_ns, double share,
                       double phases_ns[PHASE_COUNT]);
