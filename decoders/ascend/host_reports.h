/* The runtime's reports from the host: calls, the tasks that they submit, and markers. */
#pragma once

#include "decoders/ascend/clock.h"
#include "decoders/ascend/collectives.h"
#include "decoders/ascend/markers.h"
#include "decoders/ascend/v6_streams.h"

#define LEVEL_RUNTIME 5000
#define KNOWN_TYPES 256

/* What the dictionary says about a level and a type. */
struct known_type {
    uint64_t key, names_version;
    const char *name; /* NULL if nothing names it */
    bool is_kernel;
    char label[24]; /* to stand in for the name of a call */
};

struct host_reports {
    struct output output;
    struct rankscope_clock clock;
    struct names names;
    uint64_t names_version; /* the caller raises it whenever `names` may have changed */
    struct launches launches;
    struct task_streams task_streams;
    struct notes ops[2]; /* by thread; aging and unaging */
    struct collectives collectives;
    struct markers markers;
    struct table open_events;
    bool expanded_ids; /* how the STARS log packs stream and task ids */
    activity_t call;   /* the latest; used again, as clearing one costs more than filling it */
    struct known_type types[KNOWN_TYPES];
};

/* `host` is all zeros, and must not move. */
void host_init(struct host_reports *host, activity_sink sink, void *context);
/* Takes a report of one of the host's channels. False if that cost a record. */
bool host_take(struct host_reports *host, uint32_t channel, const uint8_t *record);
/* Valid until the next call. */
const struct known_type *host_type(struct host_reports *host, unsigned level, uint32_t type);
/* Gives out all that is held. */
void host_finish(struct host_reports *host);
void host_free(struct host_reports *host);
