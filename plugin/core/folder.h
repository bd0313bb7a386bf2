/* The monitor is often root, so it writes only in folders of its own. */
#pragma once

#include "proto/base.h"

#include <sys/types.h>

/* Makes it with `mode` if it is not there. Returns its descriptor, or a negative errno. */
int folder_open_own(const char *path, mode_t mode, error_text *error);
