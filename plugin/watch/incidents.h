/* The folder of saved incidents. Over its quota, the user with the most loses their oldest. */
#pragma once

#include "plugin/core/config.h"
#include "plugin/core/log.h"

#include <limits.h>

/*
 * At start-up: makes an existing folder private, and moves in the traces that version 0.1.0 kept
 * beside the socket. If others need the configured folder too, `incident_dir` becomes a folder in
 * it. Failures are logged.
 */
void incidents_prepare(struct config *config, struct log *log);

/* Copies the trace that `fd` holds to a new file, whose path it gives. It blocks on the disk. */
int incident_save(const struct config *config, int fd, const char *outcome, uid_t uid,
                  const struct container *container, const char *job, char path[PATH_MAX],
                  error_text *error);
