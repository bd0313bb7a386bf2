/*
 * The notifications from librankscope-dynolog.so to rankscope-relay, over a SOCK_SEQPACKET socket.
 * A packet is a note, the poll's datagram, and then the reply's datagram if that has a config.
 */
#pragma once

#include <stdint.h>

#define NOTE_HEADER_BYTES 40 /* a datagram's header; a reply with only a header has no config */
#define NOTE_MAX_POLL_BYTES 1024
#define NOTE_MAX_REPLY_BYTES (NOTE_HEADER_BYTES + 8192)

struct note {
    int64_t unix_ns; /* when dynolog took the poll, or sent the reply */
    uint32_t pid;    /* of the process that polled, from SCM_CREDENTIALS; 0 if unknown */
    uint32_t poll_size;
    /* 0: no reply. A reply over NOTE_MAX_REPLY_BYTES is left out. */
    uint32_t reply_size;
    uint32_t lost_polls, lost_replies; /* dropped since the last note, as the socket was full */
    uint32_t unused;
};
