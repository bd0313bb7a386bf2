/* Groups hosts by their remark. */
#include "ipc/client/host_messages.h"

#include "proto/util/host_list.h"

#include <stdio.h>

#define MAX_REMARKS 32

struct remark {
    struct entry entry;
    struct buffer labels;
};

void remarks_add(struct remarks *remarks, const char *label, const char *text)
{
    struct remark *remark =
        table_get(&remarks->by_text, text, strlen(text), sizeof(*remark), MAX_REMARKS);

    remarks->left_out += !remark || !buffer_append(&remark->labels, &label, sizeof(label));
}

static bool add_line(struct arena *arena, struct buffer *lines, const char *text)
{
    char *line = arena_text(arena, text);

    return *line && buffer_append(lines, &line, sizeof(line));
}

bool remarks_write(const struct remarks *remarks, struct arena *arena, struct buffer *lines)
{
    char hosts[200], line[1024];

    TABLE_EACH(remark, remark, &remarks->by_text) {
        host_list_fold(hosts, sizeof(hosts), remark->labels.data,
                       BUFFER_COUNT(&remark->labels, char *));
        snprintf(line, sizeof(line), "%s: %s", hosts, (const char *)table_key(remark));
        if (!add_line(arena, lines, line))
            return false;
    }
    snprintf(line, sizeof(line), "%zu more note(s) on hosts are left out", remarks->left_out);
    return !remarks->left_out || add_line(arena, lines, line);
}

void remarks_clear(struct remarks *remarks)
{
    TABLE_EACH(remark, remark, &remarks->by_text)
        buffer_free(&remark->labels);
    table_clear(&remarks->by_text);
    remarks->left_out = 0;
}
