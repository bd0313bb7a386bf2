/*
 * Many streams in one temporary file. What shards produce waits here until its turn, so that it
 * takes no memory and comes out in the same order for any number of workers.
 */
#pragma once

#include "proto/util/base.h"

#include <stdio.h>

struct spool {
    int fd;
    uint64_t size; /* atomic */
    int failure;   /* atomic: the errno of a read or write that failed */
    const char *folder;
};

/* A chain of blocks. All zeros is an empty one. One thread at a time may use it. */
struct spool_chain {
    struct spool *spool;
    uint64_t first, last; /* offsets of blocks; 0 is none */
    uint64_t read_at, read_left, read_next;
};

/* In $TMPDIR, and without a name. Close the spool even on failure. */
int spool_open(struct spool *spool, error_text *error);
void spool_close(struct spool *spool);
/* Fails if any stream has. A stream's last bytes are written when it is closed. */
int spool_check(const struct spool *spool, error_text *error);

/* Each returns NULL when out of memory. The chain must stay in place until fclose(). */
FILE *spool_writer(struct spool *spool, struct spool_chain *chain);
FILE *spool_reader(struct spool *spool, struct spool_chain *chain);
void spool_copy(struct spool *spool, struct spool_chain *chain, FILE *out);
