/* Watches the registered processes, and reads all their sources on one timer. */
#pragma once

#include "plugin/sources/agent_ring.h"
#include "plugin/sources/kernel.h"

#include <event2/event.h>

/* How long a device record may wait in a decoder. */
#define DEVICE_DELAY_NS (300 * MS_NS)

/* A process that has registered: a trainer, or a worker that has an agent of its own. */
struct process {
    struct entry entry;
    struct process *prev, *next; /* among its trainer's */
    struct collector *collector;
    struct agent_source source;
    uint64_t start_ticks;
    bool owes_ring; /* it has been asked to send it */
    int pidfd;      /* -1 on a kernel that has none; then /proc is polled */
    struct event *on_exit;
};

struct collector {
    struct registry *registry;
    struct kernel_source kernel;
    struct event_base *events;
    struct event *timer, *kernel_wake;
    struct table processes; /* by pid */
    int64_t period_ns;      /* of the timer */
    int64_t checked_ns, trimmed_ns;
    unsigned ticks;
    /*
     * Runs four times a second, on rings just read, so that it needs no wake-up of its own. Returns
     * whether it wants to run again even if no process is left.
     */
    bool (*check)(void *context);
    void *check_context;
    /* Runs before a process is given up, while a ring that it has sent can still be taken. */
    void (*before_exit)(void *context);
    void *before_exit_context;
};

int collector_open(struct collector *collector, struct registry *registry,
                   struct event_base *events, error_text *error);
void collector_close(struct collector *collector);

/* The living process with this pid, if it has registered. */
struct process *collector_find(struct collector *collector, pid_t pid);
/* Starts to watch a process, which belongs to no trainer until it is assigned to one. */
int collector_watch(struct collector *collector, pid_t pid, struct process **process,
                    error_text *error);
/* If it was a trainer itself, that trainer ends here. */
void collector_assign(struct collector *collector, struct process *process,
                      struct trainer *trainer);
/* Counts, and logs, that a process of the trainer has a ring that the monitor cannot read. */
void trainer_note_lost_ring(struct trainer *trainer, pid_t pid, const char *why);
/* Stops watching it, as if it had exited. */
void collector_drop(struct collector *collector, struct process *process);

/* Has the timer run, which it does not while there is no process. */
void collector_tick_soon(struct collector *collector);

enum drain {
    DRAIN_ROUTINE,
    DRAIN_NOW,       /* leave no short span waiting */
    DRAIN_WITH_OPEN, /* that, and bring collector_each_open() up to date */
};

void collector_drain(struct collector *collector, enum drain how);
/* For use before long work. Drains only if the probes have said that a ring is filling. */
void collector_drain_if_woken(struct collector *collector);
/* Gives the trainer's spans that have not ended, as unfinished records. */
void collector_each_open(struct collector *collector, const struct trainer *trainer,
                         activity_sink sink, void *context);
/* Gives the trainer's device tasks that have ended, and are not yet in its store. */
void collector_each_waiting(struct collector *collector, const struct trainer *trainer,
                            activity_sink sink, void *context);
bool collector_holds_device_records(const struct collector *collector,
                                    const struct trainer *trainer);
/*
 * Has the trainer's decoders give out what need not wait. True if they then hold nothing, and those
 * that had tasks lately have had one that ended at `until_ns` or later.
 */
bool collector_hurry_devices(struct collector *collector, const struct trainer *trainer,
                             int64_t until_ns);

static inline struct timeval timeval_of(int64_t ns)
{
    ns = MAX(ns, 0) + US_NS - 1;
    return (struct timeval){ns / SECOND_NS, ns % SECOND_NS / US_NS};
}
