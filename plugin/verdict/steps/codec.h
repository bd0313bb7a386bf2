/* A rank's steps as the RankSteps message of steps.proto. */
#pragma once

#include "plugin/verdict/steps/rank_steps.h"

#define RANK_STEPS_VERSION 1

/* The names under which shares and contributions are stored. None may ever change. */
extern const char *const category_names[CONTRIBUTION_TYPE_COUNT];

/*
 * Appends a message with the rows from `first` to before `end`. Without the final state, it has
 * only the contributors and communicators that those rows name, and no members. False when out of
 * memory.
 */
bool rank_steps_encode(const struct rank_steps *rank, size_t first, size_t end,
                       bool with_final_state, struct buffer *out);
/* Appends all of it as fields of a trace file, each of a size that readers take. */
bool rank_steps_append_to_trace(const struct rank_steps *rank, struct buffer *out);

/*
 * The caller owns `*out`, which has `lacks_final_state` unless the message has one. Returns
 * -EBADMSG for damaged bytes, and -ENOTSUP for a later version. See also rank_steps_join().
 */
int rank_steps_decode(struct rank_steps **out, const void *data, size_t size);

/* Moves every instant, as when the wall clock has been set. */
void rank_steps_shift_times(struct rank_steps *rank, int64_t shift_ns);
