/* Who is at the other end of a TCP connection, as the kernel knows it. */
#pragma once

#include "ipc/transport/server.h"

struct tcp_peer {
    struct peer peer;
    uint32_t inode;  /* of its socket */
    bool is_on_host; /* its process was not found, but can be in no container */
};

/* Gives the uid. -EREMOTE: not of this network namespace. Else it has gone, or cannot be told. */
int tcp_peer_identify(int fd, struct tcp_peer *peer);
/* Gives the pid and gid of a process of that user that holds the socket. It searches /proc. */
void tcp_peer_find_process(void *tcp_peer);
