/* Starts the helper programs of lib/rankscope. */
#pragma once

#include "proto/util/base.h"

/* Gives the path rankscope/NAME beside the calling library, in a build tree or installed. */
int spawn_find_program(char path[PATH_MAX], const char *name);
/*
 * Runs argv[0] with `stdin_fd` as its standard input, no descriptor above 2, and its output sent to
 * /dev/null. With `is_service` it keeps stderr and blocks no signal; else it inherits the signal
 * mask.
 */
int spawn_program(char *const argv[], char *const environment[], int stdin_fd, bool is_service,
                  pid_t *pid);
