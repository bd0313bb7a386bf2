/* Finds the user and the process at the other end of a local TCP connection. */
#pragma once

#include "ipc/transport/server.h"

struct tcp_peer {
    struct peer peer;
    uint32_t inode;  /* of the peer's socket */
    bool is_on_host; /* the peer's process was not found, but cannot be in a container */
};

/* Sets the peer's uid and inode. Returns -EREMOTE if the peer is outside this network namespace,
 * and another error if the peer cannot be identified. */
int tcp_peer_identify(int fd, struct tcp_peer *peer);
/* After tcp_peer_identify(): searches /proc for a process of the peer's user that holds the socket,
 * and sets the pid and gid. The argument is a struct tcp_peer. */
void tcp_peer_find_process(void *tcp_peer);
/* Takes a sockaddr_in or a sockaddr_in6. */
bool tcp_address_is_loopback(const void *address);
