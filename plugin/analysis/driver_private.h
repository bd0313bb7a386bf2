/* Shared by driver.c (scheduling), shard.c (one shard's records) and intervals.c (snapshots). */
#pragma once

#include "plugin/analysis/driver.h"
#include "plugin/analysis/stream.h"
#include "proto/util/temp_streams.h"

#include <pthread.h>

/* At most this many intervals in a row are reported with no new record. The rest are skipped. */
#define MAX_QUIET_INTERVALS 1000

struct tool_instance {
    struct rankscope_analysis view; /* must be first: note_for_tool() casts it to this struct */
    struct rankscope_tool ops;
    const struct analysis_listener *listener;
    bool has_begun, takes_snapshots;
    FILE *serial_out;
    struct temp_stream serial_output;
};

/* One tool on one shard. */
struct shard_tool {
    struct rankscope_shard view;
    bool has_begun;
    FILE *own_out, *snapshot_out;
    void *snapshot;
    struct temp_stream output;
    struct temp_stream snapshots; /* each is an interval's int64_t number, then the tool's bytes */
};

struct shard {
    struct driver *driver;
    const struct catalog_shard *source;
    size_t index;
    char *label, *json;
    struct shard_tool *tools; /* one for each tool */

    struct stream *stream;
    struct stream_record next;
    bool has_next;
    int64_t from_ns;       /* where the skipped steps end */
    int64_t interval;      /* the number of the next interval that needs a snapshot, or -1 */
    int64_t last_interval; /* the last interval that the records so far reach */
    int64_t quiet_after;   /* with no new record, the snapshots skip from here to last_interval */
    uint64_t lost;

    bool is_done; /* guarded by the driver's lock; once set, the main thread may use the shard */
    int result;
    error_text error;
};

struct driver {
    const struct analysis_options *options;
    struct catalog catalog;
    struct temp_streams temp_streams;
    struct tool_instance *tools;
    struct shard *shards;
    size_t tool_count, shard_count;
    bool has_intervals;
    /* Only the first few such shards get a note each, since a large job could have thousands. */
    size_t lossy_shards, skipped_shards;
    uint64_t lost_records;

    /* Atomic. Shards from `cancel_from` on need not be finished. */
    uint64_t read_bytes;
    size_t next_shard, cancel_from;
    pthread_mutex_t lock; /* guards each shard's is_done */
    pthread_cond_t shard_done;
};

/* On failure, the shard_ functions put the message in `shard->error`. */
int shard_begin(struct shard *shard);
/* When the shard's next record starts or its next snapshot is due; INT64_MAX if neither is left. */
int64_t shard_next_ns(const struct shard *shard, bool *is_snapshot);
/* Passes the shard's next record to the tools, or takes the snapshot that is due before it. */
int shard_advance(struct shard *shard);
int shard_end(struct shard *shard);
int shard_merge(struct shard *shard);
/* Frees everything but the shard's output in the temporary file. Safe to call twice. */
void shard_release(struct shard *shard);

/* Calls one tool's interval hook with the merged snapshots, in order of time. */
int intervals_report(struct driver *driver, size_t tool, error_text *error);

/* Passes on a hook's result, and names the tool in the error. `shard` may be NULL. */
int tool_result(const struct tool_instance *tool, const struct shard *shard, int result,
                error_text *reason, error_text *error);
