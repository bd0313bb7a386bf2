/* Reads an interpreter's stack: frames such as "main (train.py:12)", outermost first, joined by
 * ';'. */
#pragma once

#include "proto/util/base.h"

#define ABRIDGED_STACK_BYTES 2048

/* Points into the stack's text. */
struct stack_frame {
    const char *text, *file; /* `text` begins with the function */
    int length, function_length, file_length;
    uint32_t line; /* 0 if it has none */
};

/* Takes the frame at `*at`, which may be NULL, and moves on. False after the last. */
bool stack_next_frame(const char **at, struct stack_frame *frame);
bool frame_is_function(const struct stack_frame *frame, const char *function);
/* Whether it is of the job's own code, and not of the standard library or an installed package. */
bool frame_is_own(const struct stack_frame *frame);
/* The innermost such frame. Code with no file, as from `python -c`, counts only if no other does.
 */
bool stack_find_own(const char *stack, struct stack_frame *frame);
/* The part that begins with the last call of that function, or NULL. */
const char *stack_from(const char *stack, const char *function);

/*
 * Keeps the job's own frames. Of each run of other frames it keeps the first and the last few,
 * without their lines or their installation's folder, and puts "..." for the rest. Samples that
 * differ only deep inside a library then have the same text.
 */
char *stack_abridge(const char *stack, char out[ABRIDGED_STACK_BYTES]);
