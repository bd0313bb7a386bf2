/* A binary min-heap, stored as an array of pointers. */
#include "proto/util/heap.h"

bool heap_push(struct heap *heap, void *item)
{
    size_t at = BUFFER_COUNT(&heap->items, void *);

    if (!buffer_grow(&heap->items, sizeof(item)))
        return false;
    void **items = heap->items.data;
    for (; at && heap->is_before(item, items[(at - 1) / 2]); at = (at - 1) / 2)
        items[at] = items[(at - 1) / 2];
    items[at] = item;
    return true;
}

void heap_sift_down(struct heap *heap)
{
    size_t count = BUFFER_COUNT(&heap->items, void *), at = 0;
    void **items = heap->items.data, *item = items[0];

    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        if (child + 1 < count && heap->is_before(items[child + 1], items[child]))
            child++;
        if (!heap->is_before(items[child], item))
            break;
        items[at] = items[child];
    }
    items[at] = item;
}

void heap_pop(struct heap *heap)
{
    void **items = heap->items.data;

    heap->items.size -= sizeof(void *);
    items[0] = items[BUFFER_COUNT(&heap->items, void *)];
    heap_sift_down(heap);
}
