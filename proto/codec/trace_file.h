/* Writes and reads the top-level fields of a trace file: a version, chunks, and an end. */
#pragma once

#include "proto/codec/chunk.h"

#include <stdio.h>

#define TRACE_FORMAT_VERSION 1

/* Each returns false when out of memory. Notes must be UTF-8. */
bool trace_append_version(struct buffer *out);
bool trace_append_end(struct buffer *out, char **notes, size_t note_count);

/* Reads a trace one top-level field (piece) at a time. Callers must not change the members. */
struct trace_reader {
    FILE *file;
    const char *path;            /* borrowed, for messages */
    struct buffer piece;         /* the Chunk message that was read last */
    size_t chunk_size;           /* of the last chunk that trace_reader_next() gave */
    uint64_t offset;             /* of the end of the last whole piece */
    uint64_t size;               /* of the file; 0 if it is a pipe */
    uint64_t damaged;            /* how many chunks could not be read */
    uint64_t ends;               /* how many TraceEnd messages were read */
    bool complete;               /* the last piece was a TraceEnd, and nothing follows it */
    struct buffer notes;         /* of the TraceEnd messages so far, each ended by a NUL */
    struct buffer missing_hosts; /* their missing hosts, in the same form */
    bool has_rank_steps;         /* `piece` is a RankSteps message, and no Chunk */
    bool has_skimmed;            /* pread() has moved `offset` past the position of `file` */
    struct arena arena;

    /* The caller may set these after opening. The result is whether the message could be read. */
    bool (*on_rank_steps)(void *context, const void *data, size_t size);
    void *context;
};

/* Checks that the file is a trace of a version that we know. Close the reader even on failure. */
int trace_reader_open(struct trace_reader *reader, const char *path, error_text *error);
/* Reads one page of a trace, which need not begin with the version. The bytes are borrowed. */
int trace_reader_open_page(struct trace_reader *reader, const void *data, size_t size);
void trace_reader_close(struct trace_reader *reader);

/* Returns 1 with the next chunk or rows in `piece`, or 0 at the end or where the file is cut. */
int trace_reader_next_piece(struct trace_reader *reader, error_text *error);
/*
 * Like trace_reader_next_piece(), but unpacks a chunk, which is valid until the next call.
 * Damaged chunks are skipped and counted. `head_only` may omit the records and not update `piece`.
 */
int trace_reader_next(struct trace_reader *reader, bool head_only, struct chunk *chunk,
                      error_text *error);
/* Gives `visit` every record that is left. */
int trace_reader_each(struct trace_reader *reader, rankscope_activity_fn visit, void *context,
                      error_text *error);

/* Call after reading. Passes `note` the trace's own notes, and a line for each kind of damage. */
void trace_reader_report(const struct trace_reader *reader,
                         void (*note)(void *context, const char *text), void *context);

/* The most memory that a chunk may unpack to. Empty strings grow about 30-fold. */
#define CHUNK_ARENA_BYTES (128 * MIB)
