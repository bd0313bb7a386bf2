/* A binary min-heap of pointers, for k-way merges. Set `is_before`, and free `items` after use. */
#pragma once

#include "proto/util/buffer.h"

struct heap {
    bool (*is_before)(const void *left, const void *right);
    struct buffer items; /* of void * */
};

/* NULL if the heap is empty. */
static inline void *heap_top(const struct heap *heap)
{
    return heap->items.size ? *(void **)heap->items.data : NULL;
}

/* False when out of memory. */
bool heap_push(struct heap *heap, void *item);
void heap_pop(struct heap *heap);
/* Restores the order after the top item's key has grown. */
void heap_sift_down(struct heap *heap);
