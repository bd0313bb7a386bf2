/* Groups hosts by the text of their message. */
#include "ipc/client/host_messages.h"

#include "proto/util/host_list.h"
#include "proto/util/text.h"

#include <stdio.h>

#define MAX_HOST_MESSAGES 32

struct host_message {
    struct entry entry;
    struct buffer labels;
};

void host_messages_add(struct host_messages *messages, const char *label, const char *text)
{
    struct host_message *message =
        table_get(&messages->by_text, text, strlen(text), sizeof(*message), MAX_HOST_MESSAGES);

    if (!message || !buffer_append(&message->labels, &label, sizeof(label)))
        messages->left_out++;
}

void host_messages_visit(const struct host_messages *messages, line_visitor visit, void *context)
{
    char hosts[200], line[1024], repaired[TEXT_REPAIRED_SIZE(sizeof(line))];

    TABLE_EACH(host_message, message, &messages->by_text) {
        host_list_fold(hosts, sizeof(hosts), message->labels.data,
                       BUFFER_COUNT(&message->labels, char *));
        snprintf(line, sizeof(line), "%s: %s", hosts, (const char *)table_key(message));
        visit(context, text_repair(repaired, sizeof(repaired), line));
    }
    snprintf(line, sizeof(line), "%zu more note(s) on hosts are left out", messages->left_out);
    if (messages->left_out)
        visit(context, line);
}

void host_messages_clear(struct host_messages *messages)
{
    TABLE_EACH(host_message, message, &messages->by_text)
        buffer_free(&message->labels);
    table_clear(&messages->by_text);
    messages->left_out = 0;
}
