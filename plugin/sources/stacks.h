/* Turns the probes' stacks into text. No address of the kernel's is ever part of it. */
#pragma once

#include "bpf/shared.h"
#include "plugin/sources/symbolizer.h"
#include "proto/record/activity.h"

#include <stdio.h>

/* Set `symbolizer.log`; the rest starts as zeros. */
struct stack_namer {
    struct symbolizer symbolizer;
    struct table user_names;
    int64_t user_names_since_ns;
    struct buffer kernel_symbols, kernel_names;
    FILE *kernel_listing; /* while those are being read */
    bool is_awake;
    char user_text[SYMBOLIZER_FRAMES * SYMBOL_BYTES], kernel_text[4096];
};

/* Reads a millisecond's worth of the kernel's symbols. Returns whether it now has them all. */
bool stack_namer_wake(struct stack_namer *namer);
/* Frees them, and all else. */
void stack_namer_rest(struct stack_namer *namer);
/*
 * Sets the span's two stacks, which are valid until the next call. With NULL, for a thread that
 * left its CPU before stacks were asked for, it takes what /proc has: of the user's, the innermost
 * frame.
 */
void stack_namer_name(struct stack_namer *namer, uid_t uid, const struct probe_stacks *stacks,
                      activity_t *span);
