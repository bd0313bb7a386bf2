/* Keeps a sorted array of reports for each owner, with a cursor for lookups in order of time. */
#include "decoders/ascend/report_index.h"

#define MAX_OWNERS BOUND(4096, 2)
/* Threads report nearly in order. A report that is further out of order than this is dropped. */
#define MAX_DISORDER BOUND(4096, 4)

struct report_list {
    struct entry entry;
    uint64_t owner;
    struct buffer reports;
    uint64_t evicted;
    size_t cursor; /* the end of the last range found, where the next usually begins */
};

static size_t length_of(const struct report_list *list)
{
    return BUFFER_COUNT(&list->reports, struct report);
}

static struct report_list *find_list(struct report_index *index, uint64_t owner)
{
    if (!index->last_used || index->last_used->owner != owner)
        index->last_used = table_find(&index->lists, &owner, sizeof(owner));
    return index->last_used;
}

static void remove_list(struct report_index *index, struct report_list *list)
{
    index->count -= length_of(list);
    index->last_used = NULL;
    buffer_free(&list->reports);
    table_remove(&index->lists, list);
}

static void make_room(struct report_index *index)
{
    struct report_list *longest = table_oldest(&index->lists);
    struct buffer shrunk = {0};

    TABLE_EACH(report_list, list, &index->lists)
        if (length_of(list) > length_of(longest))
            longest = list;
    size_t count = (length_of(longest) + 1) / 2;
    buffer_drop_front(&longest->reports, count * sizeof(struct report));
    longest->evicted += count;
    longest->cursor -= MIN(longest->cursor, count);
    index->count -= count;
    if (longest->reports.capacity <= 4 * longest->reports.size)
        return;
    if (buffer_append(&shrunk, longest->reports.data, longest->reports.size)) {
        buffer_free(&longest->reports);
        longest->reports = shrunk;
    }
}

void report_index_add(struct report_index *index, uint64_t owner, const struct report *report,
                      size_t limit)
{
    struct report_list *list = find_list(index, owner);

    if (!list) {
        if (table_count(&index->lists) >= MAX_OWNERS)
            remove_list(index, table_oldest(&index->lists));
        list = table_add(&index->lists, &owner, sizeof(owner), sizeof(*list));
        if (!list)
            return;
        list->owner = owner;
    }
    if (index->count >= limit)
        make_room(index);
    size_t count = length_of(list), at = count;
    if (count && ((struct report *)list->reports.data)[count - 1].ns > report->ns)
        at = BUFFER_COUNT_BELOW(&list->reports, struct report, ns, report->ns + 1);
    if (count - at > MAX_DISORDER)
        return;
    if (!buffer_grow(&list->reports, sizeof(*report)))
        return;
    struct report *items = list->reports.data;
    if (at < count)
        memmove(&items[at + 1], &items[at], (count - at) * sizeof(*report));
    items[at] = *report;
    index->count++;
}

struct report_range report_index_find(struct report_index *index, uint64_t owner, int64_t from_ns,
                                      int64_t to_ns)
{
    struct report_list *list = index->count ? find_list(index, owner) : NULL;

    if (!list || !length_of(list))
        return (struct report_range){0};
    const struct report *items = list->reports.data;
    size_t count = length_of(list);
    size_t first = list->cursor;
    /* Binary search only if the range does not begin at the cursor, or has several reports. */
    if ((first && items[first - 1].ns >= from_ns) || (first < count && items[first].ns < from_ns))
        first = BUFFER_COUNT_BELOW(&list->reports, struct report, ns, from_ns);
    size_t end = first + (first < count && items[first].ns <= to_ns);
    if (end < count && items[end].ns <= to_ns)
        end = BUFFER_COUNT_BELOW(&list->reports, struct report, ns, to_ns + 1);
    list->cursor = end;
    return (struct report_range){items + first, end - first, list->evicted + first};
}

void report_index_remove(struct report_index *index, const struct report_range *range)
{
    struct report_list *list = index->last_used;
    struct report *end = (struct report *)list->reports.data + list->cursor;

    memmove(end - range->count, end, (length_of(list) - list->cursor) * sizeof(*end));
    list->reports.size -= range->count * sizeof(*end);
    list->cursor -= range->count;
    index->count -= range->count;
}

void report_index_free(struct report_index *index)
{
    TABLE_EACH(report_list, list, &index->lists)
        remove_list(index, list);
}
