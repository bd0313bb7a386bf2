/* Keeps a cumulative sum (CUSUM) of how far each step exceeds a slow mean plus 1/32 of it. */
#include "plugin/core/step_time_detector.h"

#define LEARNING_STEPS 4
#define FIRST_CHECK_STEPS 30
#define MAX_CHECKS_PER_SLOWDOWN 16
/* Limits the checks of a job whose steps always vary: a burst, then one per STEPS_PER_CHECK. */
#define BURST_CHECKS 6
#define STEPS_PER_CHECK 200
/* While checks are rate-limited, the threshold is this many times higher. */
#define RATE_LIMITED_FACTOR 4
#define MIN_THRESHOLD_NS (40 * MS_NS)
/* So that a job with long steps is checked at each slow one. */
#define MAX_THRESHOLD_NS (500 * MS_NS)
/* A long step drains the bucket as so many steps of this length would. */
#define DRAIN_NS (100 * MS_NS)
#define STALL_STEPS 5
#define STALL_NS (1200 * MS_NS)
#define STALL_AT_START_NS (10 * SECOND_NS)
#define MAX_BACKOFF_GROWTH_NS (600 * SECOND_NS)

static int64_t threshold_ns(const struct step_time_detector *detector)
{
    return MIN(MAX(detector->usual_ns * 3 / 4, MIN_THRESHOLD_NS), MAX_THRESHOLD_NS);
}

static bool is_rate_limited(const struct step_time_detector *detector)
{
    return detector->bucket > (BURST_CHECKS - 1) * STEPS_PER_CHECK;
}

void step_time_detector_add_step(struct step_time_detector *detector, int64_t start_ns,
                                 int64_t end_ns)
{
    int64_t length_ns = end_ns - start_ns, excess_ns = length_ns - detector->usual_ns;

    detector->stepped_ns = end_ns;
    detector->latest_ns += (length_ns - detector->latest_ns) / 4;
    detector->stall_backoff_ns = 0;
    detector->bucket -= (unsigned)MIN(detector->bucket, MAX(length_ns / DRAIN_NS, 1));
    if (++detector->steps <= LEARNING_STEPS || !detector->usual_ns) {
        detector->usual_ns = detector->latest_ns = length_ns;
        return;
    }
    detector->cusum_ns = MAX(0, detector->cusum_ns + excess_ns - detector->usual_ns / 32);
    if (!detector->cusum_ns)
        detector->checks = 0;
    /* The mean follows the end of a warm-up at once, and does not follow a slowdown. */
    if (excess_ns < -detector->usual_ns / 5)
        detector->usual_ns += excess_ns / 4;
    else if (detector->cusum_ns < threshold_ns(detector) / 4)
        detector->usual_ns += excess_ns / (int64_t)MIN(detector->steps - LEARNING_STEPS + 1, 32);
}

bool step_time_detector_is_slow(const struct step_time_detector *detector)
{
    int factor = is_rate_limited(detector) ? RATE_LIMITED_FACTOR : 1;

    if (!detector->had_first_check && detector->steps >= FIRST_CHECK_STEPS)
        return true;
    return detector->cusum_ns >= threshold_ns(detector) * factor;
}

bool step_time_detector_has_risen(const struct step_time_detector *detector)
{
    return detector->cusum_ns >= threshold_ns(detector);
}

bool step_time_detector_is_stalled(const struct step_time_detector *detector, int64_t now_ns)
{
    int64_t limit_ns =
        detector->steps > 1 ? MAX(STALL_NS, STALL_STEPS * detector->usual_ns) : STALL_AT_START_NS;

    return now_ns - detector->stepped_ns >= MAX(limit_ns, detector->stall_backoff_ns);
}

void step_time_detector_note_check(struct step_time_detector *detector, int64_t now_ns)
{
    int64_t stall_ns = now_ns - detector->stepped_ns;

    detector->had_first_check |= detector->steps >= FIRST_CHECK_STEPS;
    if (step_time_detector_is_stalled(detector, now_ns))
        detector->stall_backoff_ns = stall_ns + MIN(stall_ns / 2, MAX_BACKOFF_GROWTH_NS);
    if (detector->cusum_ns >= threshold_ns(detector) / 2 && !is_rate_limited(detector))
        detector->bucket += STEPS_PER_CHECK;
    detector->cusum_ns = MIN(detector->cusum_ns, threshold_ns(detector) * 2 / 3);
    if (detector->cusum_ns && ++detector->checks >= MAX_CHECKS_PER_SLOWDOWN)
        step_time_detector_rebase(detector);
}

void step_time_detector_recheck_within(struct step_time_detector *detector, int64_t now_ns,
                                       int64_t within_ns)
{
    detector->stall_backoff_ns =
        MIN(detector->stall_backoff_ns, now_ns - detector->stepped_ns + within_ns);
}

void step_time_detector_rebase(struct step_time_detector *detector)
{
    detector->usual_ns = detector->cusum_ns ? detector->latest_ns : detector->usual_ns;
    detector->cusum_ns = 0;
    detector->checks = 0;
}
