/* The kernel as a source of records. Where there are no probes, each call does nothing. */
#pragma once

#include "bpf/probes.h"
#include "plugin/core/registry.h"
#include "plugin/sources/stacks.h"

#include <rankscope/device.h>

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

struct kernel_source {
    struct registry *registry;
    struct probes *probes;
    error_text missing; /* why there are none */
    int wanted[CLASS_COUNT], wanted_in_full, wanted_with_stacks;
    struct stack_namer namer;
    int64_t on_since_ns[CLASS_COUNT]; /* 0 while the class is off */
    int64_t drained_ns;
    bool follows_driver[RANKSCOPE_MAX_DEVICES];
};

/* Fails only if the configuration requires BPF. */
int kernel_source_open(struct kernel_source *kernel, struct registry *registry, error_text *error);
void kernel_source_close(struct kernel_source *kernel);

/*
 * Follows the trainer's process and its descendants, except those that are other trainers'. Call it
 * again if the trainer's rank or device changes.
 */
void kernel_follow(struct kernel_source *kernel, struct trainer *trainer);
/*
 * The Ascend driver submits a device's tasks on kernel threads, whose delays are a trainer's. Gives
 * them to the oldest trainer that was seen to use the device, else to the oldest that named it.
 */
void kernel_follow_drivers(struct kernel_source *kernel);
void kernel_release(struct kernel_source *kernel, struct trainer *trainer);
/* The probes do what the configuration and the live demands ask together. `change` is 1 or -1. */
void kernel_demand(struct kernel_source *kernel, const struct kernel_demand *demand, int change);
/*
 * A demand for stacks is met only once the kernel's symbols are read, which is too slow to do in
 * one go. Each call does a little, and returns whether the demand is now met.
 */
bool kernel_prepare(struct kernel_source *kernel, const struct kernel_demand *demand);

/* Which trainers a demand for stacks is about. */
void kernel_want_stacks(struct kernel_source *kernel, struct trainer *trainer, int change);

/* The next drain then has every span of the trainer that has ended by now. */
void kernel_flush(const struct kernel_source *kernel, const struct trainer *trainer);
/* With `note_open`, kernel_each_open() is then up to date. */
void kernel_drain(struct kernel_source *kernel, bool note_open);
void kernel_each_open(const struct kernel_source *kernel, const struct trainer *trainer,
                      activity_sink sink, void *context);
