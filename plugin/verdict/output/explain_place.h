/* A place in the job's code, for the outputs. */
#pragma once

#include "plugin/verdict/support.h"

/* "log_metrics, train.py:212". Empty if the stack, which may be NULL, has none of the job's code.
 */
error_text text_of_place(const char *stack, bool with_callers);
/* " at", the innermost frame, and the innermost of the job's own if that is another. */
void write_standing(const char *stack, FILE *out);
/* The finding's `details`. */
const char *explain_place(struct verdict *verdict, const struct finding *finding);
/* These write members of an object, each after a comma: `where`, and also `stack` and `waitsOn`. */
void json_where(FILE *out, const char *stack);
void json_place(FILE *out, const struct place *place);
