/* A monitor inside this process, on a socket of its own, with a client connected to it. */
#pragma once

#include "proto/util/base.h"

#include <rankscope/client.h>
#include <rankscope/monitor.h>

struct private_monitor {
    char folder[64], socket[100];
    struct rankscope_monitor *monitor;
    struct rankscope_client *client;
};

/* Call private_monitor_stop() even on failure. `config_path` and `setting`, which is one
 * "key=value", may be NULL. */
int private_monitor_start(struct private_monitor *own, const char *config_path, const char *setting,
                          error_text *error);
void private_monitor_stop(struct private_monitor *own);

/* Raises the soft limit to the hard one: a monitor needs descriptors per trainer and per CPU. */
void raise_descriptor_limit(void);
/* A rankscope_log_fn that writes to standard error. */
void log_to_terminal(void *unused, enum rankscope_log_level level, const char *line);
