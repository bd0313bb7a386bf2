/*
 * The node's step table: a row for each trainer and step, built on the loop as the records arrive.
 * It has memory of its own, so what the store evicts is no loss to it.
 */
#pragma once

#include "plugin/service/service.h"
#include "plugin/verdict/verdict.h"

struct step_table;

/* Call it before the first trainer is added. Free the table even on failure. */
int step_table_new(struct step_table **table, struct service *service, error_text *error);
void step_table_free(struct step_table *table);
/* As collector_on_check(), whose place the table has taken. */
void step_table_on_check(struct step_table *table, bool (*check)(void *context), void *context);

/* Notes the trainer's state for step_table_take(). Call it just after DRAIN_WITH_OPEN. */
void step_table_mark(struct step_table *table, struct trainer *trainer);
/*
 * The trainer's rows and final state, in Unix time: at its mark if that is recent, or else now. The
 * caller owns the result. NULL when out of memory.
 */
struct rank_steps *step_table_take(struct step_table *table, struct trainer *trainer,
                                   struct step_window window);

/* Keeps the rows around the first step of each slowdown in the verdict on the trainer's job. */
void step_table_note_verdict(struct step_table *table, const struct trainer *trainer,
                             const struct verdict *verdict);
/* Keeps, while there is memory, each of the trainer's rows that ends after this monotonic time. */
void step_table_keep_after(struct step_table *table, const struct trainer *trainer, int64_t ns);

/* What the rows and the waiting records hold. */
size_t step_table_bytes(const struct step_table *table);
