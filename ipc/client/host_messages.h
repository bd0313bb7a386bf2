/* Collects messages about hosts, and puts the hosts that have the same message on one line. */
#pragma once

#include "proto/util/buffer.h"
#include "proto/util/table.h"

/* All zeros is empty. */
struct host_messages {
    struct table by_text;
    size_t left_out;
};

/* Copies the text, and borrows the label. */
void host_messages_add(struct host_messages *messages, const char *label, const char *text);
/* Appends "HOSTS: TEXT" lines, in the arena, to an array of char *. False when out of memory. */
bool host_messages_write(const struct host_messages *messages, struct arena *arena,
                         struct buffer *lines);
void host_messages_clear(struct host_messages *messages);
