/* The default spool, a folder in the monitor's state folder. */
#pragma once

#include "plugin/core/config.h"
#include "plugin/core/log.h"

int default_spool_make(const struct config *config, struct log *log, error_text *error);
/* Only a private monitor's, and if it is empty. No later monitor has that socket, or that spool. */
void default_spool_remove(const struct config *config, struct log *log);
