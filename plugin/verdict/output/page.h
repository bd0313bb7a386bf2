/* Writes a verdict as one self-contained HTML page of bounded size. */
#pragma once

#include "plugin/verdict/verdict.h"

/* Fails only when out of memory; the caller checks the stream. */
int page_write(FILE *out, const struct verdict *verdict);
