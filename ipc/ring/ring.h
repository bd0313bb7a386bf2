/*
 * The layout of an agent's shared memory: a header, a table of open spans (the "slots"), a replay
 * log (docs/ascend.md), and a ring of records. Many threads write and the monitor reads. A newer
 * monitor must read an older agent's ring. Unused members are zero, and free for later versions. In
 * the names of members and types, "kept" means the replay log, "taken" means read by a monitor, and
 * "kernel" means Linux.
 *
 * Writers claim their space before they read the clock. So a reader that finds nothing half written
 * has seen every begin and end that happened before it looked.
 */
#pragma once

#include "proto/util/base.h"

#include <rankscope/device.h>
#include <string.h>

#define RING_MAGIC UINT64_C(0x31676e6972736b72) /* "rksring1" */
#define RING_MEMFD_NAME "rankscope-ring"
#define RING_MIN_BYTES (64 * KIB)
#define RING_MAX_BYTES (64 * MIB)

#define RING_SLOTS 1024
#define RING_STEP_SLOT 0
#define RING_MAX_RAW (32 * KIB)

/* Size limits of texts, including the final NUL. */
#define RING_NAME_BYTES 256
#define RING_GROUP_BYTES 96
#define RING_WORD_BYTES 32
#define RING_STACK_BYTES (8 * KIB)
#define RING_MESSAGE_BYTES KIB
#define RING_LINE_BYTES (4 * KIB) /* a line of a dictionary, with its line break */

#define REPLAY_LOG_BYTES (16 * MIB)

/* The first member of every record. "Then" lists what follows the record's ring_span. */
enum ring_type {
    RING_STEP = 1,
    RING_RANGE,      /* then the name and the domain, each with its NUL */
    RING_API,        /* then the name */
    RING_COLLECTIVE, /* then a ring_collective, the name, communicator, data type and algorithm */
    RING_RAW,
    RING_CLOCK,
    RING_ASYNC_COLLECTIVE, /* as RING_COLLECTIVE */
    RING_SAMPLE,           /* then the thread's name and its stack; it never has a slot */
    RING_REPORT,           /* a ring_raw whose bytes are whole records or lines */
    RING_ACTIVITY,
    /* In a slot, these two have the time at which they were last seen open as their end, or 0. */
    RING_STREAM_SPAN,      /* then a ring_stream_span and the name; `id` counts untimed waits */
    RING_TIMED_COLLECTIVE, /* as RING_COLLECTIVE */
    /* These two never have a slot. */
    RING_EXCEPTION, /* then the type, the message, how it was seen, and the stack */
    RING_FACT,      /* then the name and the value */
};

struct ring_span {
    uint16_t type;
    uint16_t slot;   /* the slot that held the span while it was open */
    uint32_t serial; /* tells this span from others that have used the slot */
    uint32_t tid;    /* in the writer's PID namespace */
    uint32_t size;
    int64_t start_ns, end_ns;
    uint64_t id; /* a step's or range's number, or a correlation id */
};

/* After the last of its texts, a send or receive may have its peer, as an unaligned uint32_t. */
struct ring_collective {
    uint64_t count, seq;
    uint32_t device_id, stream_id;
};

struct ring_stream_span {
    uint64_t queued_ns;
    uint32_t device_id, stream_id;
};

/* Followed by `size` bytes of one channel (a raw stream of profile data). */
struct ring_raw {
    uint16_t type;
    uint8_t channel, device_id;
    uint16_t size;
    uint16_t after_drop; /* bytes of this channel were dropped just before these */
};

struct ring_clock {
    uint16_t type, device_id;
    uint32_t pid;
    uint64_t frequency_hz, ticks;
    int64_t unix_ns;
    uint64_t check; /* a checksum, to detect a torn read */
};

static inline uint64_t ring_clock_check(const struct ring_clock *clock)
{
    return ((clock->frequency_hz * 31 + clock->ticks) * 31 + (uint64_t)clock->unix_ns) * 31 +
           clock->pid;
}

/* Followed by the name, type, layer, domain, data type, communicator and algorithm. */
struct ring_activity {
    uint16_t type;
    uint8_t kind, on_device;
    uint32_t unfinished, tid, device_id, stream_id, task_id;
    int64_t start_ns, end_ns; /* Unix time */
    uint64_t correlation_id, id, count, seq;
};

#define RING_ACTIVITY_TEXTS 7
#define RING_ACTIVITY_BYTES                                                                        \
    (sizeof(struct ring_activity) + RING_LINE_BYTES +                                              \
     (size_t)(RING_ACTIVITY_TEXTS - 1) * RING_NAME_BYTES)

/* An entry of the replay log. Followed by `size` bytes: a host channel's line or record, or a
 * group. */
struct kept_entry {
    uint16_t size;         /* stored first */
    uint8_t channel;       /* stored last */
    uint8_t is_definition; /* 1: a name, or how the device packs ids; 0: an unaging record */
    uint32_t unused;
    uint64_t position; /* the entry is read before the ring's records from this position on */
};

/* The `channel` of an entry that is a ring_group. */
#define RING_GROUP_CHANNEL 255
#define RING_MAX_RUNS_BYTES (16 * KIB)
/* The most ranks in all of a process's groups together. */
#define RING_MAX_DECLARED_RANKS (1 << 22)

/* Followed by the communicator, the description, and the ranks (proto/record/rank_runs.h). */
struct ring_group {
    int64_t declared_ns;
    uint32_t rank_count, unused;
};

#define RING_MAX_GROUP_BYTES                                                                       \
    (sizeof(struct ring_group) + RING_GROUP_BYTES + RING_NAME_BYTES + RING_MAX_RUNS_BYTES)

static inline size_t replay_entry_size(size_t size)
{
    return sizeof(struct kept_entry) + roundup(size, 8);
}

/*
 * The append-only replay log, which every new monitor reads from its start. It holds groups,
 * a device's names, and "unaging" records: those that stay valid, as for a loaded graph.
 */
struct ring_kept {
    uint64_t end;
    uint64_t unkept_definitions, unkept_reports; /* counts of entries that did not fit here */
    uint64_t unused[5];
    uint8_t data[REPLAY_LOG_BYTES];
};

struct ring_slot {
    uint32_t published; /* the span's serial, or 0 while it is being written or removed */
    uint32_t uses;      /* +1 at each claim and release; odd while claimed, and then the serial */
    struct ring_span span;
    char rest[512 - 8 - sizeof(struct ring_span)];
};

struct ring {
    uint64_t magic;
    uint64_t capacity; /* of `data`; a power of two */
    int64_t created_ns;
    uint64_t unused0[5];

    /* The writers' cache line. */
    uint64_t head;
    uint64_t lost;           /* records that the agent dropped */
    uint64_t lost_at_source; /* records that a device source lost before the agent got them */
    uint64_t unused1[5];

    /* Written by the monitor. They outlive it, so that the next monitor carries on from here. */
    uint64_t tail;
    uint64_t lost_reported;
    uint64_t taken; /* how many records monitors have read */
    int64_t taken_until_ns;
    uint64_t nudged; /* a writer has asked for a drain since the last drain */
    uint64_t lost_at_source_reported;
    uint64_t kept_taken; /* the end of what monitors have read of `kept` */
    uint64_t moving;     /* for crash recovery: low 32 bits of the new `tail` / 8 and `taken` */

    uint64_t touched[RING_SLOTS / 64]; /* a bit for each slot that has ever been claimed */
    /* Each device's and the host's latest clock, in case its record was missed. Type 0: none. */
    struct ring_clock clocks[RANKSCOPE_HOST_CLOCK + 1];
    /* The clocks in force at `tail`. The monitor writes this member and the next four. */
    struct ring_clock taken_clocks[RANKSCOPE_HOST_CLOCK + 1];
    /* 1 + the number of this process's records that monitors have read from their probes. */
    uint64_t kernel_taken;
    /* The number of the first step that no monitor has read or counted as lost. */
    uint64_t next_step;
    uint32_t next_step_serial; /* 0: no monitor has set it */
    /* Steps before `next_step` that are only in the monitor's memory, and lost if it is killed. */
    uint32_t unsaved_steps;
    uint64_t unused3[1355];
    struct ring_slot slots[RING_SLOTS];
    struct ring_kept kept;
    uint8_t data[];
};

_Static_assert(sizeof(struct ring) == 16 * KIB + 512 * RING_SLOTS + 64 + REPLAY_LOG_BYTES,
               "the layout is shared");
_Static_assert(sizeof(struct ring_collective) + RING_NAME_BYTES + RING_GROUP_BYTES +
                       RING_WORD_BYTES + RING_WORD_BYTES + sizeof(uint32_t) <
                   sizeof(((struct ring_slot *)0)->rest),
               "the longest span must fit in a slot");

/*
 * A record is a stamp and a payload, padded to 8 bytes. The stamp is stored last and holds the
 * record's own position, so a stale stamp from before a wrap-around is never mistaken for it.
 */
#define RING_STAMP_BYTES sizeof(uint64_t)
#define RING_MAX_PAYLOAD (sizeof(struct ring_raw) + RING_MAX_RAW)

static inline uint64_t ring_stamp(uint64_t position, size_t payload_size)
{
    return (position / 8 + 1) << 16 | payload_size;
}

static inline size_t ring_record_size(size_t payload_size)
{
    return RING_STAMP_BYTES + roundup(payload_size, 8);
}

#define load_acquire(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
#define store_release(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
/* Stores `value` and returns true if `*place` is `*expected`; else loads it into `*expected`. */
#define compare_exchange(place, expected, value)                                                   \
    __atomic_compare_exchange_n(place, expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)
