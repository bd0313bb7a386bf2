/* A cumulative sum of the steps' excess over a slowly moving mean. */
#include "plugin/core/step_time_detector.h"

#define LEARNING_STEPS 4
#define FIRST_LOOK_STEPS 30
#define MAX_LOOKS 16
/* A job whose steps vary by themselves gets a few looks, and then one in so many steps. */
#define LOOKS_IN_A_ROW 6
#define STEPS_FOR_A_LOOK 200
/* Beyond those it must have lost this many times more. */
#define STRAINED_FACTOR 4
#define LEAST_DEBT_NS (40 * MS_NS)
#define STILL_STEPS 5
#define STILL_NS (1200 * MS_NS)
#define STILL_AT_START_NS (10 * SECOND_NS)
#define MAX_PATIENCE_NS (600 * SECOND_NS)

static int64_t debt_limit_ns(const struct step_time_detector *step_times)
{
    return MAX(step_times->usual_ns * 3 / 4, LEAST_DEBT_NS);
}

static bool is_strained(const struct step_time_detector *step_times)
{
    return step_times->strain > (LOOKS_IN_A_ROW - 1) * STEPS_FOR_A_LOOK;
}

void step_time_detector_add_step(struct step_time_detector *step_times, int64_t start_ns,
                                 int64_t end_ns)
{
    int64_t length_ns = end_ns - start_ns, excess_ns = length_ns - step_times->usual_ns;

    step_times->stepped_ns = end_ns;
    step_times->latest_ns += (length_ns - step_times->latest_ns) / 4;
    step_times->patience_ns = 0;
    step_times->strain -= step_times->strain > 0;
    if (++step_times->steps <= LEARNING_STEPS || !step_times->usual_ns) {
        step_times->usual_ns = step_times->latest_ns = length_ns;
        return;
    }
    step_times->debt_ns = MAX(0, step_times->debt_ns + excess_ns - step_times->usual_ns / 32);
    if (!step_times->debt_ns)
        step_times->looks = 0;
    /* The mean follows the end of a warm-up at once, and does not follow a slowdown. */
    if (excess_ns < -step_times->usual_ns / 5)
        step_times->usual_ns += excess_ns / 4;
    else if (step_times->debt_ns < debt_limit_ns(step_times) / 4)
        step_times->usual_ns +=
            excess_ns / (int64_t)MIN(step_times->steps - LEARNING_STEPS + 1, 32);
}

bool step_time_detector_is_slow(const struct step_time_detector *step_times)
{
    return step_times->debt_ns >=
               debt_limit_ns(step_times) * (is_strained(step_times) ? STRAINED_FACTOR : 1) ||
           (!step_times->was_looked_at && step_times->steps >= FIRST_LOOK_STEPS);
}

bool step_time_detector_stands_still(const struct step_time_detector *step_times, int64_t now_ns)
{
    int64_t limit_ns = step_times->steps > 1 ? MAX(STILL_NS, STILL_STEPS * step_times->usual_ns)
                                             : STILL_AT_START_NS;

    return now_ns - step_times->stepped_ns >= MAX(limit_ns, step_times->patience_ns);
}

void step_time_detector_note_look(struct step_time_detector *step_times, int64_t now_ns)
{
    int64_t still_ns = now_ns - step_times->stepped_ns;

    step_times->was_looked_at |= step_times->steps >= FIRST_LOOK_STEPS;
    if (step_time_detector_stands_still(step_times, now_ns))
        step_times->patience_ns = still_ns + MIN(still_ns / 2, MAX_PATIENCE_NS);
    if (step_times->debt_ns >= debt_limit_ns(step_times) / 2 && !is_strained(step_times))
        step_times->strain += STEPS_FOR_A_LOOK;
    step_times->debt_ns = MIN(step_times->debt_ns, debt_limit_ns(step_times) * 2 / 3);
    if (step_times->debt_ns && ++step_times->looks >= MAX_LOOKS)
        step_time_detector_accept(step_times);
}

void step_time_detector_look_again(struct step_time_detector *step_times, int64_t now_ns,
                                   int64_t within_ns)
{
    step_times->patience_ns =
        MIN(step_times->patience_ns, now_ns - step_times->stepped_ns + within_ns);
}

void step_time_detector_accept(struct step_time_detector *step_times)
{
    step_times->usual_ns = step_times->debt_ns ? step_times->latest_ns : step_times->usual_ns;
    step_times->debt_ns = 0;
    step_times->looks = 0;
}
