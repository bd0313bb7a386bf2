/*
 * Many stdio streams in one temporary file. The output of analysis shards is buffered here, so that
 * it takes no memory and is printed in the same order for any number of workers.
 */
#pragma once

#include "proto/util/base.h"

#include <stdio.h>

struct temp_streams {
    int fd;
    uint64_t size; /* atomic */
    int failure;   /* atomic: the errno of a read or write that failed */
    const char *folder;
};

/* One stream: a chain of blocks in the file. All zeros is empty. Use it on one thread at a time. */
struct temp_stream {
    struct temp_streams *temp_streams;
    uint64_t first, last; /* offsets of blocks; 0 is none */
    uint64_t read_at, read_left, read_next;
};

/* Creates an unlinked file in $TMPDIR. Call temp_streams_close() even on failure. */
int temp_streams_open(struct temp_streams *temp_streams, error_text *error);
void temp_streams_close(struct temp_streams *temp_streams);
/* Fails if any stream's read or write has failed. Only fclose() writes a stream's last bytes. */
int temp_streams_check(const struct temp_streams *temp_streams, error_text *error);

/* Each returns NULL when out of memory. The chain must stay in place until fclose(). */
FILE *temp_stream_writer(struct temp_streams *temp_streams, struct temp_stream *chain);
FILE *temp_stream_reader(struct temp_streams *temp_streams, struct temp_stream *chain);
void temp_stream_copy(struct temp_streams *temp_streams, struct temp_stream *chain, FILE *out);
