/* Finds the user and the process at the other end of a local TCP connection. */
#pragma once

#include "ipc/transport/server.h"

struct tcp_peer {
    struct peer peer;
    uint32_t inode;  /* of its socket */
    bool is_on_host; /* its process was not found, but can be in no container */
};

/* Gives the uid. -EREMOTE if it is outside this network namespace; other errors if unknown. */
int tcp_peer_identify(int fd, struct tcp_peer *peer);
/* Gives the pid and gid of a process of that user that holds the socket. It searches /proc. */
void tcp_peer_find_process(void *tcp_peer);
/* Takes a sockaddr_in or a sockaddr_in6. */
bool tcp_address_is_loopback(const void *address);
