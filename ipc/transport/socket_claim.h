/* Makes a socket path safe to listen on, and keeps a second monitor off it. */
#pragma once

#include "proto/util/base.h"

/* Returns a descriptor that holds the lock. Stale sockets are removed; nothing else is. */
int socket_claim(const char *path, error_text *error);
/* Removes the sockets and the lock file, and closes `lock_fd`. */
void socket_release(const char *path, int lock_fd);
