/* A trace: the records of some trainers in a window of time, read a page at a time. */
#pragma once

#include "plugin/service/service.h"

/* `owner` identifies the client. The trace lives until its last page is read, or it is dropped. */
int trace_start(struct service *service, const void *owner, const struct peer *peer,
                const Rankscope__V1__StartTrace *request, uint64_t *id, error_text *error);
/* Starts a trace for the monitor's own verdicts. It counts against no limit on traces. */
int trace_start_own(struct service *service, const void *owner, const struct viewer *viewer,
                    const Rankscope__V1__StartTrace *request, uint64_t *id, error_text *error);
/* NULL unless `owner` has a trace with this id. */
struct trace *trace_find(const struct service *service, const void *owner, uint64_t id);
/* These two functions make several nodes trace the same steps; see AgreeOnSteps in control.proto.
 * trace_propose_steps() returns false when the arena runs out. */
bool trace_propose_steps(const struct trace *trace, struct arena *arena,
                         Rankscope__V1__TraceStarted *reply);
int trace_agree_on_steps(struct trace *trace, const Rankscope__V1__AgreeOnSteps *request,
                         error_text *error);
/*
 * Cuts what is left to read to about `bytes`. The trainers that have more than a fair
 * share lose their oldest records, which become a Gap.
 */
void trace_shorten(struct trace *trace, uint64_t bytes);
/* Replaces the first step that an open trace of steps has chosen. */
void trace_set_first_step(struct trace *trace, uint64_t first_step);
/* Replaces the kinds of record that the trace returns. `kinds` has a KIND_BIT() for each. */
void trace_set_kinds(struct trace *trace, uint32_t kinds);
/* Whether a trainer has missed some of the steps that were asked for. */
bool trace_is_short_of_steps(const struct trace *trace);
/* Ends the window now. */
void trace_stop(struct trace *trace);
/* Whether the window still waits for device sources to start, or for the symbols of stacks. */
bool trace_is_opening(const struct trace *trace);
/* A trace has ended once its window is over, and is closed once all its records have also come. */
bool trace_has_ended(const struct trace *trace);
bool trace_is_closed(const struct trace *trace);
/* Whether a page should be read now: the trace is closed, or has enough records to fill one. */
bool trace_is_ready(const struct trace *trace);
/* The bytes go in `data`, the notes in `arena`. The last page, or a failure, frees the trace. */
int trace_read(struct trace *trace, struct buffer *data, struct arena *arena,
               Rankscope__V1__TracePage *page, error_text *error);
/*
 * For the monitor's own closed trace, whose pages have no rows: appends its `struct trainer *`s,
 * which stay until it is read or dropped, and gives `page` its notes. False when out of memory.
 */
bool trace_list_trainers(struct trace *trace, struct buffer *trainers, struct arena *arena,
                         Rankscope__V1__TracePage *page);
/* Each callback runs once, when the window opens or closes. Both get the last `context` given. */
void trace_notify_open(struct trace *trace, void (*on_open)(void *context), void *context);
void trace_notify_closed(struct trace *trace, void (*on_closed)(void *context), void *context);
/* Ends the traces of a client that has gone. */
void traces_drop(struct service *service, const void *owner);
