/* What the stages share: kineto_read finds events, kineto_event maps them, kineto_sort orders them.
 */
#pragma once

#include "plugin/import/kineto/kineto.h"
#include "plugin/import/kineto/scan.h"
#include "proto/util/heap.h"
#include "proto/util/temp_streams.h"

#define MAX_NAME_BYTES (16 * KIB)
#define MAX_EXPORTED_TRAINERS 65536

/* What a record says about steps. */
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
    activity_t record; /* its times are after the file's base */
};

/* The members of one of traceEvents that we use. */
struct event_text {
    struct scan phase, category, name, pid, tid, time, duration, args;
    struct scan kind, correlation, device, stream, finished;
    struct scan collective, data_type, count, group, seq, input_types, input_sizes;
};

struct event_room {
    char texts[MAX_FIELDS][MAX_NAME_BYTES];
    char comms[MAX_HOLDERS][64];
    struct rankscope_holder holders[MAX_HOLDERS];
};

/* With a `name_end`, the name is taken to reach that far, whatever it holds. */
bool event_scan(struct scan *scan, struct event_text *text, const char *name_end);

enum mapping {
    MAPPED,
    MAPPED_FOREIGN, /* of a category that we do not know */
    NOT_A_SPAN,
    BROKEN,
};

enum mapping event_map(const struct event_text *text, struct event_room *room, struct event *event);

/* Orders any number of events by process and start, and then the longer first. */
struct sorter {
    struct temp_streams temp_streams;
    struct buffer bytes, keys; /* of the run that is being gathered */
    struct buffer runs;        /* of struct run * */
    struct heap heap;
    struct rankscope_holder holders[MAX_HOLDERS];
    bool top_is_spent;
};

/* Close it even on failure. */
int sorter_open(struct sorter *sorter, error_text *error);
void sorter_close(struct sorter *sorter);
int sorter_add(struct sorter *sorter, const struct event *event, error_text *error);
int sorter_finish(struct sorter *sorter, error_text *error);
/* Returns 1 with an event that is valid until the next call, or 0 at the end. */
int sorter_next(struct sorter *sorter, struct event *event, error_text *error);

/* What is known only once all of the file has been read. */
struct facts {
    int64_t base_ns, first_ns, last_ns, window_end_ns;
    bool has_base, has_rank, has_steps, has_backward, had_damage;
    uint32_t rank, world_size, pid, tid;
    char host[256];
    uint64_t spans, damaged;
    const char *stop;       /* why the reading ended early, or NULL */
    uint64_t stop_offset;   /* in the uncompressed text */
    struct buffer exported; /* the text of our own export's member `trainers` */
};

int kineto_read(const struct kineto_options *options, struct sorter *sorter, struct facts *facts,
                error_text *error);
