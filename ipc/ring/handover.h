/*
 * Passes a ring's descriptor to the monitor over a datagram socket, since nng cannot pass one. This
 * is for a monitor that may not use pidfd_getfd: before Linux 5.6, under seccomp or Yama, or
 * without CAP_SYS_PTRACE.
 */
#pragma once

#include "proto/util/base.h"

/* `path` is that of the monitor's main socket. */
int handover_send(const char *path, int ring_fd);
/* Returns a non-blocking socket. The caller must hold the file lock that claims `path`. */
int handover_listen(const char *path, error_text *error);
/* Returns a descriptor and sets its sender's `pid`. -EBADMSG: a stray datagram. Else -EAGAIN. */
int handover_receive(int socket_fd, pid_t *pid);
