/* Percentiles of durations, in memory that does not grow with their number. */
#pragma once

#include "proto/util/buffer.h"

/* All zeros is an empty histogram. */
struct histogram {
    struct buffer bins; /* only the bins that are not empty, in order of value */
};

/* Adding and merging return false when out of memory. */
bool histogram_add(struct histogram *histogram, uint64_t value, uint64_t count);
bool histogram_merge(struct histogram *histogram, const struct histogram *other);
/* Returns a value that was added, less than 1% above the nearest-rank percentile. p100 is exact. */
uint64_t histogram_percentile(const struct histogram *histogram, unsigned percent);
void histogram_free(struct histogram *histogram);
