/* Between collector.c and processes.c. */
#pragma once

#include "plugin/sources/collector.h"

bool process_has_exited(const struct process *process);
/* Leaves what its ring holds for the next monitor. */
void process_remove(struct collector *collector, struct process *process);
