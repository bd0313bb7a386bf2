/* A log-linear histogram: values share a bin if their eight leading bits are the same. */
#include "plugin/analysis/histogram.h"

#include "proto/util/base.h"

#include <string.h>

#define KEPT_BITS 8

struct bin {
    uint64_t largest, count;
};

static uint64_t least_in_bin(uint64_t value)
{
    int dropped = MAX(64 - __builtin_clzll(value | 1) - KEPT_BITS, 0);

    return value >> dropped << dropped;
}

bool histogram_add(struct histogram *histogram, uint64_t value, uint64_t count)
{
    size_t used = BUFFER_COUNT(&histogram->bins, struct bin);
    struct bin *bins = histogram->bins.data;
    uint64_t least = least_in_bin(value);
    size_t low = BUFFER_COUNT_BELOW(&histogram->bins, struct bin, largest, least);

    if (low == used || least_in_bin(bins[low].largest) != least) {
        if (!buffer_grow(&histogram->bins, sizeof(struct bin)))
            return false;
        bins = histogram->bins.data;
        memmove(&bins[low + 1], &bins[low], (used - low) * sizeof(struct bin));
        bins[low] = (struct bin){0};
    }
    bins[low].largest = MAX(bins[low].largest, value);
    bins[low].count += count;
    return true;
}

bool histogram_merge(struct histogram *histogram, const struct histogram *other)
{
    BUFFER_EACH(const struct bin, bin, &other->bins)
        if (!histogram_add(histogram, bin->largest, bin->count))
            return false;
    return true;
}

uint64_t histogram_percentile(const struct histogram *histogram, unsigned percent)
{
    unsigned __int128 total = 0, seen = 0;

    BUFFER_EACH(const struct bin, bin, &histogram->bins)
        total += bin->count;
    BUFFER_EACH(const struct bin, bin, &histogram->bins) {
        seen += bin->count;
        if (seen * 100 >= total * percent)
            return bin->largest;
    }
    return 0;
}

void histogram_free(struct histogram *histogram)
{
    buffer_free(&histogram->bins);
}
