/*
 * Builds a rank's steps while it runs. The records come in rounds. A round gives, in order of start
 * time, the records and the open spans that start before its horizon, and then moves to it. A span
 * that was open comes again in each round, until it comes as a finished record.
 */
#pragma once

#include "plugin/verdict/steps/rank_steps.h"

/* The record may start before the last horizon. It is final, even if it is unfinished. */
int live_builder_add(struct rank_steps_builder *builder, const struct rankscope_trainer *trainer,
                     const activity_t *record);
int live_builder_add_open(struct rank_steps_builder *builder,
                          const struct rankscope_trainer *trainer, const activity_t *span,
                          int64_t horizon_ns);
/* Ends the round. Each step that has ended by then has its row. */
int live_builder_reach(struct rank_steps_builder *builder, int64_t horizon_ns);

/* A copy that can be finished, while the original goes on. NULL when out of memory. */
struct rank_steps_builder *live_builder_copy(const struct rank_steps_builder *builder,
                                             const struct rankscope_trainer *trainer);
/* The rows so far. The caller may change only the stacks of its threads. */
struct rank_steps *live_builder_steps(const struct rank_steps_builder *builder);
/* About how much memory it holds. */
size_t live_builder_bytes(const struct rank_steps_builder *builder);

/* Drops the rows that `keeps` refuses, which must keep the last, and what only they needed. */
void live_builder_thin(struct rank_steps_builder *builder,
                       bool (*keeps)(const void *context, const struct step_row *row, size_t index),
                       const void *context);
