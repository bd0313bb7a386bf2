/* Which trainers some trace files hold, and where each one's chunks are. */
#pragma once

#include "proto/codec/trace_file.h"
#include "proto/util/table.h"

struct chunk_place {
    int64_t start_ns;
    uint64_t offset;
    uint32_t size;  /* 0 stands for a damaged chunk that may have been this trainer's */
    uint32_t trace; /* an index into the catalog's paths */
};

struct catalog_shard {
    struct entry entry;
    struct rankscope_trainer trainer;
    struct buffer places;  /* of struct chunk_place, in the order of the files */
    uint64_t damaged_seen; /* its file's count of damaged chunks at its last place */
    bool is_joined_by_pid; /* by a Kineto trace */
};

struct catalog {
    struct table by_trainer;
    struct buffer paths; /* of borrowed char *, one for each trace: a file may hold several */
    struct buffer fds;   /* of int, for the first few of those; -1 if it could not be opened */
    struct catalog_shard **shards; /* in order of job, attempt and rank */
    size_t shard_count, job_count;
    uint64_t chunk_bytes;
    bool is_cut; /* or damaged */
    struct buffer key;

    /* Kineto's traces are the last of `paths`; see overlay.h. */
    struct buffer overlays, kineto_files;
    FILE *converted; /* holds their chunks, and has no name */
};

/* How an analysis talks to its user. All are optional, and are called on the caller's thread. */
struct analysis_listener {
    void (*note)(void *context, const char *text);
    /* A NULL verb says that the reading is over, and the output about to begin. */
    void (*progress)(void *context, const char *verb, uint64_t done, uint64_t total);
    void *context;
    /* A host that was asked for the trace, and gave nothing or only a beginning. */
    void (*missing_host)(void *context, const char *host);
    /*
     * The time between two traces of a trainer that neither has, in order of time. The trainer is
     * its shard's own.
     */
    void (*hole)(void *context, const struct rankscope_trainer *trainer, int64_t from_ns,
                 int64_t to_ns);
};

/*
 * Reads the chunks' heads, converts Kineto's traces, and notes what the files lack. Free the
 * catalog even on failure.
 */
int catalog_read(struct catalog *catalog, const char *const *paths, size_t path_count,
                 const struct analysis_listener *listener, error_text *error);
void catalog_free(struct catalog *catalog);
/* Finds or adds it, while the catalog is being read. NULL when out of memory. */
struct catalog_shard *catalog_shard_of(struct catalog *catalog,
                                       const struct rankscope_trainer *who);

/* Any thread may call it. Returns -EBADMSG, and no message, for a chunk that is damaged. */
int catalog_load(const struct catalog *catalog, const struct chunk_place *place,
                 struct chunk *chunk, struct arena *arena, error_text *error);

bool trainers_share_job(const struct rankscope_trainer *a, const struct rankscope_trainer *b);
