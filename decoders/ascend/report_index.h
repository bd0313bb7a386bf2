/* Keeps what the host said during its launches, in order of time, until the device has run them. */
#pragma once

#include "proto/util/table.h"

#include <stdbool.h>
#include <stdint.h>

struct note {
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

/* A list for each owner, such as a thread. All zeros is empty. */
struct notes {
    struct table lists;
    struct note_list *recent;
    size_t count;
};

struct note_range {
    const struct note *first; /* valid until the next is added */
    size_t count;
    uint64_t earlier; /* how many of the owner's came before, forgotten ones included */
};

/* At `limit` notes, the older half of the longest list is forgotten. */
void notes_add(struct notes *notes, uint64_t owner, const struct note *note, size_t limit);
/* Bounds included. */
struct note_range notes_between(struct notes *notes, uint64_t owner, int64_t from_ns,
                                int64_t to_ns);
/* Takes out the range that was found last. */
void notes_remove(struct notes *notes, const struct note_range *range);
void notes_free(struct notes *notes);
