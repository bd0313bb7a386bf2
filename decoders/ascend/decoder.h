/*
 * Decodes the Ascend profile streams of one process into API, Kernel, DeviceTask, DeviceBlock,
 * Communication, Marker and Gap records in Unix time. It does no I/O, and its memory is bounded.
 */
#pragma once

#include "proto/record/activity.h"

#include <rankscope/device.h>

struct decoder;

struct decoder *decoder_new(activity_sink sink, void *context);
void decoder_free(struct decoder *decoder);

/*
 * These three return -EINVAL for a channel or a device id that does not exist. Bytes that come
 * before their clock cannot be placed: they become a Gap whose times are 0.
 */
int decoder_set_clock(struct decoder *decoder, const struct rankscope_clock *clock);
int decoder_feed(struct decoder *decoder, uint32_t channel, uint32_t device_id, const void *data,
                 size_t size);
/* The next bytes do not continue the last. `dropped`: the caller has counted those between. */
int decoder_break(struct decoder *decoder, uint32_t channel, uint32_t device_id, bool dropped);

/*
 * A finished task waits for the host's reports about it. Live sources call this at a steady pace,
 * and no task waits for more than two calls.
 */
void decoder_tick(struct decoder *decoder);
/* Gives out, without that wait, the oldest tasks whose reports have come. */
void decoder_hurry(struct decoder *decoder);
bool decoder_holds_records(const struct decoder *decoder);
/* Shows the tasks, collectives and steps that are open in streams that go on, as unfinished. */
void decoder_each_open(struct decoder *decoder, activity_sink sink, void *context);
/* Shows the finished tasks that wait, as far as they can be named now. They are given out later. */
void decoder_each_waiting(struct decoder *decoder, activity_sink sink, void *context);
/* The streams that have not ended were silent until then, so what is open has lasted that long. */
void decoder_reach(struct decoder *decoder, int64_t unix_ns);
/* Ends every stream and gives out all that is held; tasks that have not ended are unfinished. */
void decoder_finish(struct decoder *decoder);

/* The earliest and latest counter values among some bytes of a channel. False if there is none. */
bool decoder_peek_ticks(uint32_t channel, const void *data, size_t size, uint64_t *first,
                        uint64_t *last);
