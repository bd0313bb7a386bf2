/* Flattens the nested ranges of passes and optimizers into a list of changes. */
#include "plugin/analysis/phases.h"

#include <string.h>

const char *const phase_names[PHASE_COUNT] = {
    "dataloader", "forward", "backward", "optimizer", "communication", "between", "other",
};

enum phase phase_of_record(const activity_t *record)
{
    if (record->kind != RANKSCOPE_MARKER || record->source_kind != RANKSCOPE_HOST ||
        strcmp(record->domain ?: "", DOMAIN_PHASE) != 0)
        return PHASE_COUNT;
    for (enum phase phase = PHASE_FORWARD; phase <= PHASE_OPTIMIZER; phase++)
        if (!strcmp(record->name ?: "", phase_names[phase]))
            return phase;
    return strcmp(record->name ?: "", "evaluate") ? PHASE_COUNT : PHASE_FORWARD;
}

static size_t count_until(const struct phase_line *line, int64_t ns)
{
    size_t count = line->count;

    while (count && line->changes[count - 1].ns > ns)
        count--;
    return count;
}

static enum phase phase_after(const struct phase_line *line, size_t count)
{
    return count ? line->changes[count - 1].phase : PHASE_OTHER;
}

enum phase phase_line_at(const struct phase_line *line, int64_t ns)
{
    return phase_after(line, count_until(line, ns));
}

bool phase_line_make_room(struct phase_line *line, int64_t ns)
{
    size_t past = MAX(count_until(line, ns), 1) - 1;

    line->count -= past;
    memmove(line->changes, line->changes + past, line->count * sizeof(*line->changes));
    return line->count + 2 <= COUNT_OF(line->changes);
}

void phase_line_add(struct phase_line *line, enum phase phase, int64_t from_ns, int64_t to_ns)
{
    size_t first = count_until(line, from_ns - 1), end = count_until(line, to_ns);
    enum phase following = phase_after(line, end);

    memmove(line->changes + first + 2, line->changes + end,
            (line->count - end) * sizeof(*line->changes));
    line->count += first + 2 - end;
    line->changes[first] = (struct phase_change){from_ns, phase};
    line->changes[first + 1] = (struct phase_change){to_ns, following};
}

void phase_line_divide(const struct phase_line *line, int64_t from_ns, int64_t to_ns, double share,
                       double phases_ns[PHASE_COUNT])
{
    for (size_t next = count_until(line, from_ns); from_ns < to_ns; next++) {
        int64_t until_ns = next < line->count ? MIN(line->changes[next].ns, to_ns) : to_ns;
        enum phase phase = phase_after(line, next);

        if (phase == PHASE_OTHER && !phases_ns[PHASE_FORWARD])
            phase = PHASE_BETWEEN;
        phases_ns[phase] += share * (double)(until_ns - from_ns);
        from_ns = until_ns;
    }
}
