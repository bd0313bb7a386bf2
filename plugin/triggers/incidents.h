/* The folder of saved incidents, which keeps within its quota: the user with most loses the oldest.
 */
#pragma once

#include "plugin/core/config.h"

#include <limits.h>

/* Copies the trace that `fd` holds to a new file, whose path it gives. It blocks on the disk. */
int incident_save(const struct config *config, int fd, const char *outcome, uid_t uid,
                  const char *job, char path[PATH_MAX], error_text *error);
