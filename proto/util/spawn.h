/* Starts the helper programs of lib/rankscope. */
#pragma once

#include "proto/util/base.h"

/* Finds a helper beside the calling library, which holds in a build tree as when installed. */
int spawn_find_program(char path[PATH_MAX], const char *name);
/*
 * Runs argv[0] with `stdin_fd` as its standard input, and no descriptor above 2. Its output goes to
 * /dev/null. A service keeps standard error and blocks no signal; others get the caller's mask.
 */
int spawn_program(char *const argv[], char *const environment[], int stdin_fd, bool is_service,
                  pid_t *pid);
