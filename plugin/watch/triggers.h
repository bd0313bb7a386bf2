/* On a slowdown, a hang or a death, the monitor logs the verdict and saves a trace by itself. */
#pragma once

#include "plugin/watch/step_table.h"

struct triggers;

/* If the settings turn them off, they only tell the table where slowdowns began. */
int triggers_new(struct triggers **triggers, struct service *service, struct step_table *table,
                 error_text *error);
void triggers_free(struct triggers *triggers);
