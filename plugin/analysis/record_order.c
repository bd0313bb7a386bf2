/* A merge sort. Records arrive nearly in order, from which qsort() gains nothing. */
#include "plugin/analysis/record_order.h"

#define RUN 16

static void sort_run(struct slot *slots, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        const struct slot slot = slots[i];
        size_t at = i;

        for (; at && slot_order(&slot, &slots[at - 1]) < 0; at--)
            slots[at] = slots[at - 1];
        slots[at] = slot;
    }
}

static void merge(struct slot *out, const struct slot *right, const struct slot *end,
                  struct slot *spare)
{
    const struct slot *left = spare, *left_end;

    if (slot_order(right - 1, right) <= 0)
        return;
    while (slot_order(out, right) <= 0)
        out++;
    left_end = mempcpy(spare, out, (size_t)(right - out) * sizeof(*out));
    while (left < left_end)
        *out++ = right < end && slot_order(right, left) < 0 ? *right++ : *left++;
}

bool slots_sort(struct slot *slots, size_t count, struct buffer *spare)
{
    spare->size = 0;
    if (!buffer_grow(spare, count * sizeof(*slots)))
        return false;
    for (size_t at = 0; at < count; at += RUN)
        sort_run(slots + at, MIN(RUN, count - at));
    for (size_t run = RUN; run < count; run *= 2)
        for (size_t at = 0; at + run < count; at += 2 * run)
            merge(slots + at, slots + at + run, slots + MIN(at + 2 * run, count), spare->data);
    return true;
}
