/* gzip serves on disk and on the wire: its checksum shows a torn file, and a cut request. */
#include "plugin/clickhouse/batch.h"

#include "plugin/clickhouse/findings.h"
#include "plugin/clickhouse/rows.h"

#include <zlib.h>

#define GZIP_WINDOW (MAX_WBITS + 16)

void batch_free(struct batch *batch)
{
    if (batch)
        buffer_free(&batch->bytes);
    free(batch);
}

bool batch_put_columns(struct buffer *out, enum batch_table table)
{
    return table == BATCH_FINDINGS
               ? findings_put_columns(out)
               : rows_put_columns(out, table == BATCH_STEPS ? TABLE_STEPS : TABLE_STANDSTILLS);
}

static bool run(z_stream *stream, int (*code)(z_stream *, int), struct buffer *out,
                const struct buffer *in, size_t room)
{
    size_t before = out->size;
    bool is_whole;

    stream->next_in = in->data;
    stream->avail_in = (uInt)in->size;
    stream->next_out = buffer_grow(out, room);
    stream->avail_out = (uInt)room;
    is_whole = stream->next_out && code(stream, Z_FINISH) == Z_STREAM_END;
    out->size = before + (is_whole ? stream->total_out : 0);
    return is_whole;
}

bool gzip_pack(struct buffer *out, const struct buffer *in)
{
    z_stream stream = {0};
    bool is_whole = deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, GZIP_WINDOW, 8,
                                 Z_DEFAULT_STRATEGY) == Z_OK &&
                    run(&stream, deflate, out, in, deflateBound(&stream, in->size));

    deflateEnd(&stream);
    return is_whole;
}

bool gzip_unpack(struct buffer *out, const struct buffer *in, size_t size)
{
    z_stream stream = {0};
    size_t before = out->size;
    bool is_whole = inflateInit2(&stream, GZIP_WINDOW) == Z_OK &&
                    run(&stream, inflate, out, in, size) && stream.total_out == size;

    inflateEnd(&stream);
    out->size = is_whole ? out->size : before;
    return is_whole;
}
