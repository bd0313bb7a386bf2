/* What a timeline shows, whatever its format: a group for each trainer, slices, and arrows. */
#pragma once

#include "plugin/sinks/rows.h"

struct arrow_start {
    uint64_t arrow; /* its id; 0 is none */
    struct lane lane;
    int64_t at_ns;
};

struct slice {
    const char *title, *category;
    const activity_t *activity; /* NULL for a note, or the end of an arrow */
    uint32_t rank;              /* set only if `activity` is */
    struct lane lane;
    int64_t start_ns, end_ns;
    bool is_collapsed;  /* it is drawn as an instant, though its record has a length */
    uint64_t arrow_out; /* an arrow that may end at a later slice; 0 is none */
    struct arrow_start arrow_in;
};

/* Draws in one format. Arguments are borrowed, and all text is UTF-8. */
struct timeline_ops {
    void (*group)(void *context, uint32_t group, const char *name);
    lane_fn lane;
    void (*slice)(void *context, const struct slice *slice);
    int (*close)(void *context); /* ends the output and frees the context */
};

/* These implement a sink_format with `needs_order`. `context` is closed even if opening fails. */
int timeline_open(const struct sink_setup *setup, const struct timeline_ops *ops, void *context,
                  void **sink);
int timeline_write(void *sink, const struct rankscope_trainer *trainer, const activity_t *activity);
int timeline_note(void *sink, const char *text);
int timeline_close(void *sink);
