/*
 * Keeps a rank's latest rows, its first, a sample of those between, and those around the onset of
 * each slowdown. The sample is chosen by step number, so that all ranks and nodes keep the same.
 */
#include "plugin/watch/retention.h"

#include "plugin/verdict/steps/sample.h"

#define ROWS_PER_THINNING 128
#define MIN_RECENT_ROWS 32
#define ONSET_STEPS 48 /* on each side */
/* A finding near its threshold may be absent from a verdict or two. */
#define ONSET_VERDICTS 4

struct choice {
    const struct retention *retention;
    size_t first_end, recent_first; /* indexes */
    bool keeps_unpublished;
};

static uint64_t distance(uint64_t a, uint64_t b)
{
    return MAX(a, b) - MIN(a, b);
}

static bool is_near_onset(const struct retention *retention, const struct step_row *row)
{
    for (size_t i = 0; i < MAX_ONSETS; i++)
        if (retention->onsets[i].verdicts_left &&
            distance(row->number, retention->onsets[i].step) <= ONSET_STEPS)
            return true;
    return false;
}

static bool keeps(const void *context, const struct step_row *row, size_t index)
{
    const struct choice *choice = context;
    const struct retention *retention = choice->retention;

    if (index < choice->first_end || index >= choice->recent_first)
        return true;
    if (choice->keeps_unpublished && row->start_ns + row->wall_ns > retention->unpublished_from_ns)
        return true;
    return step_is_in_sample(row->number, retention->sample_level) || is_near_onset(retention, row);
}

static size_t count_sample(const struct rank_steps *rank, const struct choice *choice)
{
    size_t count = 0;

    for (size_t i = choice->first_end; i < choice->recent_first; i++)
        count += step_is_in_sample(rank_steps_at(rank, i)->number, choice->retention->sample_level);
    return count;
}

/* The first rows and the sample shrink with `recent`. */
static void thin(struct retention *retention, struct rank_steps_builder *builder, size_t recent,
                 bool keeps_unpublished)
{
    const struct rank_steps *rank = live_builder_steps(builder);
    size_t count = rank_steps_count(rank);
    const struct choice choice = {retention,
                                  BASELINE_FIRST_STEPS * MIN(recent, RECENT_ROWS) / RECENT_ROWS,
                                  count - MIN(count, recent), keeps_unpublished};

    while (count_sample(rank, &choice) > BASELINE_SAMPLE_STEPS * recent / RECENT_ROWS)
        retention->sample_level++;
    live_builder_thin(builder, keeps, &choice);
    retention->kept_rows = rank_steps_count(rank);
}

void retention_apply(struct retention *retention, struct rank_steps_builder *builder)
{
    if (rank_steps_count(live_builder_steps(builder)) >= retention->kept_rows + ROWS_PER_THINNING)
        thin(retention, builder, RECENT_ROWS, retention->unpublished_from_ns != 0);
}

bool retention_halve(struct retention *retention, struct rank_steps_builder *builder)
{
    size_t count = rank_steps_count(live_builder_steps(builder));

    thin(retention, builder, MAX(count * 2 / 5, MIN_RECENT_ROWS), false);
    return retention->kept_rows < count;
}

void retention_age_onsets(struct retention *retention)
{
    for (size_t i = 0; i < MAX_ONSETS; i++)
        retention->onsets[i].verdicts_left -= retention->onsets[i].verdicts_left > 0;
}

void retention_keep_onset(struct retention *retention, uint64_t step)
{
    struct onset *place = retention->onsets;

    for (struct onset *onset = retention->onsets; onset < retention->onsets + MAX_ONSETS; onset++) {
        if (onset->verdicts_left && distance(step, onset->step) <= ONSET_STEPS / 2) {
            onset->verdicts_left = ONSET_VERDICTS;
            return;
        }
        place = onset->verdicts_left < place->verdicts_left ? onset : place;
    }
    /* The costliest findings come first, and keep their places. */
    if (place->verdicts_left < ONSET_VERDICTS)
        *place = (struct onset){step, ONSET_VERDICTS};
}
