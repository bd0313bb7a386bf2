/* Sorted lists that share one bound. */
#include "decoders/ascend/report_index.h"

#include "proto/util/base.h"
#include "proto/util/bound.h"
#include "proto/util/buffer.h"

#define MAX_OWNERS BOUND(4096, 2)
/* Threads report nearly in order. A note that is further out than this is left out. */
#define MAX_DISORDER BOUND(4096, 4)

struct note_list {
    struct entry entry;
    uint64_t owner;
    struct buffer notes;
    uint64_t forgotten;
    size_t cursor; /* just after the latest range, where the next usually begins */
};

static size_t length_of(const struct note_list *list)
{
    return BUFFER_COUNT(&list->notes, struct note);
}

static struct note_list *find(struct notes *notes, uint64_t owner)
{
    if (!notes->recent || notes->recent->owner != owner)
        notes->recent = table_find(&notes->lists, &owner, sizeof(owner));
    return notes->recent;
}

static void remove_list(struct notes *notes, struct note_list *list)
{
    notes->count -= length_of(list);
    notes->recent = NULL;
    buffer_free(&list->notes);
    table_remove(&notes->lists, list);
}

static void forget(struct notes *notes, struct note_list *list, size_t count)
{
    struct buffer rest = {0};

    buffer_drop_front(&list->notes, count * sizeof(struct note));
    list->forgotten += count;
    list->cursor -= MIN(list->cursor, count);
    notes->count -= count;
    if (list->notes.capacity > 4 * list->notes.size &&
        buffer_append(&rest, list->notes.data, list->notes.size)) {
        buffer_free(&list->notes);
        list->notes = rest;
    }
}

static void make_room(struct notes *notes)
{
    struct note_list *longest = table_oldest(&notes->lists);

    TABLE_EACH(note_list, list, &notes->lists)
        if (length_of(list) > length_of(longest))
            longest = list;
    forget(notes, longest, (length_of(longest) + 1) / 2);
}

void notes_add(struct notes *notes, uint64_t owner, const struct note *note, size_t limit)
{
    struct note_list *list = find(notes, owner);
    struct note *items;
    size_t count, at;

    if (!list) {
        if (table_count(&notes->lists) >= MAX_OWNERS)
            remove_list(notes, table_oldest(&notes->lists));
        list = table_add(&notes->lists, &owner, sizeof(owner), sizeof(*list));
        if (!list)
            return;
        list->owner = owner;
    }
    if (notes->count >= limit)
        make_room(notes);
    at = count = length_of(list);
    if (count && ((struct note *)list->notes.data)[count - 1].ns > note->ns)
        at = BUFFER_COUNT_BELOW(&list->notes, struct note, ns, note->ns + 1);
    if (count - at > MAX_DISORDER || !buffer_grow(&list->notes, sizeof(*note)))
        return;
    items = list->notes.data;
    if (at < count)
        memmove(&items[at + 1], &items[at], (count - at) * sizeof(*note));
    items[at] = *note;
    notes->count++;
}

struct note_range notes_between(struct notes *notes, uint64_t owner, int64_t from_ns, int64_t to_ns)
{
    struct note_list *list = notes->count ? find(notes, owner) : NULL;
    const struct note *items;
    size_t count, first, end;

    if (!list || !length_of(list))
        return (struct note_range){0};
    items = list->notes.data;
    count = length_of(list);
    first = list->cursor;
    if ((first && items[first - 1].ns >= from_ns) || (first < count && items[first].ns < from_ns))
        first = BUFFER_COUNT_BELOW(&list->notes, struct note, ns, from_ns);
    end = first + (first < count && items[first].ns <= to_ns);
    if (end < count && items[end].ns <= to_ns)
        end = BUFFER_COUNT_BELOW(&list->notes, struct note, ns, to_ns + 1);
    list->cursor = end;
    return (struct note_range){items + first, end - first, list->forgotten + first};
}

void notes_remove(struct notes *notes, const struct note_range *range)
{
    struct note_list *list = notes->recent;
    struct note *end = (struct note *)list->notes.data + list->cursor;

    memmove(end - range->count, end, (length_of(list) - list->cursor) * sizeof(*end));
    list->notes.size -= range->count * sizeof(*end);
    list->cursor -= range->count;
    notes->count -= range->count;
}

void notes_free(struct notes *notes)
{
    TABLE_EACH(note_list, list, &notes->lists)
        remove_list(notes, list);
}
