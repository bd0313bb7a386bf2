/* Frames a trace file's version and end, and reads the file one top-level field at a time. */
#include "proto/codec/trace_file.h"

#include "proto/codec/wire.h"
#include "trace.pb-c.h"

#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#define MAX_NOTE_BYTES (64 * KIB)
#define SKIM_BYTES 256

bool trace_append_version(struct buffer *out)
{
    return buffer_append(out, (uint8_t[]){TAG_FORMAT_VERSION, TRACE_FORMAT_VERSION}, 2);
}

bool trace_append_end(struct buffer *out, char **notes, size_t note_count)
{
    Rankscope__V1__TraceEnd end = RANKSCOPE__V1__TRACE_END__INIT;

    end.notes = notes;
    end.n_notes = note_count;
    return wire_append_message(out, TAG_TRACE_END, &end);
}

/* Returns how many bytes the varint took, or 0 if the file ends inside it. */
static size_t read_varint(FILE *file, uint64_t *value)
{
    uint8_t bytes[VARINT_MAX_BYTES];

    for (size_t size = 0; size < sizeof(bytes) && fread(&bytes[size], 1, 1, file) == 1;)
        if (bytes[size++] < 0x80)
            return varint_get(bytes, bytes + size, value) ? size : 0;
    return 0;
}

static int check_version(const struct trace_reader *reader, uint64_t version, error_text *error)
{
    if (version <= TRACE_FORMAT_VERSION)
        return 0;
    return fail(error, -ENOTSUP,
                "%s has format version %" PRIu64 " and this rankscope reads up to %d; upgrade it",
                reader->path, version, TRACE_FORMAT_VERSION);
}

/* Trace files are private to their owner, so this is the usual error after `sudo rankscope run`. */
static int fail_to_open(const char *path, error_text *error)
{
    int result = fail_errno(error, "cannot open %s", path);
    struct stat status;

    if (result != -EACCES || stat(path, &status) || status.st_uid == geteuid())
        return result;
    return fail(error, result,
                "cannot open %s: it belongs to user %u%s, and traces are private; run this as "
                "that user, or take the file with `sudo chown %u %s`",
                path, status.st_uid, status.st_uid ? "" : " (root)", geteuid(), path);
}

int trace_reader_open(struct trace_reader *reader, const char *path, error_text *error)
{
    struct stat status;
    uint8_t head[2];

    *reader = (struct trace_reader){.path = path, .file = fopen(path, "rbe")};
    arena_init(&reader->arena, CHUNK_ARENA_BYTES);
    if (!reader->file || fstat(fileno(reader->file), &status))
        return fail_to_open(path, error);
    reader->size = S_ISREG(status.st_mode) ? (uint64_t)status.st_size : 0;
    size_t got = fread(head, 1, sizeof(head), reader->file);
    if (ferror(reader->file))
        return fail_errno(error, "cannot read %s", path);
    if (got < sizeof(head) || head[0] != TAG_FORMAT_VERSION || !head[1] || head[1] >= 0x80)
        return fail(error, -EBADMSG, "%s is %s; give a file written by run, trace or decode", path,
                    got ? "not a rankscope trace" : "empty");
    reader->offset = got;
    return check_version(reader, head[1], error);
}

int trace_reader_open_page(struct trace_reader *reader, const void *data, size_t size)
{
    *reader = (struct trace_reader){.path = "the page", .size = size};
    arena_init(&reader->arena, CHUNK_ARENA_BYTES);
    reader->file = fmemopen((void *)data, size, "rb");
    return reader->file ? 0 : -ENOMEM;
}

void trace_reader_close(struct trace_reader *reader)
{
    if (reader->file)
        fclose(reader->file);
    reader->file = NULL;
    buffer_free(&reader->piece);
    buffer_free(&reader->notes);
    buffer_free(&reader->missing_hosts);
    arena_release(&reader->arena);
}

static void append_texts(struct buffer *out, char **texts, size_t count, size_t limit_bytes)
{
    for (size_t i = 0; i < count && out->size < limit_bytes; i++)
        buffer_append(out, texts[i], strlen(texts[i]) + 1);
}

static void read_end(struct trace_reader *reader)
{
    const Rankscope__V1__TraceEnd *end =
        arena_unpack(&reader->arena, &rankscope__v1__trace_end__descriptor, reader->piece.data,
                     reader->piece.size);

    if (end) {
        append_texts(&reader->notes, end->notes, end->n_notes, MAX_NOTE_BYTES);
        append_texts(&reader->missing_hosts, end->missing_hosts, end->n_missing_hosts,
                     CHUNK_MAX_BYTES);
    }
    reader->complete = end != NULL;
    reader->ends++;
    arena_release(&reader->arena);
}

int trace_reader_next_piece(struct trace_reader *reader, error_text *error)
{
    int first;

    if (reader->has_skimmed && fseeko(reader->file, (off_t)reader->offset, SEEK_SET))
        return fail_errno(error, "cannot read %s", reader->path);
    reader->has_skimmed = false;
    while ((first = getc(reader->file)) != EOF) {
        uint64_t tag, value;

        reader->complete = false;
        ungetc(first, reader->file);
        size_t tag_size = read_varint(reader->file, &tag);
        size_t value_size = tag_size ? read_varint(reader->file, &value) : 0;
        if (!value_size || tag >> 3 == 0)
            break;
        if ((tag & 7) == WIRE_VARINT) {
            /* Traces that were joined with cat have a version in the middle. */
            if (tag == TAG_FORMAT_VERSION && check_version(reader, value, error))
                return -ENOTSUP;
            reader->offset += tag_size + value_size;
            continue;
        }
        if ((tag & 7) != WIRE_BYTES || value > CHUNK_MAX_BYTES)
            break;
        reader->piece.size = 0;
        if (!buffer_grow(&reader->piece, value))
            return fail_memory(error);
        if (fread(reader->piece.data, 1, value, reader->file) != value)
            break;
        reader->offset += tag_size + value_size + value;
        reader->has_rank_steps = tag == TAG_RANK_STEPS;
        if (tag == TAG_CHUNK || reader->has_rank_steps)
            return 1;
        if (tag == TAG_TRACE_END)
            read_end(reader);
    }
    return ferror(reader->file) ? fail_errno(error, "cannot read %s", reader->path) : 0;
}

/* If a whole chunk comes next, reads only its head and skips the rest. Returns whether it did. */
static bool skim(struct trace_reader *reader, struct chunk *chunk)
{
    uint8_t bytes[SKIM_BYTES];
    int fd = reader->size ? fileno(reader->file) : -1;
    ssize_t got = fd < 0 ? 0 : pread(fd, bytes, sizeof(bytes), (off_t)reader->offset);
    uint64_t size;
    const uint8_t *body =
        got > 0 && *bytes == TAG_CHUNK ? varint_get(bytes + 1, bytes + got, &size) : NULL;

    if (!body || size > CHUNK_MAX_BYTES)
        return false;
    uint64_t end = reader->offset + (size_t)(body - bytes) + size;
    arena_release(&reader->arena);
    uint64_t head_size = chunk_head_size(body, MIN(size, (size_t)(bytes + got - body)));
    if (end > reader->size || chunk_unpack(chunk, &reader->arena, body, head_size))
        return false;
    reader->offset = end;
    reader->chunk_size = size;
    reader->complete = false;
    reader->has_skimmed = true;
    return true;
}

int trace_reader_next(struct trace_reader *reader, bool head_only, struct chunk *chunk,
                      error_text *error)
{
    const struct buffer *piece = &reader->piece;
    int result;

    if (head_only && skim(reader, chunk))
        return 1;
    while ((result = trace_reader_next_piece(reader, error)) > 0) {
        if (reader->has_rank_steps) {
            reader->damaged += reader->on_rank_steps &&
                               !reader->on_rank_steps(reader->context, piece->data, piece->size);
            continue;
        }
        size_t head_size = head_only ? chunk_head_size(piece->data, piece->size) : 0;
        reader->chunk_size = piece->size;
        arena_release(&reader->arena);
        if (!chunk_unpack(chunk, &reader->arena, piece->data, head_size ? head_size : piece->size))
            break;
        reader->damaged++;
    }
    return result;
}

int trace_reader_each(struct trace_reader *reader, rankscope_activity_fn visit, void *context,
                      error_text *error)
{
    struct chunk chunk;
    int result;

    while ((result = trace_reader_next(reader, false, &chunk, error)) > 0) {
        result = chunk_each(&chunk, visit, context);
        if (result)
            break;
    }
    return result;
}

void trace_reader_report(const struct trace_reader *reader,
                         void (*note)(void *context, const char *text), void *context)
{
    const char *notes = reader->notes.data;
    error_text line;

    for (size_t at = 0; at < reader->notes.size; at += strlen(notes + at) + 1) {
        error_format(&line, "%s: %s", reader->path, notes + at);
        note(context, line.text);
    }
    if (reader->damaged) {
        error_format(&line, "%s: %" PRIu64 " damaged chunk(s) were left out", reader->path,
                     reader->damaged);
        note(context, line.text);
    }
    if (!reader->complete) {
        error_format(&line,
                     "%s is cut short or damaged after byte %" PRIu64
                     "; read up to its last whole chunk",
                     reader->path, reader->offset);
        note(context, line.text);
    }
}
