/* Records Linux's events for trainers through the BPF probes. If the probes are off or failed to
 * load, nothing is recorded, and every function but kernel_hooks() may still be called. */
#pragma once

#include "bpf/probes.h"
#include "plugin/core/registry.h"

enum event_class {
    CLASS_SCHEDULER,
    CLASS_MEMORY,
    CLASS_COUNT,
};

/* What one trace asks of the probes. */
struct kernel_demand {
    bool classes[CLASS_COUNT];
    bool full_detail, stacks;
};

struct kernel_source;

/* Why the probes are not loaded, or NULL if they are. */
const char *kernel_why_missing(const struct kernel_source *kernel);
/* Returns an array of HOOK_COUNT hooks (groups of BPF programs), each saying whether it works. Call
 * it only if kernel_why_missing() returns NULL. */
const struct hook *kernel_hooks(const struct kernel_source *kernel);
/* Since when the probes have recorded this class of events; 0 while the class is off. */
int64_t kernel_on_since_ns(const struct kernel_source *kernel, enum event_class event_class);
/* The trainer for which the probes follow this process, or NULL. */
struct trainer *kernel_trainer_of(const struct kernel_source *kernel, pid_t pid);
/* The number of the ring that has the trainer's events, or -1 if the probes do not follow it. */
int kernel_ring_of(const struct kernel_source *kernel, const struct trainer *trainer);

/*
 * Makes the probes record the trainer's process and its descendants, except those that belong to
 * other trainers. Call it again if the trainer's rank or device changes.
 */
void kernel_follow(struct kernel_source *kernel, struct trainer *trainer);
/* Follows the Ascend driver's kernel threads for the trainer's devices. Bit N is device N. */
void kernel_add_devices(struct kernel_source *kernel, const struct trainer *trainer, uint64_t mask);
/* Adds a trace's demand (`change` is 1) or withdraws it (-1). The probes record whatever the
 * settings or any current demand ask for. */
void kernel_demand(struct kernel_source *kernel, const struct kernel_demand *demand, int change);
/*
 * Stacks need Linux's symbols, and loading them all at once would block the loop. Each call loads
 * some more. Returns whether the probes are now ready for `demand`.
 */
bool kernel_prepare(struct kernel_source *kernel, const struct kernel_demand *demand);

/* Counts the traces that want this trainer's stacks. `change` is 1 or -1. */
void kernel_want_stacks(struct kernel_source *kernel, struct trainer *trainer, int change);

/* Makes the probes write out their batched spans, so that the next collector_drain() reads every
 * span of the trainer that has ended by now. */
void kernel_flush(const struct kernel_source *kernel, const struct trainer *trainer);
