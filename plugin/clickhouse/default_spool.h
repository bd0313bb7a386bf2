/* The default spool, a folder in the monitor's state folder. */
#pragma once

#include "plugin/core/config.h"
#include "plugin/core/log.h"

int default_spool_make(const struct config *config, struct log *log, error_text *error);
/* Removes the spool if it is empty and the monitor is private, as no later monitor will use it. */
void default_spool_remove(const struct config *config, struct log *log);
