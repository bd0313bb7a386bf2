/* One trainer's part of a trace: its window, and its places in the store. */
#pragma once

#include "plugin/service/devices.h"
#include "proto/codec/chunk.h"

#define NOT_YET INT64_MAX

struct part {
    struct part *prev, *next;
    struct service *service;
    struct trainer *trainer;
    int64_t from_ns, to_ns;
    uint64_t first_step, last_step; /* where the window is one of steps */
    int64_t since_ns[CLASS_COUNT]; /* when the probes began to give each class; 0 if they did not */
    enum live_source device;
    uint64_t device_serial; /* the request to its device source that the window waits for */
    bool in_full, with_stacks, with_samples, is_closed, has_chunk, has_sample;
    struct store_cursor records, detail, unfinished;
};

struct page_totals {
    uint64_t records, lost;
};

/* With `past`, it begins with what the store holds from `from_ns` on. NULL when out of memory. */
struct part *part_new(struct service *service, struct trainer *trainer, int64_t from_ns, bool past,
                      const struct kernel_demand *demand, bool with_samples,
                      enum live_source device);
void part_free(struct part *part);
/* After a drain with open spans: takes those, and nothing that comes later. */
void part_close(struct part *part);

uint64_t part_backlog(const struct part *part);
/* Whether it has given all that it ever will. */
bool part_is_spent(const struct part *part);
/* Appends at most one chunk to `page`. Looks at no more than `*budget` records, and counts it down.
 */
int part_read(struct part *part, struct selection *selection, int64_t clock_offset_ns,
              struct chunk_builder *builder, size_t *budget, struct buffer *page,
              struct page_totals *totals);
