/* What many hosts have to say, with those that say the same on one line. */
#pragma once

#include "proto/util/buffer.h"
#include "proto/util/table.h"

/* All zeros is none. */
struct remarks {
    struct table by_text;
    size_t left_out;
};

/* Copies the text, and borrows the label. */
void remarks_add(struct remarks *remarks, const char *label, const char *text);
/* Appends "HOSTS: TEXT" lines, which are in the arena, to an array of char *. False without memory.
 */
bool remarks_write(const struct remarks *remarks, struct arena *arena, struct buffer *lines);
void remarks_clear(struct remarks *remarks);
