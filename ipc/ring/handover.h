/*
 * Passes a ring's descriptor over a datagram socket, which nng cannot. It serves where the monitor
 * may not use pidfd_getfd: before Linux 5.6, under seccomp or Yama, or without CAP_SYS_PTRACE.
 */
#pragma once

#include "proto/util/base.h"

/* `path` is that of the monitor's main socket. */
int handover_send(const char *path, int ring_fd);
/* Returns a socket that does not block. The caller holds the path's lock. */
int handover_listen(const char *path, error_text *error);
/* Returns the next descriptor with its sender, -EBADMSG for a stray datagram, or -EAGAIN. */
int handover_receive(int socket_fd, pid_t *pid);
