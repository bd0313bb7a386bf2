/* What many hosts have to say, with those that say the same on one line. */
#pragma once

#include "proto/util/buffer.h"
#include "proto/util/table.h"

/* All zeros is none. */
struct host_messages {
    struct table by_text;
    size_t left_out;
};

/* Copies the text, and borrows the label. */
void host_messages_add(struct host_messages *host_messages, const char *label, const char *text);
/* Appends "HOSTS: TEXT" lines, which are in the arena, to an array of char *. False without memory.
 */
bool host_messages_write(const struct host_messages *host_messages, struct arena *arena,
                         struct buffer *lines);
void host_messages_clear(struct host_messages *host_messages);
