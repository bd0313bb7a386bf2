/* The calls whose reply may have to wait: Poll, StartTrace and ReadTrace (long polling). */
#pragma once

#include "plugin/service/trace.h"

#define REPLY_ARENA_BYTES (8 * MIB)

/* The caller sets `service` and zeroes `list`, which is empty again once all connections close. */
struct deferred_calls {
    struct service *service;
    struct deferred_call *list;
};

/* Each of these three replies to `call`, now or later. If it fails, the caller must reply. */
int deferred_poll(struct deferred_calls *calls, const struct call *call, uint64_t generation,
                  error_text *error);
int deferred_start_trace(struct deferred_calls *calls, const struct call *call,
                         const Rankscope__V1__StartTrace *request, error_text *error);
int deferred_read_trace(struct deferred_calls *calls, const struct call *call, struct trace *trace,
                        error_text *error);
/* The callback for service_on_agents_changed(). */
void deferred_on_agents_changed(void *calls);
/* Forgets a closed connection's calls. Call this before dropping that connection's traces. */
void deferred_drop(struct deferred_calls *calls, const struct connection *connection);
