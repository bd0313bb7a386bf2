/* Between collector.c and processes.c. */
#pragma once

#include "plugin/sources/agent_ring.h"
#include "plugin/sources/processes.h"

struct process {
    struct entry entry;
    struct process *prev, *next; /* among its trainer's */
    struct collector *collector;
    struct agent_source source;
    uint64_t start_ticks;
    bool owes_ring; /* it has been asked to send it */
    int pidfd;      /* -1 on a kernel that has none; then /proc is polled */
    struct event *on_exit;
};

bool process_has_exited(const struct process *process);
/* Leaves what its ring holds for the next monitor. */
void process_remove(struct process *process);
