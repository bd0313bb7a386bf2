/* Decodes the host's reports: emits its calls, and stores what is needed to name device tasks. */
#pragma once

#include "decoders/ascend/collectives.h"
#include "decoders/ascend/markers.h"
#include "decoders/ascend/track_matcher.h"

#define LEVEL_RUNTIME 5000
#define TYPE_CACHE_SLOTS 256

/* The dictionary's entry for a report's level (its software layer) and type. */
struct cached_type {
    uint64_t key, dictionary_version;
    const char *name; /* NULL if nothing names it */
    bool is_kernel;
    char label[24]; /* for a call that has no name */
};

struct host_reports {
    struct output output;
    const struct rankscope_clock *clock;
    struct dictionary dictionary;
    struct track_matcher tracks;
    struct report_index ops[2]; /* operator types by thread; aging and unaging */
    struct collectives collectives;
    struct markers markers;
    struct table open_events;
    bool expanded_ids; /* how the STARS log packs stream and task ids */
    activity_t call;   /* reused, because zeroing a record costs more than filling it */
    struct cached_type types[TYPE_CACHE_SLOTS];
};

/* `host` must be all zeros. Neither it nor `clock` may move. */
void host_reports_init(struct host_reports *host, const struct rankscope_clock *clock,
                       struct output output);
/* A negative errno means that one record was lost: this one, or an older one that it evicted. */
int host_reports_add(struct host_reports *host, uint32_t channel, const uint8_t *record);
/* Valid until the next call. */
const struct cached_type *host_reports_type(struct host_reports *host, unsigned level,
                                            uint32_t type);
/* Emits all that is held. */
void host_reports_finish(struct host_reports *host);
void host_reports_free(struct host_reports *host);
