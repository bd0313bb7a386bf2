/* Asks trainers' agents to run a live device source, and keeps what they report. */
#pragma once

#include "ipc/device_sources.h"
#include "plugin/service/service.h"
#include "proto/util/bound.h"

/* How long a trace waits for agents to start their sources, and again to flush them. */
#define DEVICE_TIMEOUT_NS BOUND(5 * SECOND_NS, 5 * MS_NS)

/* The live device source of a trainer's own process. Only devices.c writes it. */
struct trainer_device {
    bool has_agent;
    bool is_ending; /* the last request is a flush for the only window that wants a source */
    unsigned windows[LIVE_SOURCE_COUNT]; /* how many open windows want each source */
    enum live_source requested, source;
    uint64_t serial, answered_serial; /* of the last request, and of the last one carried out */
    enum live_state state, previous_state;
    int64_t since_ns;
    char reason[LIVE_REASON_BYTES]; /* why the source is not on, or last was not */
};

const struct trainer_device *devices_of(const struct service *service,
                                        const struct trainer *trainer);
