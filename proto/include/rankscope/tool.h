/*
 * An analysis tool: a table of hooks that `rankscope analyze` calls. A tool in a shared object
 * defines `rankscope_tool_entry` and links to nothing. docs/files.md has an example.
 */
#ifndef RANKSCOPE_TOOL_H
#define RANKSCOPE_TOOL_H

#include <rankscope/activity.h>
#include <rankscope/common.h>
#include <stddef.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

/* rankscope owns the next three structs. Later versions add fields at their ends. */

/* One tool's view of the whole analysis. */
struct rankscope_analysis {
    struct rankscope_error error; /* a hook that fails may say why here */
    void *state;                  /* the tool's own: `state_size` bytes, zero at first */
    bool json;                    /* print one JSON object a line, and nothing else */
    int64_t interval_ns;          /* 0 without intervals */
    size_t shard_count;
    /* Each attempt counts as a job, unless the attempts share a world size and share no rank. */
    size_t job_count;
    /* Shows the user one line, apart from the results. For hooks on the main thread only. */
    void (*note)(const struct rankscope_analysis *analysis, const char *text);
    bool input_is_cut; /* a file ends early, or has damaged chunks */
    void *context;     /* of the program that runs the analysis; NULL under `analyze` */
};

/* One tool's view of a shard: the records of one trainer, from all the files. */
struct rankscope_shard {
    struct rankscope_error error;
    void *state; /* the tool's own: `shard_state_size` bytes, zero at first */
    /* Parallel hooks must not write to `analysis`: the threads of all shards share it. */
    struct rankscope_analysis *analysis;
    const struct rankscope_trainer *trainer;
    size_t index;      /* shards are in order of job, attempt and rank */
    const char *label; /* "rank 3 of job demo", safe for a terminal */
    const char *json;  /* "host":"n1","job":"demo","attempt":0,"rank":3,"pid":70 without braces */
    /* The shard's output, printed in order of shards. A serial tool's shards share one stream. */
    FILE *out;
};

struct rankscope_interval {
    int64_t start_ns, end_ns;
    size_t index;         /* 0 for the first that is reported */
    size_t active_shards; /* how many took a snapshot in it; the others' were carried forward */
    /* All shards' snapshots merged: `total` at the interval's end, and `before` at its start. */
    const void *total, *before;
};

/* The tool gets all shards' records as one stream in order of time, on one thread. */
#define RANKSCOPE_TOOL_SERIAL 1u

/*
 * Only `size`, `name` and `record` are required. A hook returns 0, or a negative errno that ends
 * the analysis. The hooks are listed in the order of their calls.
 */
struct rankscope_tool {
    size_t size; /* sizeof(struct rankscope_tool) */
    const char *name;
    uint32_t flags;
    uint32_t kinds; /* 1 << kind for each kind of record that it wants; 0 for all */
    size_t state_size, shard_state_size;
    size_t snapshot_size; /* 0 for a tool without intervals; else it has all three snapshot hooks */

    /* On the main thread. */
    int (*begin)(struct rankscope_analysis *analysis);

    /* The parallel hooks. One thread makes all these calls for a shard, so they need no lock. */
    int (*shard_begin)(struct rankscope_shard *shard);
    /*
     * Records come in order of start time; for equal starts, steps come first and then the longer
     * span. `trainer` is as the record's file describes it. Both are valid until the call returns.
     */
    int (*record)(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                  const struct rankscope_activity *activity);
    /*
     * Fills zeroed bytes, which hold no pointers, with the shard's totals from its beginning to
     * `end_ns`. Every record that starts before then has been given, and no other.
     */
    int (*snapshot)(struct rankscope_shard *shard, int64_t end_ns, void *snapshot);
    int (*shard_end)(struct rankscope_shard *shard);

    /* The rest are on the main thread. This one is called in order of shards. */
    int (*shard_merge)(struct rankscope_shard *shard);
    /* Releases what the state points to. Follows every shard_begin, even after a failure. */
    void (*shard_free)(struct rankscope_shard *shard);
    /* Adds one shard's snapshot to a total that began as zeros. */
    void (*snapshot_merge)(void *total, const void *snapshot);
    int (*interval)(struct rankscope_analysis *analysis, const struct rankscope_interval *interval,
                    FILE *out);
    int (*end)(struct rankscope_analysis *analysis, FILE *out);
    /* Releases what the state points to. Follows every begin, even after a failure. */
    void (*free)(struct rankscope_analysis *analysis);
};

extern __attribute__((visibility("default"))) const struct rankscope_tool rankscope_tool_entry;

#ifdef __cplusplus
}
#endif

#endif
