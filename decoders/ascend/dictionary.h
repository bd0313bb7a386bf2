/* Parses the runtime's text dictionaries, and looks up names by hash, by type and by task id. */
#pragma once

#include "decoders/ascend/private.h"

#define MAX_NAME_LINE 2048
#define NAME_CHANNELS 3

struct dictionary {
    struct table tables[NAME_CHANNELS];
    uint64_t version; /* rises whenever a name may have changed */
    size_t bytes;
    struct name_line {
        size_t length; /* past the limit, the rest of the line is cut off */
        char text[MAX_NAME_LINE + 1];
    } lines[NAME_CHANNELS];
};

/* The next two return how many lines were unreadable, or did not fit in the dictionary. */
uint64_t dictionary_feed(struct dictionary *dictionary, enum rankscope_channel channel,
                         const char *data, size_t size);
uint64_t dictionary_end_line(struct dictionary *dictionary, enum rankscope_channel channel);
void dictionary_free(struct dictionary *dictionary);

/* These lookups return NULL for an unknown id. A name is valid until `version` changes. */
const char *dictionary_by_hash(const struct dictionary *dictionary, uint64_t hash);
const char *dictionary_by_type(const struct dictionary *dictionary, uint32_t level, uint32_t type);
const char *dictionary_by_task(const struct dictionary *dictionary, uint32_t task_id);
