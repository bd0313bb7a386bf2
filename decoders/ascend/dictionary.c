/* Splits the dictionary channels into lines, and stores each line's name under its id. */
#include "decoders/ascend/dictionary.h"

#include "proto/util/text.h"

#define MAX_TABLE_BYTES BOUND(32 * MIB, KIB)

struct name {
    struct entry entry;
    char text[];
};

static const char *find_text(const struct dictionary *dictionary, uint64_t channel, uint64_t id)
{
    const struct name *name =
        table_find(&dictionary->tables[channel - RANKSCOPE_CHANNEL_HASH_NAMES], &id, sizeof(id));

    return name ? name->text : NULL;
}

const char *dictionary_by_hash(const struct dictionary *dictionary, uint64_t hash)
{
    return find_text(dictionary, RANKSCOPE_CHANNEL_HASH_NAMES, hash);
}

const char *dictionary_by_type(const struct dictionary *dictionary, uint32_t level, uint32_t type)
{
    return find_text(dictionary, RANKSCOPE_CHANNEL_TYPE_NAMES, (uint64_t)level << 32 | type);
}

const char *dictionary_by_task(const struct dictionary *dictionary, uint32_t task_id)
{
    return find_text(dictionary, RANKSCOPE_CHANNEL_TASK_NAMES, task_id);
}

static int define(struct dictionary *dictionary, uint64_t channel, uint64_t id, const char *text)
{
    struct table *table = &dictionary->tables[channel - RANKSCOPE_CHANNEL_HASH_NAMES];
    struct name *name = table_find(table, &id, sizeof(id));
    size_t size = sizeof(*name) + strlen(text) + 1;

    dictionary->version++;
    if (name) {
        dictionary->bytes -= sizeof(*name) + strlen(name->text) + 1;
        table_remove(table, name);
    }
    if (dictionary->bytes + size > MAX_TABLE_BYTES)
        return -ENOSPC;
    name = table_add(table, &id, sizeof(id), size);
    if (!name)
        return -ENOMEM;
    dictionary->bytes += size;
    memcpy(name->text, text, size - sizeof(*name));
    return 0;
}

static int parse_line(struct dictionary *dictionary, enum rankscope_channel channel, char *line)
{
    char *first = strsep(&line, channel == RANKSCOPE_CHANNEL_TASK_NAMES ? " " : ":");
    uint64_t id, level;

    if (!line)
        return -EBADMSG;
    if (channel == RANKSCOPE_CHANNEL_HASH_NAMES) {
        if (!text_to_number(first, UINT64_MAX, &id))
            return -EBADMSG;
        return define(dictionary, channel, id, line);
    }
    if (channel == RANKSCOPE_CHANNEL_TYPE_NAMES) {
        if (!text_to_number(strsep(&first, "_"), UINT16_MAX, &level))
            return -EBADMSG;
        if (!first || !text_to_number(first, UINT32_MAX, &id))
            return -EBADMSG;
        return define(dictionary, channel, level << 32 | id, line);
    }
    /* "name blocks task stream". The stream id is ignored: it differs from the task log's. */
    strsep(&line, " ");
    if (!line || !text_to_number(strsep(&line, " "), UINT32_MAX, &id))
        return -EBADMSG;
    return define(dictionary, channel, id, first);
}

uint64_t dictionary_end_line(struct dictionary *dictionary, enum rankscope_channel channel)
{
    struct name_line *line = &dictionary->lines[channel - RANKSCOPE_CHANNEL_HASH_NAMES];
    size_t length = line->length - (line->length && line->text[line->length - 1] == '\r');

    line->text[length] = '\0';
    line->length = 0;
    return length && parse_line(dictionary, channel, line->text) < 0;
}

uint64_t dictionary_feed(struct dictionary *dictionary, enum rankscope_channel channel,
                         const char *data, size_t size)
{
    struct name_line *line = &dictionary->lines[channel - RANKSCOPE_CHANNEL_HASH_NAMES];
    uint64_t lost = 0;

    for (size_t i = 0; i < size; i++) {
        if (data[i] == '\n')
            lost += dictionary_end_line(dictionary, channel);
        else if (line->length < MAX_NAME_LINE)
            line->text[line->length++] = data[i];
    }
    return lost;
}

void dictionary_free(struct dictionary *dictionary)
{
    for (size_t i = 0; i < NAME_CHANNELS; i++)
        table_clear(&dictionary->tables[i]);
}
