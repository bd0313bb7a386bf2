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

/* `host` must be all zeros. `host` and `clock` must then stay at the same addresses. */
void host_reports_init(struct host_reports *host, const struct rankscope_clock *clock,
                       struct output output);
/* A negative errno means that one record was lost: `record`, or an older record that it evicted. */
int host_reports_add(struct host_reports *host, uint32_t channel, const uint8_t *record);
/* Looks up the name of a level and type. The result is valid until the next lookup. */
const struct cached_type *host_reports_type(struct host_reports *host, unsigned level,
                                            uint32_t type);
/* Emits the unpaired Event reports as unfinished calls, and the held collectives and markers. */
void host_reports_finish(struct host_reports *host);
void host_reports_free(struct host_reports *host);
