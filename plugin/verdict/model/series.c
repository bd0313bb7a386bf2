/* Robust statistics and change points of a series. */
#include "plugin/verdict/model/series.h"

#include "plugin/verdict/private.h"

#include <math.h>

static int by_value(const void *left, const void *right)
{
    return ORDER(*(const double *)left, *(const double *)right);
}

/* Hoare's quickselect. It sorts instead if the pivots keep being bad. */
static double select_nth(double *values, size_t count, size_t nth)
{
    ptrdiff_t low = 0, high = (ptrdiff_t)count - 1;

    for (int round = 0; low < high; round++) {
        double pivot = values[low + (high - low) / 2];
        ptrdiff_t i = low, j = high;

        if (round == 64) {
            qsort(values + low, (size_t)(high - low + 1), sizeof(*values), by_value);
            break;
        }
        while (i <= j) {
            while (values[i] < pivot)
                i++;
            while (values[j] > pivot)
                j--;
            if (i > j)
                break;
            double swapped = values[i];
            values[i++] = values[j];
            values[j--] = swapped;
        }
        if ((ptrdiff_t)nth <= j)
            high = j;
        else if ((ptrdiff_t)nth >= i)
            low = i;
        else
            break;
    }
    return values[nth];
}

double median_of(double *values, size_t count)
{
    return count ? select_nth(values, count, (count - 1) / 2) : 0;
}

static double quantile(struct series series, double share)
{
    if (!series.count)
        return 0;
    memcpy(series.scratch, series.values, series.count * sizeof(double));
    return select_nth(series.scratch, series.count, (size_t)(share * (double)(series.count - 1)));
}

double series_median(struct series series)
{
    return quantile(series, 0.5);
}

static double mean_below(struct series series, double ceiling)
{
    double sum = 0;

    for (size_t i = 0; i < series.count; i++)
        sum += MIN(series.values[i], ceiling);
    return sum / (double)MAX(series.count, 1);
}

double series_mean(struct series series)
{
    return mean_below(series, INFINITY);
}

/* The least over several lags, as a fault that comes every few steps is no jitter. */
double series_jitter(struct series series)
{
    double least = 1;

    for (size_t lag = 1; lag <= SEVERAL + 1 && 2 * lag <= series.count; lag++) {
        for (size_t i = lag; i < series.count; i++) {
            double now = series.values[i], then = series.values[i - lag];

            series.scratch[i - lag] = fabs(now - then) / MAX(MIN(now, then), 1);
        }
        double jitter = median_of(series.scratch, series.count - lag);
        least = MIN(least, jitter);
    }
    return least;
}

/* The standard deviation, from the median difference of neighbours. Rare stalls do not add to it.
 */
static double robust_deviation(struct series series)
{
    for (size_t i = 1; i < series.count; i++)
        series.scratch[i - 1] = fabs(series.values[i] - series.values[i - 1]);
    return series.count > SEVERAL ? median_of(series.scratch, series.count - 1) / 0.954 : 0;
}

/*
 * The larger of two bounds. A z-test allows for noise that is new in each step. The highest mean of
 * a block of the reference allows for noise that lasts, and for rare large values.
 */
double series_least_rise(struct series reference, struct series tested)
{
    size_t count = tested.count;
    /* Winsorized, so that an earlier stall does not hide a later fault. */
    double ceiling = quantile(reference, 1 - OUTLIER_SHARE), mean = mean_below(reference, ceiling);
    size_t block = MAX(1, MIN(count, reference.count / MIN_STEPS));
    double squares = 0, highest = mean;

    for (size_t i = 0; i < reference.count; i++) {
        double difference = MIN(reference.values[i], ceiling) - mean;

        squares += difference * difference;
    }
    for (size_t i = 0; i + block <= reference.count; i += block) {
        double block_mean = mean_below(series_part(reference, i, i + block), ceiling);

        highest = MAX(highest, block_mean);
    }
    double variance = squares / (double)MAX(reference.count - 1, 1);
    /* A short reference may have been quiet by luck. If nothing changed, the rest show its spread.
     */
    double deviation =
        MAX(sqrt(variance), MIN(robust_deviation(tested), LUCK_FACTOR * sqrt(variance)));
    double error = deviation * sqrt(1 / (double)count + 1 / (double)reference.count);
    return MAX(LEAST_Z_SCORE * error, BLOCK_MARGIN * (highest - mean)) + mean -
           series_mean(reference);
}

/* Where the mean most surely rises, or 0. Stalls are cut down, as they are no lasting change. */
static size_t find_rise(struct series series)
{
    double ceiling = quantile(series, 0.9), count = (double)series.count;
    double mean = mean_below(series, ceiling), below = 0, best = 0;
    size_t found = 0;

    for (size_t i = 1; i < series.count; i++) {
        below += mean - MIN(series.values[i - 1], ceiling);
        double score = below * fabs(below) / ((double)i * (count - (double)i));
        if (i >= MIN_STEPS && score > best) {
            best = score;
            found = i;
        }
    }
    return found;
}

size_t series_count_usual(struct series series, double least_ns)
{
    for (int depth = 0; depth < MAX_CHANGES; depth++) {
        size_t at = find_rise(series);

        if (!at)
            break;
        struct series before = series_part(series, 0, at);
        const struct series rest = series_part(series, at, series.count);
        double after = series_median(rest);
        if (after - series_median(before) < least_ns ||
            after - series_mean(before) < series_least_rise(before, rest))
            break;
        /* It rose even sooner, and so few values are no baseline. */
        if (depth && at == MIN_STEPS && 2 * before.values[at - 1] > after + series_median(before))
            break;
        series = before;
    }
    return series.count;
}

double series_lowest_block(struct series series, size_t length)
{
    double lowest = series_mean(series);

    for (size_t i = 0; i + length <= series.count; i += length)
        lowest = MIN(lowest, series_mean(series_part(series, i, i + length)));
    return lowest;
}

/* Kadane's algorithm. */
struct range series_highest_range(struct series series, double level)
{
    struct range best = {0};
    double sum = 0, best_sum = 0;

    for (size_t i = 0, first = 0; i < series.count; i++) {
        sum += series.values[i] - level;
        if (sum > best_sum) {
            best_sum = sum;
            best = (struct range){first, i + 1};
        } else if (sum <= 0) {
            sum = 0;
            first = i + 1;
        }
    }
    return best;
}

double series_typical_peak(struct series series)
{
    size_t count = 0;
    double rest = 0;

    for (size_t i = 0; i < series.count; i++)
        if (series.values[i] > 0)
            rest += (series.scratch[count++] = series.values[i]) / 2;
    if (!count)
        return 0;
    qsort(series.scratch, count, sizeof(double), by_value);
    while (count > 1 && rest > series.scratch[count - 1])
        rest -= series.scratch[--count];
    return series.scratch[count - 1];
}

bool series_rises_steadily(struct series series)
{
    double medians[4];

    if (series.count < COUNT_OF(medians) * MIN_STEPS)
        return false;
    for (size_t i = 0; i < COUNT_OF(medians); i++)
        medians[i] =
            series_median(series_part(series, i * series.count / 4, (i + 1) * series.count / 4));
    /* A straight line rises by a third of the whole from each quarter to the next. */
    double rise = medians[3] - medians[0];
    for (size_t i = 1; i < COUNT_OF(medians); i++)
        if (medians[i] - medians[i - 1] < rise / 8)
            return false;
    return rise > MAX(0, medians[3]) / 3;
}
