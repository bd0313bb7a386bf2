/*
 * A step's collectives and messages, in bounded size. A channel is a rank's collectives in one
 * communicator, or its sends to, or receives from, one peer. A segment is a run of a channel's
 * operations. The cuts depend only on their number in the step, so all members make the same cuts.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The first operation has a segment of its own, and the rest share the others equally. */
#define MAX_SEGMENTS_OF_CHANNEL 8
#define MAX_SEGMENTS_OF_ROW 128
#define NO_PEER UINT32_MAX

enum segment_kind {
    SEGMENT_COLLECTIVE,
    SEGMENT_SEND,
    SEGMENT_RECEIVE,
    SEGMENT_KIND_COUNT,
};

/* A row's segments are in order of `start_ns`. */
struct segment {
    const struct communicator *communicator; /* of the same rank */
    uint32_t peer;                           /* a global rank, or NO_PEER */
    uint32_t count;                          /* of its operations */
    uint32_t hash;                           /* of their names, types and sizes */
    uint8_t kind;                            /* enum segment_kind */
    uint8_t place;                           /* among its channel's segments, from 0 */
    float wait_ns;                           /* for peers, during its operations */
    float start_ns, end_ns;                  /* of its last operation, from the step's start */
    /* The same two instants, as shares of the time in which the rank was busy in this step. */
    float start_share, end_share;
};
