/* On a slowdown, a hang or a death, the monitor logs the verdict and saves a trace by itself. */
#pragma once

#include "plugin/service/service.h"

struct triggers;

/* Leaves it NULL if the settings turn the triggers off. triggers_free() accepts that. */
int triggers_new(struct triggers **triggers, struct service *service, error_text *error);
void triggers_free(struct triggers *triggers);
