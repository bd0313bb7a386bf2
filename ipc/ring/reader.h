/* The monitor's end of an agent's ring. The other end may be hostile, dead, or in mid-write. */
#pragma once

#include "ipc/ring/ring.h"
#include "proto/util/buffer.h"

#define MAX_UNREADY_ENTRIES 256

struct ring_reader {
    struct ring *ring; /* NULL if none is mapped */
    size_t capacity;
    ino_t inode;
    uint64_t tail, lost_reported;
    int64_t stuck_since_ns;
    uint32_t ended[RING_SLOTS]; /* the serial of the last span that each slot sent */
    struct buffer open;         /* of struct ring_slot: copies, taken at the last drain */

    uint64_t lost_at_source_reported;
    size_t replay_log_next, replay_log_seen; /* our offset in the log, and earlier monitors' */
    uint32_t unready[MAX_UNREADY_ENTRIES];   /* entries that we passed as half written */
    size_t unready_count;
};

struct ring_drain {
    /* The payload is a private, aligned copy that is followed by a NUL. False: it is malformed. */
    bool (*on_record)(void *context, void *payload, size_t size);
    /* The same for an entry of the replay log. `is_repeat`: an earlier monitor has read it. */
    bool (*on_log_entry)(void *context, const struct kept_entry *entry, bool is_repeat);
    void *context;
    bool writer_is_gone;

    uint64_t lost, lost_at_source, damaged;
    bool half_written; /* a begin or an end may be missing from what was read */
};

/* The payload is followed by a NUL, so a text that was cut short still ends. */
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
/* The next span in `open` from `*index` on that had not ended, or NULL. */
struct ring_span *ring_reader_next_open(const struct ring_reader *reader, size_t *index);
