/*
 * Decodes the Ascend profile data of one process into API, Kernel, DeviceTask, DeviceBlock,
 * Communication, Marker and Gap records in Unix time. It does no I/O, and its memory is bounded.
 *
 * The framer cuts each channel into records. Those of the host go to host_reports. Those of a
 * device are paired into spans, which device_records then names from the host's reports. The terms:
 *   task      a unit of work on a device stream; a "kernel" here is always a task that computes
 *   launch    the host call that runs one operator, and submits its tasks
 *   track     the host's report (task_track) that it submitted a task, with the ids and the time
 *   aging     valid for one execution; an unaging report stays valid, as for a replayed graph
 *   keypoint  a tagged timestamp that a framework or a marker puts on a device stream
 */
#pragma once

#include "proto/record/activity.h"

#include <rankscope/device.h>

struct decoder;

struct decoder *decoder_new(activity_sink sink, void *context);
void decoder_free(struct decoder *decoder);

/*
 * The next three functions return -EINVAL for an unknown channel or device id or an invalid clock,
 * or -ENOMEM. Bytes may be split anywhere. Records that arrive before their clock is set become a
 * Gap whose times are 0.
 */
int decoder_set_clock(struct decoder *decoder, const struct rankscope_clock *clock);
int decoder_feed(struct decoder *decoder, uint32_t channel, uint32_t device_id, const void *data,
                 size_t size);
/* Marks a discontinuity in a channel. `dropped`: bytes were lost, and the caller reports that. */
int decoder_break(struct decoder *decoder, uint32_t channel, uint32_t device_id, bool dropped);

/*
 * A finished task is held until the host's reports about it arrive. Live sources call this
 * periodically. Each call, a "tick", emits the tasks that were already held at the previous call.
 */
void decoder_tick(struct decoder *decoder);
/* Emits held tasks now, oldest first, and stops at the first whose host reports are missing. */
void decoder_emit_ready(struct decoder *decoder);
bool decoder_holds_records(const struct decoder *decoder);
/* Passes `sink` the open tasks, collectives and steps of live channels, marked unfinished. */
void decoder_each_open(struct decoder *decoder, activity_sink sink, void *context);
/* Passes `sink` the held tasks, with the names known so far. They are still emitted later. */
void decoder_each_held(struct decoder *decoder, activity_sink sink, void *context);
/* The live channels were silent until `unix_ns`, so their open spans have lasted until then. */
void decoder_advance(struct decoder *decoder, int64_t unix_ns);
/* Ends every channel and emits all that is held. Open tasks are marked unfinished. */
void decoder_finish(struct decoder *decoder);

/* Whether these bytes of a channel hold any counter value; if so, the lowest and the highest. */
bool decoder_peek_ticks(uint32_t channel, const void *data, size_t size, uint64_t *first,
                        uint64_t *last);
