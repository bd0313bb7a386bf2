/* One process's agent ring as a source of records. */
#pragma once

#include "decoders/ascend/decoder.h"
#include "ipc/ring/reader.h"

/* Set `owner` and `pid`; the rest starts as zeros. */
struct agent_source {
    struct trainer_sources *owner; /* NULL until the process is assigned to a trainer */
    pid_t pid;

    /* agent_ring.c */
    struct ring_reader reader;
    struct tenant_usage *tenant;  /* the owner's when the ring was opened; its limits apply */
    bool in_container;            /* its thread ids are not the host's */
    bool threads_listed;          /* during this drain */
    bool was_skipped;             /* by the last drain */
    uint64_t round;               /* in which it was last read; see struct read_quota */
    uint64_t kernel_taken_before; /* by earlier monitors */
    int64_t clock_offset_ns, drained_ns, drain_began_ns;
    activity_t span; /* the last that was read; its texts are no longer valid */
    uint16_t span_type;

    /* agent_devices.c */
    struct decoder *decoder; /* made at the first device bytes */
    bool device_is_live;     /* its latest device record was recent, so it is not from a replay */
    bool is_repeating;       /* the decoder is being fed what an earlier monitor has read */
    bool has_stale_graphs;   /* the replay log had no room for the reports of later graphs */
    uint64_t stale_reports;  /* skipped for that reason, during this drain */
    uint32_t reports_pid;    /* the process whose host reports it sends; 0 for its own */
    int64_t unix_offset_ns, fed_ns;
    int64_t device_reached_ns; /* the end of the latest task that has been decoded */

    /* lost_steps.c */
    uint64_t next_step;        /* follows those that have been read or counted as lost */
    uint32_t next_step_serial; /* 0 if it is not known */
    uint64_t missing_steps;    /* found during this drain */
    uint64_t recently_lost;    /* records, which may include steps not yet found missing */
};

/* Maps the ring, unless it is the one already mapped. The descriptor stays the caller's. */
int agent_source_open(struct agent_source *source, int ring_fd, error_text *error);
/* Skips the ring if its tenant has used its quota of the drain that began at `began_ns`. */
void agent_source_drain(struct agent_source *source, int64_t began_ns);
/* Emits the spans that were open at the last read, and a Gap if a drain has skipped it since. */
void agent_source_each_open(struct agent_source *source, activity_sink sink, void *context);
/* Reads the last records and closes. Open spans are stored as unfinished, up to `end_ns`. */
void agent_source_finish(struct agent_source *source, int64_t end_ns);
/* Unmaps the ring, and leaves its unread records for the next monitor. */
void agent_source_close(struct agent_source *source);
/* 0 for a thread that ended before it was seen: `own_tid` would name another thread of the host. */
uint32_t agent_source_host_tid(struct agent_source *source, uint32_t own_tid);

/* These three fail if the record is malformed, or needs a decoder that cannot be made. */
int agent_devices_read_raw(struct agent_source *source, const struct ring_raw *raw, size_t size);
int agent_devices_read_activity(struct agent_source *source, const struct ring_activity *given,
                                size_t size);
int agent_devices_read_clock(struct agent_source *source, const struct ring_clock *clock,
                             size_t size);
/* The callback of struct ring_drain for the replay log. */
bool agent_devices_on_replay(void *source, const struct kept_entry *entry, bool is_repeat);
/* From the ring's header. `at_tail` prefers the last monitor's, as unread records may be old. */
void agent_devices_read_clocks(struct agent_source *source, bool at_tail);
void agent_devices_each_open(struct agent_source *source, activity_sink sink, void *context);

/* For a ring just opened. Continues from where an earlier monitor was, or from the first step. */
void lost_steps_resume(struct agent_source *source);
void lost_steps_on_step(struct agent_source *source, const struct ring_span *step);
void lost_steps_after_drain(struct agent_source *source, const struct ring_drain *result);
/* Writes into the ring how many of the trainer's steps would be lost if this monitor died. */
void lost_steps_publish(struct agent_source *source);
