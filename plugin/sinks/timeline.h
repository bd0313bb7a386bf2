/* What a timeline shows, whatever its format: a group for each trainer, slices, and arrows. */
#pragma once

#include "plugin/sinks/rows.h"

/* The group and the lane for notes, which belong to no trainer. They exist once there is a note. */
#define NOTES_GROUP 0

/* Where an arrow begins. */
struct origin {
    uint64_t arrow; /* its id; 0 is none */
    struct lane lane;
    int64_t at_ns;
};

struct slice {
    const char *title, *category;
    const activity_t *activity; /* NULL for a note, or the end of an arrow */
    struct lane lane;
    int64_t start_ns, end_ns;
    bool is_cut;        /* it is drawn as an instant, though its record has a length */
    uint64_t arrow_out; /* an arrow that a later slice may take up; 0 is none */
    struct origin arrow_in;
};

/* What the callbacks are given is borrowed, and all text is UTF-8. */
struct painter {
    void (*group)(void *context, uint32_t group, const char *name);
    lane_fn lane;
    void (*slice)(void *context, const struct slice *slice);
};

/* The first member of a sink, which is then the painter's context. */
struct timeline {
    const struct sink_setup *setup;
    const struct painter *painter;
    struct rows rows;
    struct table groups; /* by process */
    struct table calls;  /* the current trainer's latest, by correlation id */
    uint32_t group;
    uint64_t arrow_count;
    struct lane notes;
};

/* Paints the groups. Free the timeline even on failure. */
int timeline_open(struct timeline *timeline, const struct sink_setup *setup,
                  const struct painter *painter);
void timeline_free(struct timeline *timeline);

/* The `write` and `note` of a format that `needs_order`. */
int timeline_write(void *sink, const struct rankscope_trainer *trainer, const activity_t *activity);
int timeline_note(void *sink, const char *text);
