/*
 * ClickHouse's RowBinary format. One description of a row serves to name its columns, to write it
 * and to read it, so the three cannot disagree.
 */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/buffer.h"

#define MAX_TEXT_BYTES 4096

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
/* A column that has one member of each element. The last such column gives the count. */
#define CODEC_ARRAY(codec, name, count, elements, CODEC, member)                                   \
    for (size_t i = 0, end = (count) = codec_array(codec, name, count, COUNT_OF(elements));        \
         i < end; i++)                                                                             \
    CODEC(codec, NULL, (elements)[i].member)

/* Borrowed bytes, with no NUL after them. */
struct view {
    const char *data;
    size_t size;
};

/* A String or an Array(UInt8), which look alike. One that is read points into the input. */
void codec_view(struct codec *codec, const char *name, struct view *view);
#define CODEC_VIEW(codec, name, member) codec_view(codec, name, &(member))
/* The same for a user's text, which is truncated and repaired to valid UTF-8 when it is written. */
void codec_text_view(struct codec *codec, const char *name, struct view *view);
#define CODEC_TEXT_VIEW(codec, name, member) codec_text_view(codec, name, &(member))
/* Copies a view as text, truncated and repaired. Returns `text`. */
char *view_to_text(struct view view, char *text, size_t size);

static inline struct codec codec_reader(const struct buffer *bytes)
{
    const uint8_t *data = bytes->data;

    return (struct codec){.mode = CODEC_READ, .at = data, .end = data ? data + bytes->size : NULL};
}

/* These two check a number that was read. */
static inline bool is_time(int64_t ns)
{
    return ns >= 0 && ns <= MAX_TIME_NS;
}

static inline bool is_span(float ns)
{
    return ns > -1e16F && ns < 1e16F;
}

static inline bool codec_has_more(const struct codec *codec)
{
    return !codec->has_failed && codec->at != codec->end;
}
