/*
 * Assigns records to the rows of a timeline. Viewers drop the spans of a track that do not nest, so
 * a row has as many tracks, called lanes, as it needs.
 */
#pragma once

#include "plugin/sinks/sink.h"

/* A trainer's rows form a group. These are the group's sections, from top to bottom. */
enum section {
    SECTION_LOSSES,
    SECTION_TRAINING,
    SECTION_COLLECTIVES,
    SECTION_STREAMS,
    SECTION_CORES,
    SECTION_THREADS,
};

struct lane {
    uint32_t group;      /* 1 + the index of its trainer */
    uint32_t number;     /* from 1, among all lanes */
    uint32_t sort_index; /* orders the rows of a group; the lanes of a row share it */
    enum section section;
    bool is_main; /* the first lane of the group's training thread */
};

/* Called before a lane's first use. `name` is UTF-8. */
typedef void (*lane_fn)(void *context, const struct lane *lane, const char *name);

/* Borrows the trainers. NULL when out of memory. */
struct rows *rows_new(const struct rankscope_trainer *trainers, lane_fn on_lane, void *context);
void rows_free(struct rows *rows);
/* Allocates a number for a lane that is in no row, such as the lane of notes. */
uint32_t rows_next_lane_number(struct rows *rows);

/*
 * Finds a lane in which the record nests. Records must come in order of start time. Returns 1 if so
 * many spans overlap that the record fits in no lane: it must then be drawn as an instant.
 */
int rows_find_lane(struct rows *rows, uint32_t group, const activity_t *activity,
                   struct lane *lane);
/* Finds the lane, in `group`, of the thread whose wake-up ended the OffCpu record `woken`. */
int rows_find_waker_lane(struct rows *rows, uint32_t group, const activity_t *woken,
                         struct lane *lane);

/* Device kernels, other device tasks, and collectives that no host thread issued. */
bool activity_is_on_stream(const activity_t *activity);
