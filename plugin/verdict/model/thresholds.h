/* Every threshold of the verdict, with its unit and its reason. */
#pragma once

#include "proto/util/base.h"

/* Slowdowns */

/* Steps. Fewer say nothing of a job's health. */
#define MIN_STEPS 4
/* Steps. What comes less often is a single event. */
#define SEVERAL 3

/* Hangs */

/* A step is overdue after so many steps' length, and at least so long. */
#define HANG_STEPS 5
#define HANG_NS SECOND_NS
