/* The stages before kineto.c: read.c finds events, event.c converts them, sort.c orders them. */
#pragma once

#include "plugin/import/importer.h"
#include "plugin/import/kineto/scan.h"
#include "proto/util/table.h"

#define MAX_NAME_BYTES (16 * KIB)

/* What an event means for finding the boundaries of steps. */
enum role {
    ROLE_NONE,
    ROLE_STEP,
    ROLE_OPTIMIZER,
    ROLE_BACKWARD,
    ROLE_LOADER,
    ROLE_WINDOW, /* the span of the whole trace, which is not kept */
};

struct event {
    uint32_t process; /* 0, or in our own export the trainer's number from 1 */
    uint32_t role;
    activity_t record; /* its times are relative to the file's base */
};

/* The members that we use of one item of traceEvents, not yet converted. */
struct event_text {
    struct scan phase, category, name, pid, tid, time, duration, args;
    struct scan kind, correlation, device, stream, finished;
    struct scan collective, data_type, count, group, seq, input_types, input_sizes;
    struct scan group_ranks, group_description, source_rank, target_rank;
};

/* Holds what a converted event points to. */
struct event_storage {
    char texts[MAX_FIELDS][MAX_NAME_BYTES];
    char comms[MAX_HOLDERS][64];
    struct rankscope_holder holders[MAX_HOLDERS];
    uint32_t ranks[MAX_GROUP_RANKS];
};

/* Scans one event; false if malformed. `name_end`, if set, ends a name that has raw quotes. */
bool event_scan(struct scan *scan, struct event_text *text, const char *name_end);

enum event_status {
    EVENT_KNOWN,
    EVENT_UNKNOWN, /* of a category that we do not know */
    EVENT_NOT_A_SPAN,
    EVENT_DAMAGED,
};

enum event_status event_convert(const struct event_text *text, struct event_storage *storage,
                                struct event *event);

/* Sorts events on disk by process, then start, then longest first. Free it even on failure. */
struct sorter;

int sorter_new(struct sorter **sorter, error_text *error);
void sorter_free(struct sorter *sorter);
int sorter_add(struct sorter *sorter, const struct event *event, error_text *error);
int sorter_finish(struct sorter *sorter, error_text *error);
/* Returns 1 with an event that is valid until the next call, or 0 at the end. */
int sorter_next(struct sorter *sorter, struct event *event, error_text *error);

/* A process group that the file lists in full. */
struct kineto_group {
    struct entry entry;
    char name[256], description[256];
    uint32_t rank_count, ranks[];
};

struct kineto_groups {
    struct table by_name;
    size_t rank_count; /* of all together */
    bool is_over_limit;
};

/*
 * Both keep the first declaration of each name, and return false when out of memory. `scratch` has
 * room for MAX_GROUP_RANKS.
 */
bool kineto_groups_add_event(struct kineto_groups *groups, const struct event_text *text,
                             uint32_t *scratch);
/* `config` is distributedInfo's pg_config. */
bool kineto_groups_add_config(struct kineto_groups *groups, struct scan config, uint32_t *scratch);

/* What is known only once all of the file has been read. */
struct file_info {
    int64_t base_ns, first_ns, last_ns, window_end_ns;
    bool has_base, has_rank, has_steps, has_backward, source_was_cut;
    uint32_t rank, world_size, pid, tid; /* the last two are the training thread's */
    char host[256];
    uint64_t spans, damaged;
    const char *stop_reason;         /* why the reading ended early, or NULL */
    uint64_t stop_offset;            /* in the uncompressed text */
    struct buffer exported_trainers; /* the JSON text of rankscopeTrainers */
    struct kineto_groups groups;
};

bool kineto_recognizes(const char *path);
int kineto_read(const struct import *import, struct sorter *sorter, struct file_info *info,
                error_text *error);
