/* The runtime's text dictionaries: names by hash, by level and type, and by task id. */
#pragma once

#include "proto/util/table.h"

#include <rankscope/device.h>
#include <stdbool.h>

#define MAX_NAME_LINE 2048
#define NAME_CHANNELS 3

struct names {
    struct table tables[NAME_CHANNELS];
    size_t bytes;
    struct name_line {
        size_t length; /* past the limit, the rest of the line is cut off */
        char text[MAX_NAME_LINE + 1];
    } lines[NAME_CHANNELS];
};

/* Both return how many lines were unreadable, or were refused because the table is full. */
uint64_t names_feed(struct names *names, enum rankscope_channel channel, const char *data,
                    size_t size);
uint64_t names_end_line(struct names *names, enum rankscope_channel channel);
void names_free(struct names *names);

/* NULL if there is none. Valid until the next line is taken. */
const char *names_by_hash(const struct names *names, uint64_t hash);
const char *names_by_type(const struct names *names, uint32_t level, uint32_t type);
const char *names_by_task(const struct names *names, uint32_t task_id);
