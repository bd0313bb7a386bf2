/* What the window and the pages of a trace share. */
#pragma once

#include "plugin/service/part.h"
#include "plugin/service/trace.h"

struct trace {
    struct trace *prev, *next;
    struct service *service;
    const void *owner;
    uint64_t id, request_id;
    struct selection selection;
    struct kernel_demand demand;
    struct device_demand device;
    bool is_past, with_samples, is_monitors_own;
    bool awaits_agreement; /* on its first steps, with other nodes */
    bool is_opening;       /* its window waits for device sources, or stacks, to start */
    bool is_flushing;      /* it has ended, and waits for them to flush */
    bool is_ended;         /* its time is over */
    bool is_closed;        /* and all its records have come */
    bool is_started;       /* its first page has gone out */
    int64_t from_ns, to_ns;
    uint64_t steps;
    int64_t length_ns;   /* its duration, or the patience for those steps; 0: neither */
    int64_t deadline_ns; /* for those steps */
    int64_t patience_ns; /* until when it waits for device sources */
    int64_t clock_offset_ns;
    struct event *timer;
    void (*on_open)(void *context);
    void (*on_closed)(void *context);
    void *context;

    struct part *parts;
    struct buffer ranks_found; /* a bool for each rank of the selection */
    uint32_t trainers, unfollowed, unsampled, short_of_steps, out_of_memory, turned_away;
    pid_t stepping_worker, ringless; /* one example of each, for the notes */
    struct device_notes device_notes;
    struct page_totals totals;
};

void trace_close_part(struct trace *trace, struct part *part);
/* Moves the part's window on, for a step of its trainer that has finished. */
void trace_take_step(struct trace *trace, struct part *part, const activity_t *step);
void trace_free(struct trace *trace);
