/* Turns the probes' stacks into text. The text never holds an address of the Linux kernel. */
#pragma once

#include "bpf/shared.h"
#include "plugin/core/log.h"
#include "proto/record/activity.h"

struct stack_namer *stack_namer_new(struct log *log);
void stack_namer_free(struct stack_namer *namer);
/* Loads about a millisecond's worth of the kernel's symbols. Returns whether all are loaded. */
bool stack_namer_load_some(struct stack_namer *namer);
/* Frees all symbols, and stops the symbolizer's helpers. */
void stack_namer_unload(struct stack_namer *namer);
/*
 * Sets the span's kernel and user stacks, which are valid until the next call. `stacks` is NULL for
 * a thread that left its CPU before stacks were wanted. The stacks then come from /proc, which
 * gives only one user frame.
 */
void stack_namer_name(struct stack_namer *namer, uid_t uid, const struct probe_stacks *stacks,
                      activity_t *span);
