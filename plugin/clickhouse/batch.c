/* Builds and compresses batches. gzip's checksum detects a torn file and a truncated request. */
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

bool batch_put_columns(struct buffer *out, enum row_table table)
{
    return table == TABLE_FINDINGS ? findings_put_columns(out) : rows_put_columns(out, table);
}

struct batch *batch_new(enum row_table table)
{
    struct batch *batch = calloc(1, sizeof(*batch));
    struct row_key key = {.version = HEADER_VERSION};

    if (!batch || !buffer_grow(&batch->bytes, sizeof(key)) ||
        !batch_put_columns(&batch->bytes, table)) {
        batch_free(batch);
        return NULL;
    }
    key.size = (uint32_t)(batch->bytes.size - sizeof(key));
    memcpy(batch->bytes.data, &key, sizeof(key));
    batch->table = table;
    return batch;
}

bool batch_add_row(struct batch *batch, struct row_key key, const struct buffer *row)
{
    char *place = buffer_grow(&batch->bytes, sizeof(key) + row->size);

    if (!place)
        return false;
    key.size = (uint32_t)row->size;
    memcpy(mempcpy(place, &key, sizeof(key)), row->data, row->size);
    batch->rows++;
    return true;
}

bool gzip_pack(struct buffer *out, const struct buffer *in)
{
    z_stream stream = {.next_in = in->data, .avail_in = (uInt)in->size};

    if (deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, GZIP_WINDOW, 8, Z_DEFAULT_STRATEGY))
        return false;
    stream.avail_out = (uInt)deflateBound(&stream, in->size);
    stream.next_out = buffer_grow(out, stream.avail_out);
    bool ok = stream.next_out && deflate(&stream, Z_FINISH) == Z_STREAM_END;
    if (ok)
        out->size -= stream.avail_out;
    deflateEnd(&stream);
    return ok;
}

int gzip_unpack(struct buffer *out, const struct buffer *in, size_t size)
{
    z_stream stream = {.next_in = in->data, .avail_in = (uInt)in->size, .avail_out = (uInt)size};
    size_t size_before = out->size;

    if (inflateInit2(&stream, GZIP_WINDOW))
        return -ENOMEM;
    stream.next_out = buffer_grow(out, size);
    int status = stream.next_out ? inflate(&stream, Z_FINISH) : Z_MEM_ERROR;
    inflateEnd(&stream);
    if (status == Z_STREAM_END && !stream.avail_out)
        return 0;
    out->size = size_before;
    return status == Z_MEM_ERROR ? -ENOMEM : -EBADMSG;
}
