/* The Linux kernel as a source of records. Without BPF probes, each call does nothing. */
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

/* Why there are no probes, or NULL if there are. */
const char *kernel_why_missing(const struct kernel_source *kernel);
/* HOOK_COUNT of them. There must be probes. */
const struct hook *kernel_hooks(const struct kernel_source *kernel);
/* 0 while the class is off. */
int64_t kernel_on_since_ns(const struct kernel_source *kernel, enum event_class event_class);
/* The trainer for which the probes follow this process, or NULL. */
struct trainer *kernel_trainer_of(const struct kernel_source *kernel, pid_t pid);
/* The number of the ring that has the trainer's events, or -1 if the probes do not follow it. */
int kernel_ring_of(const struct kernel_source *kernel, const struct trainer *trainer);

/*
 * Follows the trainer's process and its descendants, except those that are other trainers'. Call it
 * again if the trainer's rank or device changes.
 */
void kernel_follow(struct kernel_source *kernel, struct trainer *trainer);
/* Follows the driver's threads of the devices that the trainer was seen to use, a bit for each. */
void kernel_add_devices(struct kernel_source *kernel, const struct trainer *trainer, uint64_t mask);
/* The probes serve the union of the settings and all current demands. `change` is 1 or -1. */
void kernel_demand(struct kernel_source *kernel, const struct kernel_demand *demand, int change);
/*
 * A demand for stacks needs the kernel's symbols, which are too slow to load at once. Each call
 * loads some, and returns whether the probes can now serve the demand.
 */
bool kernel_prepare(struct kernel_source *kernel, const struct kernel_demand *demand);

/* Counts the traces that want this trainer's stacks. `change` is 1 or -1. */
void kernel_want_stacks(struct kernel_source *kernel, struct trainer *trainer, int change);

/* The next drain then has every span of the trainer that has ended by now. */
void kernel_flush(const struct kernel_source *kernel, const struct trainer *trainer);
