/* One process's agent as a source of records. */
#pragma once

#include "decoders/ascend/decoder.h"
#include "ipc/ring/reader.h"
#include "plugin/sources/private.h"

/* Set the first three; the rest starts as zeros. */
struct agent_source {
    struct trainer *trainer;
    struct trainer_sources *owner; /* this layer's state for that trainer */
    pid_t pid;
    struct ring_reader reader;
    struct tenant_usage *tenant;  /* whom the ring and the decoder count against */
    struct decoder *decoder;      /* made at the first device bytes */
    bool in_container;            /* its thread ids are not the host's */
    bool device_is_live;          /* its latest device record was fresh, so it is no replay */
    bool threads_listed;          /* during this drain */
    bool is_behind;               /* the last drain skipped it */
    bool is_repeating;            /* the decoder is given what an earlier monitor has had */
    bool has_stale_graphs;        /* the log had no room for later unaging records */
    uint64_t stale_reports;       /* left out for that reason, during this drain */
    uint64_t kernel_taken_before; /* by earlier monitors */
    uint32_t reports_pid;         /* whose host reports it sends; 0 for its own */
    int64_t clock_offset_ns, unix_offset_ns;
    int64_t drained_ns, drain_began_ns, fed_ns;
    uint64_t lap;              /* of its tenant, in which it was last read */
    int64_t device_reached_ns; /* when the latest task that has been decoded ended */
    activity_t span;           /* the last that was taken, whose texts are gone */
    uint16_t span_type;
    /* The step that follows those that have been read or counted as lost. */
    uint64_t next_step;
    uint32_t next_step_serial; /* 0 if it is not known */
    uint64_t missing_steps;    /* found during this drain */
    uint64_t recently_lost;    /* records, among which there may be steps not yet missed */
};

static inline bool agent_source_is_worker(const struct agent_source *source)
{
    return source->pid != source->trainer->pid;
}

/* Maps the ring, unless it is the one already mapped. The descriptor stays the caller's. */
int agent_source_open(struct agent_source *source, int ring_fd, error_text *error);
/* One drain, which began at `began_ns`, reads only so much of one user's rings. */
void agent_source_drain(struct agent_source *source, int64_t began_ns);
/* Gives the spans that were open when it was last read, and a Gap if a drain has skipped it since.
 */
void agent_source_each_open(struct agent_source *source, activity_sink sink, void *context);
/* Notes in the ring how many of its trainer's steps would be lost with this monitor. */
void agent_source_note_unsaved(struct agent_source *source);
/* Takes the last records. What was still open is stored as unfinished, up to `end_ns`. */
void agent_source_finish(struct agent_source *source, int64_t end_ns);
/* Lets go of the ring, and leaves what it holds for the next monitor. */
void agent_source_close(struct agent_source *source);
