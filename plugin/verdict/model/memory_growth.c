/* Finds a steady rise in a trainer's resident memory. A cache that fills up levels off. */
#include "plugin/verdict/private.h"

#define PARTS 4
/* Allocators take this many steps to reach their size. */
#define SETTLING_STEPS 10

struct reading {
    double step, bytes;
};

struct growth memory_find_growth(const struct rank_steps *rank)
{
    const struct step_row *first = NULL, *last = NULL;
    struct reading least[PARTS] = {0};

    BUFFER_EACH(const struct step_row, row, &rank->steps)
        if (row->resident_bytes && row->number >= SETTLING_STEPS) {
            first = first && row->number > last->number ? first : row;
            last = row;
        }
    if (!first || last->number - first->number < LASTING_STEPS)
        return (struct growth){0};
    /* The least of each part leaves out what a step or a pause needs only for a moment. */
    for (const struct step_row *row = first; row <= last; row++) {
        double share =
            (double)(row->number - first->number) / (double)(last->number - first->number);
        struct reading *part = &least[(size_t)MIN(share * PARTS, PARTS - 1)];

        if (row->resident_bytes && (!part->bytes || (double)row->resident_bytes < part->bytes))
            *part = (struct reading){(double)row->number, (double)row->resident_bytes};
    }
    double grown = least[PARTS - 1].bytes - least[0].bytes;
    if (grown < MAX(LEAST_GROWTH_BYTES, LEAST_SHARE * least[0].bytes))
        return (struct growth){0};
    double step_bytes = grown / (least[PARTS - 1].step - least[0].step);
    for (size_t i = 1; i < PARTS; i++)
        if (!least[i].bytes || least[i].bytes - least[i - 1].bytes <
                                   step_bytes * (least[i].step - least[i - 1].step) / 2)
            return (struct growth){0};
    return (struct growth){(uint64_t)MIN(MAX(step_bytes, 1), (double)INT64_MAX),
                           last->resident_bytes};
}

error_text text_of_growth(struct growth growth)
{
    error_text text;

    error_format(&text, "its memory grew by %s in every step, to %s",
                 text_of_size(growth.step_bytes).text, text_of_size(growth.last_bytes).text);
    return text;
}
