/* Keeps small host reports sorted by time, so that those made during a launch can be looked up. */
#pragma once

#include "decoders/ascend/private.h"

struct report {
    int64_t ns; /* never negative */
    union {
        struct {
            uint64_t name_hash, type_hash;
        } op;
        struct collective_info {
            uint64_t count, algorithm_hash, group_hash;
            uint8_t data_type;
        } collective;
        struct {
            int64_t end_ns;
            bool is_master;
        } call;
    };
};

/* One sorted list for each owner, such as a thread. All zeros is empty. */
struct report_index {
    struct table lists;
    struct report_list *last_used;
    size_t count;
};

struct report_range {
    const struct report *first; /* valid until a report is added or removed */
    size_t count;
    uint64_t earlier; /* how many of the owner's reports precede `first`, even if evicted */
};

/* When the index holds `limit` reports, the older half of its longest list is evicted. */
void report_index_add(struct report_index *index, uint64_t owner, const struct report *report,
                      size_t limit);
/* The owner's reports with times from `from_ns` to `to_ns`, both inclusive. */
struct report_range report_index_find(struct report_index *index, uint64_t owner, int64_t from_ns,
                                      int64_t to_ns);
/* Removes the reports of `range`, which must be the result of the last report_index_find(). */
void report_index_remove(struct report_index *index, const struct report_range *range);
void report_index_free(struct report_index *index);
