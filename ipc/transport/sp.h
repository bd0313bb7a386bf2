/* nng's REQ/REP wire format (SP: scalability protocols), and the addresses of both ends. */
#pragma once

#include "control.pb-c.h"
#include "proto/util/base.h"
#include "proto/util/buffer.h"

#include <endian.h>
#include <string.h>
#include <sys/un.h>

#define SP_GREETING_BYTES 8
#define SP_REQ_GREETING "\0SP\0\0\x30\0"
#define SP_REP_GREETING "\0SP\0\0\x31\0"

/*
 * A message is a head (the byte 1 and a 64-bit length), then 4-byte hops, then the body. The hops
 * are the ids that route the reply back. The last is the request's id, and has its top bit set.
 */
#define SP_HEAD_BYTES 9
#define SP_TLS_HEAD_BYTES 8 /* over TCP, the head is only the length */
#define SP_HOP_BYTES 4
#define SP_LAST_HOP 0x80

#define MAX_REQUEST_BYTES (64 * KIB)
#define REQUEST_TOO_LARGE "the request is too large; the limit is 64 KiB"
#define MAX_RESPONSE_BYTES (16 * MIB)
#define MAX_JOB_BYTES 255

/* Names the socket to which an agent sends its ring if the monitor may not use pidfd_getfd(). */
#define RING_SOCKET_SUFFIX ".ring"

static inline void sp_put_head(uint8_t *head, uint64_t length)
{
    head[0] = 1;
    memcpy(head + 1, &(uint64_t){htobe64(length)}, sizeof(length));
}

/* The length of what follows a head of either size, or UINT64_MAX if this is no head. */
static inline uint64_t sp_message_length(const uint8_t *head, size_t head_bytes)
{
    uint64_t length;

    if (head_bytes == SP_HEAD_BYTES && head[0] != 1)
        return UINT64_MAX;
    memcpy(&length, head + head_bytes - sizeof(length), sizeof(length));
    return be64toh(length);
}

static inline uint64_t sp_get_head(const uint8_t *head)
{
    return sp_message_length(head, SP_HEAD_BYTES);
}

/* Appends a head of either size, and returns room for the `length` bytes after it, or NULL. */
uint8_t *sp_append_message(struct buffer *out, size_t head_bytes, size_t length);

/* Convert between a negative errno and the protocol's error code. */
Rankscope__V1__Error__Code sp_error_code_of(int result);
int sp_errno_of(Rankscope__V1__Error__Code code);

/* `given` if it is not NULL, else $RANKSCOPE_SOCKET, else the default. */
const char *socket_path(const char *given);
/* Fails if the path, with room for the ring socket's suffix, is too long for a socket. */
int socket_address(struct sockaddr_un *address, const char *path, const char *suffix,
                   error_text *error);
/* A connected socket that does not block, or a negative errno. Never waits. */
int socket_connect(const char *path, error_text *error);
/* Succeeds also when the backlog is full, as it is for a moment when a whole job registers. */
int socket_check_listening(const char *path, error_text *error);
