/*
 * The messages between the monitor and its symbolizer, over SOCK_SEQPACKET. A request carries two
 * descriptors, of /proc/PID/maps and /proc/PID/root. The reply is a name for each address, each
 * ended by a NUL; an address outside every mapped file has an empty one.
 */
#pragma once

#include <stdint.h>
#include <sys/socket.h>

#define SYMBOLIZER_FRAMES 64
#define SYMBOL_BYTES 160

struct symbolizer_request {
    int32_t pid;
    uint32_t count;
    uint64_t addresses[SYMBOLIZER_FRAMES];
};

union symbolizer_descriptors {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(2 * sizeof(int))];
};
