/* A verdict as one HTML page that needs nothing else. Its size is bounded. */
#pragma once

#include "plugin/verdict/verdict.h"

/* Fails only when out of memory; the caller checks the stream. */
int page_write(FILE *out, const struct verdict *verdict);
