/* Asks trainers' agents for a live device source, and keeps what they answer. */
#pragma once

#include "ipc/live.h"
#include "plugin/service/selection.h"
#include "proto/util/bound.h"

/* How long a trace waits for agents to start their sources, and again to flush them. */
#define DEVICE_PATIENCE_NS BOUND(5 * SECOND_NS, 5 * MS_NS)

/* The live device source of a trainer's own process. */
struct trainer_device {
    bool has_agent;
    bool is_ending; /* the last request is the flush for the only window that wants it */
    unsigned wanted[LIVE_SOURCE_COUNT]; /* by so many open windows */
    enum live_source asked, source;
    uint64_t serial, answered; /* counts the requests; and the last that the agent has met */
    enum live_state state, before;
    int64_t since_ns;
    char reason[LIVE_REASON_BYTES]; /* why it is not on, or last was not */
};

/* What one trace asks. */
struct device_demand {
    enum live_source source;
    bool lacks_option; /* it names kinds that only a device has, and says nothing of a source */
    bool is_past;
};

/* Of each sort of shortfall: how many trainers had it, and the words for the first. */
struct device_notes {
    struct device_note {
        uint32_t trainers;
        error_text text;
    } missing, late, unflushed;
};

int device_demand_parse(struct device_demand *demand, const struct selection *selection,
                        const Rankscope__V1__StartTrace *request, error_text *error);

const struct trainer_device *devices_of(const struct service *service,
                                        const struct trainer *trainer);
/* The trainer's own process has registered, with an agent that has started no source yet. */
void devices_meet(struct service *service, struct trainer *trainer);
/* Counts those who want that source. `change` is 1 or -1. */
void devices_want(struct service *service, struct trainer *trainer, enum live_source source,
                  int change);
/* Has a source that is on hand over all that it holds, for a window that wants `own`. */
void devices_flush(struct service *service, struct trainer *trainer, enum live_source own);
/* Whether its agent has yet to meet the request with this serial. */
bool devices_are_awaited(const struct service *service, const struct trainer *trainer,
                         uint64_t serial);

/* Adds what a window that began at `from_ns`, and closes now, lacks of this trainer. */
void devices_note(const struct service *service, struct device_notes *notes,
                  const struct trainer *trainer, const struct device_demand *demand,
                  const struct selection *selection, int64_t from_ns, bool is_unflushed);
/* One line on the sources of the trainers that the viewer sees. False if any is in trouble. */
bool devices_describe(const struct service *service, const struct viewer *viewer, error_text *line);
