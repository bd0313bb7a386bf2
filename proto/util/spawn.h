/* Starts the helper programs of lib/rankscope. */
#pragma once

#include <limits.h>
#include <sys/types.h>

enum spawn_flags {
    SPAWN_KEEP_STDERR = 1,     /* otherwise it is /dev/null, as standard output always is */
    SPAWN_UNBLOCK_SIGNALS = 2, /* otherwise the program has the calling thread's mask */
};

/* Finds a helper beside the calling library, which holds in a build tree as when installed. */
int spawn_find_program(char path[PATH_MAX], const char *name);
/* Runs argv[0] with `stdin_fd` as its standard input. It inherits no descriptor above 2. */
int spawn_program(char *const argv[], char *const environment[], int stdin_fd, unsigned flags,
                  pid_t *pid);
