/*
 * The rows of a timeline. Viewers need the spans of a track to nest, and drop those that do not, so
 * a row has as many lanes as that takes.
 */
#pragma once

#include "plugin/sinks/sink.h"
#include "proto/util/buffer.h"
#include "proto/util/table.h"

/* The parts of a trainer's group, from the top. */
enum section {
    SECTION_LOSSES,
    SECTION_TRAINING,
    SECTION_COLLECTIVES,
    SECTION_STREAMS,
    SECTION_CORES,
    SECTION_THREADS,
};

struct lane {
    uint32_t group;  /* 1 + the index of its trainer */
    uint32_t number; /* from 1, among all lanes */
    uint32_t place;  /* orders the rows of a group; the lanes of a row share it */
    enum section section;
    bool leads; /* the first lane of the group's training thread */
};

/* Called before a lane's first use. `name` is UTF-8. */
typedef void (*lane_fn)(void *context, const struct lane *lane, const char *name);

/* Set the first three members, and zero the rest. */
struct rows {
    const struct rankscope_trainer *trainers;
    lane_fn on_lane;
    void *context;
    struct table by_key;
    uint32_t lane_count, led_group;
};

/*
 * Finds the lane in which a record nests with those before it, which started no later. Returns 1
 * if so many spans overlap that it fits none: it must then be drawn as an instant.
 */
int rows_place(struct rows *rows, uint32_t group, const activity_t *activity, struct lane *lane);
/* The lane for the wake-ups by an OffCpu's waker, which is looked for in `group`. */
int rows_place_waker(struct rows *rows, uint32_t group, const activity_t *woken, struct lane *lane);
void rows_free(struct rows *rows);

/* Kernels, other tasks, and collectives that no host thread made. */
bool activity_is_on_stream(const activity_t *activity);
