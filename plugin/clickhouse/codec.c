/* In RowBinary, numbers are little-endian, and strings and arrays start with a varint length. */
#include "plugin/clickhouse/codec.h"

#include "proto/util/base.h"
#include "proto/util/text.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are copied as they are");

static void put(struct codec *codec, const void *data, size_t size)
{
    codec->has_failed |= !buffer_append(codec->out, data, size);
}

static void put_name(struct codec *codec, const char *name)
{
    if (!name)
        return;
    if (codec->has_name)
        put(codec, ", ", 2);
    put(codec, name, strlen(name));
    codec->has_name = true;
}

void codec_bytes(struct codec *codec, const char *name, void *value, size_t size)
{
    if (codec->mode == CODEC_NAME) {
        put_name(codec, name);
    } else if (codec->mode == CODEC_WRITE) {
        put(codec, value, size);
    } else if (codec->has_failed || (size_t)(codec->end - codec->at) < size) {
        codec->has_failed = true;
        memset(value, 0, size);
    } else {
        memcpy(value, codec->at, size);
        codec->at += size;
    }
}

size_t codec_array(struct codec *codec, const char *name, size_t count, size_t limit)
{
    uint64_t length = 0;
    uint8_t byte = 0x80;

    if (codec->mode == CODEC_NAME) {
        put_name(codec, name);
        return 0;
    }
    /* Each byte of the varint is encoded from `count`; reading then overwrites it. */
    for (unsigned shift = 0; byte & 0x80 && shift < 64; shift += 7) {
        byte = (uint8_t)((count >> shift & 0x7f) | (count >> shift > 0x7f ? 0x80 : 0));
        CODEC_NUMBER(codec, NULL, byte);
        length |= (uint64_t)(byte & 0x7f) << shift;
    }
    codec->has_failed |= length > limit;
    return codec->has_failed ? 0 : length;
}

void codec_view(struct codec *codec, const char *name, struct view *view)
{
    size_t size = codec_array(codec, name, view->size, UINT32_MAX);

    if (codec->mode == CODEC_WRITE)
        put(codec, view->data, size);
    if (codec->mode != CODEC_READ)
        return;
    codec->has_failed |= size > (size_t)(codec->end - codec->at);
    *view = (struct view){"", 0};
    if (codec->has_failed)
        return;
    *view = (struct view){(const char *)codec->at, size};
    codec->at += size;
}

char *view_to_text(struct view view, char *text, size_t size)
{
    char raw[MAX_TEXT_BYTES + 1];
    size_t length = MIN(view.size, MAX_TEXT_BYTES);

    if (length)
        memcpy(raw, view.data, length);
    raw[length] = '\0';
    return text_repair(text, size, raw);
}

void codec_text_view(struct codec *codec, const char *name, struct view *view)
{
    char text[MAX_TEXT_BYTES + 1];

    if (codec->mode == CODEC_WRITE)
        codec_text(codec, name, view_to_text(*view, text, sizeof(text)), sizeof(text));
    else
        codec_view(codec, name, view);
}

void codec_text(struct codec *codec, const char *name, char *text, size_t size)
{
    struct view view = {text, codec->mode == CODEC_WRITE ? strnlen(text, size) : 0};

    codec_view(codec, name, &view);
    if (codec->mode == CODEC_READ)
        view_to_text(view, text, size);
}
