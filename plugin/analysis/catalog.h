/*
 * An index of trace files: their trainers, and where each one's chunks are. A trainer's part of all
 * the files is a shard. Files of other tools are converted first; see plugin/import.
 */
#pragma once

#include "proto/codec/trace_file.h"
#include "proto/util/table.h"

struct chunk_place {
    int64_t start_ns;
    uint64_t offset;
    uint32_t size;  /* 0 stands for a damaged chunk that may have been this trainer's */
    uint32_t trace; /* an index into the catalog's traces */
};

/* A file may hold several traces. Each imported process counts as one. */
struct catalog_trace {
    const char *path;                     /* borrowed */
    int fd;                               /* -1 if it is not kept open */
    const struct import_mapping *mapping; /* NULL unless it is imported */
};

struct catalog_shard {
    struct entry entry;
    struct rankscope_trainer trainer;
    struct buffer places;  /* of struct chunk_place, in the order of the files */
    uint64_t damaged_seen; /* the reader's count of damaged chunks at the shard's last chunk */
    bool has_rows;         /* in the file that is being indexed */
    bool may_repeat;       /* the trainer is in several traces, which may hold the same records */
};

/* Only catalog.c writes it. */
struct catalog {
    struct catalog_shard **shards; /* in order of job, attempt and rank */
    size_t shard_count, job_count;
    uint64_t chunk_bytes;
    int64_t start_ns; /* of the earliest record */
    bool is_cut;      /* some file is cut short or damaged */
    bool may_repeat;  /* some shard has may_repeat set */

    struct table by_trainer;
    struct buffer key;      /* scratch space for look-ups */
    struct buffer traces;   /* of struct catalog_trace */
    struct buffer imports;  /* of struct import */
    struct buffer mappings; /* of struct import_mapping */
    FILE *imported_chunks;  /* a temporary file */
};

/* Callbacks for the user interface. All are optional, and run on the caller's thread. */
struct analysis_listener {
    void (*note)(void *context, const char *text);
    /* A NULL verb says that the reading is over, and the output about to begin. */
    void (*progress)(void *context, const char *verb, uint64_t done, uint64_t total);
    void *context;
    /* Reports a host that was asked for the trace, and sent none or only part of it. */
    void (*missing_host)(void *context, const char *host);
    /* Reports, in time order, each hole between a trainer's traces. `trainer` is the shard's. */
    void (*hole)(void *context, const struct rankscope_trainer *trainer, int64_t from_ns,
                 int64_t to_ns);
    /*
     * Takes a RankSteps message, and returns its trainer, or NULL if it is damaged. That trainer's
     * chunks in the same file are then left out.
     */
    const struct rankscope_trainer *(*rank_steps)(void *context, const void *data, size_t size);
};

/* Indexes the files, and notes what they lack. Free the catalog even on failure. */
int catalog_read(struct catalog *catalog, const char *const *paths, size_t path_count,
                 const struct analysis_listener *listener, error_text *error);
void catalog_free(struct catalog *catalog);

/* The next three functions fail only when out of memory. The first adds the shard if it is new. */
struct catalog_shard *catalog_shard_of(struct catalog *catalog,
                                       const struct rankscope_trainer *trainer);
bool catalog_add_trace(struct catalog *catalog, const char *path,
                       const struct import_mapping *mapping);
/* Adds a chunk of the trace that was added last. */
bool catalog_add_chunk(struct catalog *catalog, struct catalog_shard *shard, int64_t start_ns,
                       uint64_t offset, size_t size);

static inline const struct catalog_trace *catalog_trace_of(const struct catalog *catalog,
                                                           const struct chunk_place *place)
{
    return (const struct catalog_trace *)catalog->traces.data + place->trace;
}

/* Reads a chunk, on any thread. Returns -EBADMSG, with no message, if the chunk is damaged. */
int catalog_load(const struct catalog *catalog, const struct chunk_place *place,
                 struct chunk *chunk, struct arena *arena, error_text *error);

bool trainers_share_job(const struct rankscope_trainer *a, const struct rankscope_trainer *b);
