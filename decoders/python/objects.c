/* Reads texts, and the attributes of instances. */
#include "decoders/python/private.h"

#include "proto/util/text.h"

#define MAX_ATTRIBUTES 64

enum {
    TEXT_STATE = 32,
    TYPE_DICT_OFFSET = 288,
    DICT_KEYS = 32,
    DICT_VALUES = 40,
};

/* What follows a lead byte has six bits each. A lone surrogate is left for text_repair(). */
static size_t put_utf8(char *out, uint32_t character)
{
    static const uint8_t leads[] = {0x00, 0xc0, 0xe0, 0xf0};
    size_t more = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);

    out[0] = (char)(leads[more] | character >> 6 * more);
    for (size_t i = 1; i <= more; i++)
        out[i] = (char)(0x80 | (character >> 6 * (more - i) & 0x3f));
    return more + 1;
}

bool python_read_text(struct python *python, uint64_t object, char *out, size_t size)
{
    struct memory *memory = python->memory;
    char raw[PYTHON_MESSAGE_BYTES + 4];
    size_t used = 0;

    *out = '\0';
    if (memory_u64(memory, object + OBJECT_TYPE) != python->unicode_type)
        return false;
    uint64_t length = memory_u64(memory, object + OBJECT_SIZE);
    unsigned state = memory_u8(memory, object + TEXT_STATE), width = state >> 2 & 7;
    bool is_compact = state >> 5 & 1, is_ascii = state >> 6 & 1;
    uint64_t data = object + (is_ascii ? python->layout->ascii_data : python->layout->compact_data);
    if (width != 1 && width != 2 && width != 4)
        return false;
    if (!is_compact)
        data = memory_u64(memory, object + python->layout->compact_data);
    for (uint64_t i = 0; i < length && used < MIN(size, PYTHON_MESSAGE_BYTES); i++) {
        uint32_t character = 0;

        memory_copy(memory, data + i * width, &character, width);
        used += put_utf8(raw + used, character ? character : 0xfffd);
    }
    raw[used] = '\0';
    text_repair(out, size, raw);
    return !memory->has_failed;
}

struct attributes {
    uint64_t keys, values; /* without `values`, each is beside its key */
};

static struct attributes attributes_of_dict(struct python *python, uint64_t dict)
{
    uint64_t values = memory_u64(python->memory, dict + DICT_VALUES);

    if (values && python->layout->minor >= 13)
        values += 8;
    return (struct attributes){memory_u64(python->memory, dict + DICT_KEYS), values};
}

/* From 3.11 an instance has no dict until one is asked for, and its class has the keys. */
static struct attributes find_attributes(struct python *python, uint64_t object)
{
    struct memory *memory = python->memory;
    uint64_t type = memory_u64(memory, object + OBJECT_TYPE), values;
    unsigned minor = python->layout->minor;

    if (minor <= 10)
        return attributes_of_dict(
            python, memory_u64(memory, object + memory_u64(memory, type + TYPE_DICT_OFFSET)));
    uint64_t dict = memory_u64(memory, object - 24);
    if (dict && !(dict & 1))
        return attributes_of_dict(python, dict);
    if (minor == 11)
        values = memory_u64(memory, object - 32);
    else
        values = minor == 12 ? dict + 1 : object + 24;
    return (struct attributes){memory_u64(memory, type + python->layout->cached_keys), values};
}

struct entries {
    uint64_t first_key, count, stride;
};

/* The entries follow a hash table of indexes. All have a hash first, unless their keys are texts.
 */
static struct entries find_entries(struct python *python, uint64_t keys)
{
    struct memory *memory = python->memory;

    if (python->layout->minor <= 10) {
        uint64_t slots = memory_u64(memory, keys + 8);

        return (struct entries){keys + 40 + slots * (slots > 0xff ? 2 : 1) + 8,
                                memory_u64(memory, keys + 32), 24};
    }
    uint64_t first = keys + 32 + (UINT64_C(1) << memory_u8(memory, keys + 9) % 32);
    uint64_t hash_bytes = memory_u8(memory, keys + 10) ? 0 : 8;
    return (struct entries){first + hash_bytes, memory_u64(memory, keys + 24), 16 + hash_bytes};
}

uint64_t python_read_attribute(struct python *python, uint64_t object, const char *name)
{
    const struct attributes attributes = find_attributes(python, object);
    const struct entries entries = find_entries(python, attributes.keys);
    struct memory *memory = python->memory;

    for (uint64_t i = 0; i < MIN(entries.count, MAX_ATTRIBUTES); i++) {
        uint64_t place = entries.first_key + i * entries.stride, key = memory_u64(memory, place);
        char text[32];

        if (key && python_read_text(python, key, text, sizeof(text)) && !strcmp(text, name))
            return memory_u64(memory, attributes.values ? attributes.values + 8 * i : place + 8);
    }
    return 0;
}
