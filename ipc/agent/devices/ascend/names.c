/* Turns hashed texts, type names and pieces of dictionaries into lines for the replay log. */
#include "ipc/agent/devices/ascend/private.h"

#include <inttypes.h>
#include <stdio.h>

static struct {
    pthread_mutex_t lock; /* guards `lines`, one for each dictionary */
    struct partial_line {
        size_t length;
        char text[RING_LINE_BYTES];
    } lines[RANKSCOPE_CHANNEL_TASK_NAMES - RANKSCOPE_CHANNEL_HASH_NAMES + 1];
} * state;
WIPED_ON_FORK(state)

/* Appends `text` to the `start` bytes in `line` and logs the line. Line breaks become spaces. */
static void define(enum rankscope_channel channel, uint64_t key, uint64_t value, char *line,
                   size_t start, const char *text, size_t length)
{
    size_t end = start + MIN(length, RING_LINE_BYTES - 1 - start);

    for (size_t i = start; i < end; i++, text++)
        line[i] = (char)(*text == '\n' ? ' ' : *text);
    line[end] = '\n';
    replay_log_define(channel, key, value, line, end + 1);
}

uint64_t rankscope_report_hash(const char *text, size_t length)
{
    uint64_t id = name_hash(text, length);
    char line[RING_LINE_BYTES];

    if (text && length && agent_is_started() &&
        !replay_log_has(RANKSCOPE_CHANNEL_HASH_NAMES, id, id))
        define(RANKSCOPE_CHANNEL_HASH_NAMES, id, id, line,
               (size_t)snprintf(line, sizeof(line), "%" PRIu64 ":", id), text, length);
    return id;
}

int32_t rankscope_report_type(uint16_t level, uint32_t type, const char *name, size_t length)
{
    uint64_t key = (uint64_t)level << 32 | type, value = name_hash(name, length);
    char line[RING_LINE_BYTES];

    if (!name)
        return RANKSCOPE_REPORT_REFUSED;
    if (agent_is_started() && !replay_log_has(RANKSCOPE_CHANNEL_TYPE_NAMES, key, value))
        define(RANKSCOPE_CHANNEL_TYPE_NAMES, key, value, line,
               (size_t)snprintf(line, sizeof(line), "%u_%u:", level, type), name, length);
    return RANKSCOPE_REPORT_OK;
}

/* Hashes a line's key: the text before the colon, or the third word in a line that names a task. */
static uint64_t key_of(enum rankscope_channel channel, const char *line)
{
    bool is_task = channel == RANKSCOPE_CHANNEL_TASK_NAMES;

    for (int word = 0; is_task && word < 2 && strchr(line, ' '); word++)
        line = strchr(line, ' ') + 1;
    return name_hash(line, strcspn(line, is_task ? " " : ":"));
}

static void end_line(enum rankscope_channel channel, struct partial_line *line)
{
    if (!line->length)
        return;
    line->text[line->length] = '\0';
    uint64_t key = key_of(channel, line->text);
    line->text[line->length] = '\n';
    replay_log_define(channel, key, name_hash(line->text, line->length), line->text,
                      line->length + 1);
    line->length = 0;
}

void names_put_bytes(enum rankscope_channel channel, const char *data, size_t size)
{
    struct partial_line *line = &state->lines[channel - RANKSCOPE_CHANNEL_HASH_NAMES];

    pthread_mutex_lock(&state->lock);
    if (!size)
        end_line(channel, line);
    for (size_t i = 0; i < size; i++) {
        if (data[i] == '\n')
            end_line(channel, line);
        else if (line->length < sizeof(line->text) - 1)
            line->text[line->length++] = data[i];
    }
    pthread_mutex_unlock(&state->lock);
}
