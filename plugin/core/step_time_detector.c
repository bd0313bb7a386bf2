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

static int64_t debt_limit_ns(const struct pace *pace)
{
    return MAX(pace->usual_ns * 3 / 4, LEAST_DEBT_NS);
}

static bool is_strained(const struct pace *pace)
{
    return pace->strain > (LOOKS_IN_A_ROW - 1) * STEPS_FOR_A_LOOK;
}

void pace_add_step(struct pace *pace, int64_t start_ns, int64_t end_ns)
{
    int64_t length_ns = end_ns - start_ns, excess_ns = length_ns - pace->usual_ns;

    pace->stepped_ns = end_ns;
    pace->latest_ns += (length_ns - pace->latest_ns) / 4;
    pace->patience_ns = 0;
    pace->strain -= pace->strain > 0;
    if (++pace->steps <= LEARNING_STEPS || !pace->usual_ns) {
        pace->usual_ns = pace->latest_ns = length_ns;
        return;
    }
    pace->debt_ns = MAX(0, pace->debt_ns + excess_ns - pace->usual_ns / 32);
    if (!pace->debt_ns)
        pace->looks = 0;
    /* The mean follows the end of a warm-up at once, and does not follow a slowdown. */
    if (excess_ns < -pace->usual_ns / 5)
        pace->usual_ns += excess_ns / 4;
    else if (pace->debt_ns < debt_limit_ns(pace) / 4)
        pace->usual_ns += excess_ns / (int64_t)MIN(pace->steps - LEARNING_STEPS + 1, 32);
}

bool pace_is_slow(const struct pace *pace)
{
    return pace->debt_ns >= debt_limit_ns(pace) * (is_strained(pace) ? STRAINED_FACTOR : 1) ||
           (!pace->was_looked_at && pace->steps >= FIRST_LOOK_STEPS);
}

bool pace_stands_still(const struct pace *pace, int64_t now_ns)
{
    int64_t limit_ns =
        pace->steps > 1 ? MAX(STILL_NS, STILL_STEPS * pace->usual_ns) : STILL_AT_START_NS;

    return now_ns - pace->stepped_ns >= MAX(limit_ns, pace->patience_ns);
}

void pace_note_look(struct pace *pace, int64_t now_ns)
{
    int64_t still_ns = now_ns - pace->stepped_ns;

    pace->was_looked_at |= pace->steps >= FIRST_LOOK_STEPS;
    if (pace_stands_still(pace, now_ns))
        pace->patience_ns = still_ns + MIN(still_ns / 2, MAX_PATIENCE_NS);
    if (pace->debt_ns >= debt_limit_ns(pace) / 2 && !is_strained(pace))
        pace->strain += STEPS_FOR_A_LOOK;
    pace->debt_ns = MIN(pace->debt_ns, debt_limit_ns(pace) * 2 / 3);
    if (pace->debt_ns && ++pace->looks >= MAX_LOOKS)
        pace_accept(pace);
}

void pace_look_again(struct pace *pace, int64_t now_ns, int64_t within_ns)
{
    pace->patience_ns = MIN(pace->patience_ns, now_ns - pace->stepped_ns + within_ns);
}

void pace_accept(struct pace *pace)
{
    pace->usual_ns = pace->debt_ns ? pace->latest_ns : pace->usual_ns;
    pace->debt_ns = 0;
    pace->looks = 0;
}
