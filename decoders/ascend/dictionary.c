/* Parses dictionary lines. */
#include "decoders/ascend/dictionary.h"

#include "decoders/ascend/formats.h"
#include "proto/util/base.h"
#include "proto/util/bound.h"
#include "proto/util/text.h"

#define MAX_TABLE_BYTES BOUND(32 * MIB, KIB)

struct name {
    struct entry entry;
    char text[];
};

const char *task_type_name(uint64_t type)
{
    static const char *const names[] = {
        [0] = "KERNEL_AICORE",    [1] = "KERNEL_AICPU",      [2] = "EVENT_RECORD",
        [3] = "EVENT_WAIT",       [5] = "MEMCPY_ASYNC",      [6] = "MAINTENANCE",
        [13] = "MODEL_EXECUTE",   [14] = "NOTIFY_WAIT",      [15] = "NOTIFY_RECORD",
        [52] = "FFTS_PLUS",       [64] = "PROFILING_ENABLE", [65] = "PROFILING_DISABLE",
        [66] = "KERNEL_AIVEC",    [86] = "TASK_TIMEOUT_SET", [98] = "FLIP_TASK",
        [108] = "KERNEL_MIX_AIC", [109] = "KERNEL_MIX_AIV",
    };

    return type < COUNT_OF(names) ? names[type] : NULL;
}

static struct name *find(const struct names *names, uint64_t channel, uint64_t id)
{
    return table_find(&names->tables[channel - RANKSCOPE_CHANNEL_HASH_NAMES], &id, sizeof(id));
}

static const char *text_of(const struct name *name)
{
    return name ? name->text : NULL;
}

const char *names_by_hash(const struct names *names, uint64_t hash)
{
    return text_of(find(names, RANKSCOPE_CHANNEL_HASH_NAMES, hash));
}

const char *names_by_type(const struct names *names, uint32_t level, uint32_t type)
{
    return text_of(find(names, RANKSCOPE_CHANNEL_TYPE_NAMES, (uint64_t)level << 32 | type));
}

const char *names_by_task(const struct names *names, uint32_t task_id)
{
    return text_of(find(names, RANKSCOPE_CHANNEL_TASK_NAMES, task_id));
}

static bool define(struct names *names, uint64_t channel, uint64_t id, const char *text)
{
    struct table *table = &names->tables[channel - RANKSCOPE_CHANNEL_HASH_NAMES];
    struct name *name = find(names, channel, id);
    size_t size = sizeof(*name) + strlen(text) + 1;

    if (name) {
        names->bytes -= sizeof(*name) + strlen(name->text) + 1;
        table_remove(table, name);
    }
    if (names->bytes + size > MAX_TABLE_BYTES)
        return false;
    name = table_add(table, &id, sizeof(id), size);
    if (!name)
        return false;
    names->bytes += size;
    memcpy(name->text, text, size - sizeof(*name));
    return true;
}

static bool parse_line(struct names *names, enum rankscope_channel channel, char *line)
{
    const char *first = strsep(&line, channel == RANKSCOPE_CHANNEL_TASK_NAMES ? " " : ":");
    uint64_t id, level;

    if (!line)
        return false;
    if (channel == RANKSCOPE_CHANNEL_HASH_NAMES)
        return text_to_number(first, UINT64_MAX, &id) && define(names, channel, id, line);
    if (channel == RANKSCOPE_CHANNEL_TYPE_NAMES) {
        char *type = strchr(first, '_');

        if (!type)
            return false;
        *type++ = '\0';
        return text_to_number(first, UINT16_MAX, &level) && text_to_number(type, UINT32_MAX, &id) &&
               define(names, channel, level << 32 | id, line);
    }
    /* The line's stream id is the framework's and not the log's, so only the task id can join. */
    strsep(&line, " ");
    return line && text_to_number(strsep(&line, " "), UINT32_MAX, &id) &&
           define(names, channel, id, first);
}

uint64_t names_end_line(struct names *names, enum rankscope_channel channel)
{
    struct name_line *line = &names->lines[channel - RANKSCOPE_CHANNEL_HASH_NAMES];
    size_t length = line->length - (line->length && line->text[line->length - 1] == '\r');

    line->text[length] = '\0';
    line->length = 0;
    return length && !parse_line(names, channel, line->text);
}

uint64_t names_feed(struct names *names, enum rankscope_channel channel, const char *data,
                    size_t size)
{
    struct name_line *line = &names->lines[channel - RANKSCOPE_CHANNEL_HASH_NAMES];
    uint64_t lost = 0;

    for (size_t i = 0; i < size; i++) {
        if (data[i] == '\n')
            lost += names_end_line(names, channel);
        else if (line->length < MAX_NAME_LINE)
            line->text[line->length++] = data[i];
    }
    return lost;
}

void names_free(struct names *names)
{
    for (size_t i = 0; i < NAME_CHANNELS; i++)
        table_clear(&names->tables[i]);
}
