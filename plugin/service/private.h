/* What this folder's files share: their state for each trainer, and the inside of a trace. */
#pragma once

#include "plugin/service/devices.h"
#include "plugin/service/trace.h"
#include "proto/codec/chunk.h"

/* A time that is not known yet. */
#define NOT_YET INT64_MAX
#define MAX_FILTERS 64
#define DEVICE_ONLY_KINDS                                                                          \
    (KIND_BIT(RANKSCOPE_KERNEL) | KIND_BIT(RANKSCOPE_DEVICE_TASK) |                                \
     KIND_BIT(RANKSCOPE_DEVICE_BLOCK))

/* This layer's state for each trainer: what the traces ask of its agent, and what that reports. */
struct agent_control {
    struct trainer_device device;
    unsigned sample_windows; /* how many open windows want samples of its Python stacks */
};

/* Which trainers and records a trace asks for, and what of them its viewer may see. */
struct selection {
    struct viewer viewer;
    char job[MAX_JOB_BYTES + 1];
    bool job_is_exact;   /* else a Slurm job's id also selects its Slurm steps */
    struct buffer ranks; /* of uint32_t, sorted */
    /* If set, selects only the trainers with these pids: the caller's nearest registered process,
     * and its trainer. They differ for a worker, which may yet register as a trainer itself. */
    pid_t own_pid, own_trainer_pid;
    uint32_t kinds, filtered_kinds;
    struct filter {
        uint32_t kind;
        char *word;
    } filters[MAX_FILTERS];
    size_t filter_count;
    struct table visible_pids;
};

/* One trainer's records in a trace: its own window, and its cursors in the store. */
struct trace_stream {
    struct trace_stream *prev, *next;
    struct trace *trace;
    struct trainer *trainer;
    const struct trainer_device *device;
    uint64_t device_serial; /* the serial of the device request that the window waits for */
    int64_t from_ns, to_ns;
    uint64_t first_step;
    int64_t since_ns[CLASS_COUNT]; /* when the probes began to give each class; 0 if they did not */
    bool is_closed, has_chunk, has_sample;
    struct store_cursor records, detail, unfinished, groups;
    bool owes_rows;
    struct buffer rows; /* encoded, and not yet in a page */
};

/* A window goes through these in order, and skips those in which it has nothing to wait for. */
enum window_state {
    WINDOW_OPENING, /* it waits for device sources to start, or for the symbols of stacks */
    WINDOW_OPEN,
    WINDOW_FLUSHING, /* its time is over, and it waits for device sources to flush */
    WINDOW_DECODING, /* it waits for the records that the decoders still hold */
    WINDOW_CLOSED,   /* all its records have come */
};

struct trace {
    struct trace *prev, *next;
    struct service *service;
    const void *owner;
    uint64_t id, request_id;

    /* What was asked for. */
    struct selection selection;
    struct kernel_demand demand;
    enum live_source device_source;
    bool lacks_device_option; /* it asks for device-only kinds, but for no device source */
    bool is_past, with_samples, is_monitors_own;
    bool with_rows, without_records;
    struct step_window step_window; /* of the rows */
    uint64_t steps;
    int64_t length_ns; /* its duration, or the timeout for `steps`; 0 for neither */

    enum window_state state;
    bool awaits_agreement; /* with other nodes on the first step; see step_sync.c */
    int64_t from_ns, to_ns, steps_deadline_ns, device_deadline_ns, clock_offset_ns;
    struct event *timer;
    void (*on_open)(void *context);
    void (*on_closed)(void *context);
    void *context;

    struct trace_stream *streams;
    bool has_given_page;
    uint64_t records, lost;

    /* For the notes: counts of trainers, and one example of each kind of problem. */
    struct buffer ranks_found; /* a bool for each rank of the selection */
    uint32_t trainers, unfollowed, unsampled, short_of_steps, out_of_memory, over_limit;
    pid_t stepping_worker, ringless_pid;
    struct device_note {
        uint32_t trainers;
        error_text text;
    } device_missing, device_late, device_unflushed;
};

static inline struct agent_control *control_of(const struct service *service,
                                               const struct trainer *trainer)
{
    return trainer_state(trainer, &service->observer);
}

/* service.c. Tells the front end to answer the agents' waiting polls. */
void service_notify_agents(const struct service *service);

/* devices.c */
extern const char *const device_source_names[LIVE_SOURCE_COUNT];

bool device_state_is_failure(enum live_state state);
/* The trainer's own process has registered, with an agent that has started no source yet. */
void devices_on_register(struct service *service, struct trainer *trainer);
/* `change` is 1 when a window opens and -1 when it closes. */
void devices_want(struct service *service, struct trainer *trainer, enum live_source source,
                  int change);
/* Asks a running source to send all that it holds. `source` is what the ending window wanted. */
void devices_flush(struct service *service, struct trainer *trainer, enum live_source source);
/* One line on the sources of the trainers that the viewer sees. Returns whether none has failed. */
bool devices_describe(const struct service *service, const struct viewer *viewer, error_text *line);

/* selection.c. Call selection_free() even if selection_parse() fails. */
int selection_parse(struct selection *selection, const struct viewer *viewer,
                    const Rankscope__V1__StartTrace *request, error_text *error);
void selection_free(struct selection *selection);
bool selection_has_trainer(const struct selection *selection, const struct trainer *trainer);
/* A Sum counts as the kind that it sums, and a Gap is always wanted. */
bool selection_has_record(const struct selection *selection, const activity_t *activity);
bool selection_wants_any_of(const struct selection *selection, enum event_class event_class);
bool selection_wants_all_of(const struct selection *selection, enum event_class event_class);
/* Whether the process is the viewer's own. */
bool selection_sees_process(struct selection *selection, uint32_t pid);
/* Blanks the names of processes that the viewer could not see in /proc. */
void selection_redact(struct selection *selection, struct stored *record);

/* window.c */
int window_open(struct trace *trace, const Rankscope__V1__StartTrace *request, error_text *error);
/* Sets the start or the end of the stream's window, if the finished `step` is at either edge. */
void trace_stream_on_step(struct trace_stream *stream, const activity_t *step);
void traces_on_step(const struct service *service, const struct trainer *trainer,
                    const activity_t *step);
void traces_on_device_report(const struct service *service);

/* trace.c. A trainer that registers inside a window joins that trace. */
void traces_add_trainer(struct service *service, struct trainer *trainer);
void trace_free(struct trace *trace);

/* stream.c. A trainer that cannot be added is counted in `out_of_memory`. */
void trace_add_stream(struct trace *trace, struct trainer *trainer);
void trace_stream_free(struct trace_stream *stream);
/* Call it after DRAIN_WITH_OPEN. Keeps the spans that are still open, and no later record. */
void trace_stream_close(struct trace_stream *stream);
/* Whether the agent has yet to carry out the device request that the window waits for. */
bool trace_stream_awaits_device(const struct trace_stream *stream);
uint64_t trace_stream_backlog(const struct trace_stream *stream);
/* Appends at most one chunk to `page`. Reads at most `*budget` records, and counts that down. */
int trace_stream_read(struct trace_stream *stream, struct chunk_builder *builder, size_t *budget,
                      struct buffer *page);

/* rows.c. For a closed stream that owes rows: appends one message of them to `page`. */
int trace_stream_read_rows(struct trace_stream *stream, struct buffer *page);

/* notes.c */
/* For the trace's notes, records why a closing stream lacks device records, if it does. */
void trace_note_device(struct trace *trace, const struct trace_stream *stream);
/* Puts the notes in the last page. False when the arena runs out. */
bool trace_add_notes(const struct trace *trace, struct arena *arena,
                     Rankscope__V1__TracePage *page);
