/* Groups hosts by their remark. */
#include "ipc/client/host_messages.h"

#include "proto/util/host_list.h"

#include <stdio.h>

#define MAX_HOST_MESSAGES 32

struct host_message {
    struct entry entry;
    struct buffer labels;
};

void host_messages_add(struct host_messages *host_messages, const char *label, const char *text)
{
    struct host_message *host_message = table_get(&host_messages->by_text, text, strlen(text),
                                                  sizeof(*host_message), MAX_HOST_MESSAGES);

    host_messages->left_out +=
        !host_message || !buffer_append(&host_message->labels, &label, sizeof(label));
}

static bool add_line(struct arena *arena, struct buffer *lines, const char *text)
{
    char *line = arena_text(arena, text);

    return *line && buffer_append(lines, &line, sizeof(line));
}

bool host_messages_write(const struct host_messages *host_messages, struct arena *arena,
                         struct buffer *lines)
{
    char hosts[200], line[1024];

    TABLE_EACH(host_message, host_message, &host_messages->by_text) {
        host_list_fold(hosts, sizeof(hosts), host_message->labels.data,
                       BUFFER_COUNT(&host_message->labels, char *));
        snprintf(line, sizeof(line), "%s: %s", hosts, (const char *)table_key(host_message));
        if (!add_line(arena, lines, line))
            return false;
    }
    snprintf(line, sizeof(line), "%zu more note(s) on hosts are left out", host_messages->left_out);
    return !host_messages->left_out || add_line(arena, lines, line);
}

void host_messages_clear(struct host_messages *host_messages)
{
    TABLE_EACH(host_message, host_message, &host_messages->by_text)
        buffer_free(&host_message->labels);
    table_clear(&host_messages->by_text);
    host_messages->left_out = 0;
}
