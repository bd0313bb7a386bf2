/* Statistics of a series of times, one for each step. `scratch` has room for as many values. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct series {
    const double *values;
    size_t count;
    double *scratch;
};

static inline struct series series_part(struct series series, size_t first, size_t end)
{
    return (struct series){series.values + first, end - first, series.scratch};
}

/* Each is 0 for an empty series. */
double series_mean(struct series series);
double series_median(struct series series);
/* The median share by which a value differs from an earlier one. */
double series_jitter(struct series series);

/* By how much the mean of `tested` must exceed the reference's, to be more than chance. */
double series_least_rise(struct series reference, struct series tested);
/*
 * How many values come before the series first rose for good, by at least `least_ns` and by more
 * than chance; all of them if it never did. This is binary segmentation by the CUSUM statistic.
 */
size_t series_count_usual(struct series series, double least_ns);

struct range {
    size_t first, end;
};

/* The least mean of any of its blocks of that length. */
double series_lowest_block(struct series series, size_t length);

/* The maximum subarray of the values less `level`. It is empty if no value is above that. */
struct range series_highest_range(struct series series, double level);
/* Half of the sum of the positive values is in those that are at least this large. */
double series_typical_peak(struct series series);
/* Whether each quarter of it is clearly above the one before. */
bool series_rises_steadily(struct series series);
