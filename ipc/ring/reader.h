/* The monitor's end of an agent's ring. The other end may be hostile, dead, or in mid-write. */
#pragma once

#include "ipc/ring/ring.h"
#include "proto/util/buffer.h"

#define MAX_UNREADY_ENTRIES 256

struct ring_reader {
    struct ring *ring; /* NULL if no ring is mapped */
    size_t capacity;
    ino_t inode;
    uint64_t tail, lost_reported;
    int64_t stuck_since_ns;
    uint32_t ended[RING_SLOTS]; /* for each slot, the serial of its last finished span */
    struct buffer open;         /* of struct ring_slot: copies, taken at the last drain */

    uint64_t lost_at_source_reported;
    size_t replay_log_next, replay_log_seen; /* offsets: to read next; read by past monitors */
    uint32_t unready[MAX_UNREADY_ENTRIES];   /* offsets of half-written log entries to retry */
    size_t unready_count;
};

struct ring_drain {
    /* Gets a private, aligned copy of the payload, then a NUL. Returns false if it is malformed. */
    bool (*on_record)(void *context, void *payload, size_t size);
    /* The same for an entry of the replay log. `is_repeat`: an earlier monitor has read it. */
    bool (*on_log_entry)(void *context, const struct kept_entry *entry, bool is_repeat);
    void *context;
    bool writer_is_gone;

    uint64_t lost, lost_at_source, damaged;
    bool half_written; /* a begin or an end may be missing from what was read */
};

/* Returns the text at `*at` and steps past it. The NUL after the payload ends a truncated text. */
static inline const char *ring_next_text(const char **at, const char *end)
{
    const char *text = *at < end ? *at : "";

    *at += strlen(text) + 1;
    return text;
}

/* Checks that `fd` is a ring that cannot fault, and maps it. The descriptor stays the caller's. */
int ring_reader_open(struct ring_reader *reader, int fd, error_text *error);
void ring_reader_close(struct ring_reader *reader);
/* Reads what is in the ring now, and refreshes `open`. */
void ring_reader_drain(struct ring_reader *reader, struct ring_drain *drain);
/* Gives the replay log's groups that were read already to `on_log_entry` once more. */
void ring_reader_repeat_groups(struct ring_reader *reader, struct ring_drain *drain);
/* The next span in `open` from `*index` on that had not ended, or NULL. */
struct ring_span *ring_reader_next_open(const struct ring_reader *reader, size_t *index);
