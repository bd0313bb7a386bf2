/* A trace: the records of some trainers in a window of time, read a page at a time. */
#pragma once

#include "plugin/service/service.h"

/* `owner` identifies the client. The trace lives until its last page is read, or it is dropped. */
int trace_start(struct service *service, const void *owner, const struct peer *peer,
                const Rankscope__V1__StartTrace *request, uint64_t *id, error_text *error);
/* For the monitor's own verdicts: it has the trainers of `viewer`, and counts against no limit. */
int trace_start_own(struct service *service, const void *owner, const struct viewer *viewer,
                    const Rankscope__V1__StartTrace *request, uint64_t *id, error_text *error);
/* NULL unless `owner` has a trace with this id. */
struct trace *trace_find(const struct service *service, const void *owner, uint64_t id);
/* For steps on several nodes; see AgreeOnSteps. The first is false when the arena runs out. */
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
/* Replaces the kinds of record that it gives: a KIND_BIT() for each. */
void trace_set_kinds(struct trace *trace, uint32_t kinds);
/* Whether a trainer has missed some of the steps that were asked for. */
bool trace_is_short_of_steps(const struct trace *trace);
/* Ends the window now. */
void trace_stop(struct trace *trace);
/* Whether its window still waits for device sources to start. */
bool trace_is_opening(const struct trace *trace);
/* Whether its window is over. It is closed once all the window's records have also come. */
bool trace_has_ended(const struct trace *trace);
bool trace_is_closed(const struct trace *trace);
/* Whether a page should be read now: the trace is closed, or has enough records to fill one. */
bool trace_is_ready(const struct trace *trace);
/* The bytes go in `data`, the notes in `arena`. The last page, or a failure, frees the trace. */
int trace_read(struct trace *trace, struct buffer *data, struct arena *arena,
               Rankscope__V1__TracePage *page, error_text *error);
/* Each is called once, when the window opens or closes. They share one context, the last given. */
void trace_notify_open(struct trace *trace, void (*on_open)(void *context), void *context);
void trace_notify_closed(struct trace *trace, void (*on_closed)(void *context), void *context);
/* Ends the traces of a client that has gone. */
void traces_drop(struct service *service, const void *owner);
