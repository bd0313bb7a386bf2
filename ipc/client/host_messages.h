/* Collects messages about hosts, and puts the hosts that have the same message on one line. */
#pragma once

#include "proto/util/buffer.h"
#include "proto/util/table.h"

typedef void (*line_visitor)(void *context, const char *line);

/* All zeros is empty. */
struct host_messages {
    struct table by_text;
    size_t left_out;
};

/* Copies the text, and borrows the label. */
void host_messages_add(struct host_messages *messages, const char *label, const char *text);
/* Each line is "HOSTS: TEXT", in valid UTF-8. */
void host_messages_visit(const struct host_messages *messages, line_visitor visit, void *context);
void host_messages_clear(struct host_messages *messages);
