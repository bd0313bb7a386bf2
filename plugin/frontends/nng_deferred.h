/* The calls whose reply may have to wait: Poll, StartTrace and ReadTrace (long polling). */
#pragma once

#include "plugin/service/trace.h"

#define REPLY_ARENA_BYTES (8 * MIB)

/* Set `service`, and zero the list. It is empty again once all connections have closed. */
struct deferred_calls {
    struct service *service;
    struct deferred_call *list;
};

/* Unless it fails, each replies to the call, now or later. */
int deferred_poll(struct deferred_calls *calls, const struct call *call, uint64_t generation,
                  error_text *error);
int deferred_start_trace(struct deferred_calls *calls, const struct call *call,
                         const Rankscope__V1__StartTrace *request, error_text *error);
int deferred_read_trace(struct deferred_calls *calls, const struct call *call, struct trace *trace,
                        error_text *error);
/* The callback for service_on_agents_changed(). */
void deferred_on_agents_changed(void *calls);
/* Forgets the calls of a connection that has closed. Call it before its traces are dropped. */
void deferred_drop(struct deferred_calls *calls, const struct connection *connection);
