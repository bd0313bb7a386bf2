/* Watches the registered processes, and reads all their sources on one timer. */
#pragma once

#include "plugin/core/events.h"
#include "plugin/sources/kernel.h"

/* How long a device record may wait in a decoder. */
#define DEVICE_DELAY_NS (300 * MS_NS)

struct collector;

/* How completely the sources see a trainer. */
struct trainer_coverage {
    int64_t followed_ns; /* since when the probes have followed it; 0 if they never did */
    int64_t last_agent_record_ns;
    pid_t step_tid;        /* the thread that ends its steps */
    pid_t stepping_worker; /* the last worker whose steps were ignored, or 0 */
    pid_t ringless_pid;    /* the last of its processes whose ring could not be read, or 0 */
    uint64_t lost_steps;   /* the total of steps that this monitor never read */
};

/*
 * `follows_another` means that an earlier monitor has listened on this socket. Free `*collector`
 * even on failure, and before the registry.
 */
int collector_new(struct collector **collector, struct registry *registry,
                  struct event_base *events, bool follows_another, error_text *error);
void collector_free(struct collector *collector);

struct kernel_source *collector_kernel(const struct collector *collector);
/* As given to collector_new(), or true once a ring shows that another monitor has read it. */
bool collector_follows_another(const struct collector *collector);
/*
 * `check` runs four times a second, just after the rings are read, so it needs no timer of its own.
 * It returns whether it wants to run again even if no process is left.
 */
void collector_on_check(struct collector *collector, bool (*check)(void *context), void *context);
/* `call` runs before a process is dropped, while a ring that it has sent can still be taken. */
void collector_before_exit(struct collector *collector, void (*call)(void *context), void *context);

const struct trainer_coverage *collector_coverage(const struct collector *collector,
                                                  const struct trainer *trainer);
/* Whether any of the trainer's processes has sent raw device buffers. */
bool collector_has_decoder(const struct collector *collector, const struct trainer *trainer);
/* While the trainer's live device source has failed, its open device tasks are not shown. */
void collector_set_device_failed(struct collector *collector, const struct trainer *trainer,
                                 bool has_failed);

/*
 * From now on, writes into each agent's ring how many steps would be lost if this monitor died: the
 * steps read or lost, minus those saved. The next monitor counts that many as lost.
 */
void collector_track_unsaved_steps(struct collector *collector);
/* `count` more of the trainer's steps are saved, as rows or as a count of lost steps. */
void collector_note_saved_steps(struct collector *collector, const struct trainer *trainer,
                                uint64_t count);
/* While paused, drains leave what is in the agents' rings for the next monitor. */
void collector_pause_agents(struct collector *collector, bool is_paused);

/* Counts the traces that want the stacks of all the trainer's threads. `change` is 1 or -1. */
void collector_want_samples(struct collector *collector, const struct trainer *trainer, int change);

/* Makes the collector's timer tick every 50 ms. It slows down or stops again by itself. */
void collector_tick_soon(struct collector *collector);

enum drain {
    DRAIN_ROUTINE,
    DRAIN_NOW,       /* also add up all the short spans that are waiting */
    DRAIN_WITH_OPEN, /* as DRAIN_NOW, and bring collector_each_open() up to date */
};

void collector_drain(struct collector *collector, enum drain how);
/* When the latest drain began. */
int64_t collector_drained_ns(const struct collector *collector);
/* For use before long work. Drains only if the probes have signalled that a ring is filling. */
void collector_drain_if_woken(struct collector *collector);
/* Stores the trainer's Sum records that are still growing. */
void collector_flush_sums(struct collector *collector, const struct trainer *trainer);
/* Emits the trainer's spans that have not ended, as unfinished records. */
void collector_each_open(struct collector *collector, const struct trainer *trainer,
                         activity_sink sink, void *context);
/* Emits the trainer's device tasks that have ended, and are not yet in its store. */
void collector_each_waiting(struct collector *collector, const struct trainer *trainer,
                            activity_sink sink, void *context);
/* Whether the trainer's decoders hold any record that is not yet in the store. */
bool collector_has_waiting(const struct collector *collector, const struct trainer *trainer);
/*
 * Makes the trainer's decoders emit the records that are ready. Returns whether they have caught
 * up: each holds no record, and has either decoded a task that ended at `until_ns` or later, or
 * none that ended in the DEVICE_DELAY_NS before it.
 */
bool collector_emit_device_records(struct collector *collector, const struct trainer *trainer,
                                   int64_t until_ns);
