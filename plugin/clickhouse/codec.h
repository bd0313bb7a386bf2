/*
 * ClickHouse's RowBinary format. One description of a row serves to name its columns, to write it
 * and to read it, so the three cannot disagree.
 */
#pragma once

#include "proto/util/buffer.h"

struct codec {
    enum {
        CODEC_NAME,
        CODEC_WRITE,
        CODEC_READ
    } mode;
    struct buffer *out;      /* for names and for writing */
    const uint8_t *at, *end; /* for reading */
    bool has_name;           /* a name has been written, so the next needs a comma */
    bool has_failed;         /* out of memory or input; every later read gives zeros */
};

/* Names, writes or reads a number, whose size must be the column's. In an array, `name` is NULL. */
void codec_bytes(struct codec *codec, const char *name, void *value, size_t size);
#define CODEC_NUMBER(codec, name, member) codec_bytes(codec, name, &(member), sizeof(member))
/* Text that is read is truncated to `size`, and repaired to valid UTF-8. */
void codec_text(struct codec *codec, const char *name, char *text, size_t size);
#define CODEC_TEXT(codec, name, member) codec_text(codec, name, member, sizeof(member))
/* An array's length. Returns `count` or the length read. One above `limit` sets `has_failed`. */
size_t codec_array(struct codec *codec, const char *name, size_t count, size_t limit);

static inline struct codec codec_reader(const struct buffer *bytes)
{
    const uint8_t *data = bytes->data;

    return (struct codec){.mode = CODEC_READ, .at = data, .end = data ? data + bytes->size : NULL};
}

static inline bool codec_has_more(const struct codec *codec)
{
    return !codec->has_failed && codec->at != codec->end;
}
