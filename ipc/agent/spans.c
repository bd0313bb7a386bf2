/*
 * Steps, ranges, calls and collectives. An open span is held in a shared slot, where the monitor
 * can see it even if the trainer hangs or is killed. At its end it is copied into the ring.
 */
#define RANKSCOPE_NO_INLINE
#include "ipc/agent/agent.h"
#include "ipc/agent/link.h"

/* A thread starts its search for a free slot at its own home slot, to avoid false sharing. */
#define HOME_SLOTS 32
/* A thread that must skip more busy slots than this moves its home, to shorten later searches. */
#define NEAR_SLOTS 12
#define MAX_COMMUNICATORS 4096

struct thread {
    uint32_t generation, tid, home;
};

/* A slot that has been claimed, and is not yet published. */
struct claim {
    struct ring_slot *slot;
    uint32_t index, serial, tid;
};

/* What last began or numbered the step in progress. */
enum step_origin {
    STEP_FIRST,    /* the agent's start */
    STEP_COUNTED,  /* rankscope_step() */
    STEP_INFERRED, /* rankscope_step_inferred() */
    STEP_NUMBERED, /* rankscope_step_set() */
};

struct step_numbering {
    enum step_origin origin;
    uint64_t last_given;  /* the number last given to rankscope_step_set() */
    bool skips_inferred;  /* ignore the next inferred end: the program ends its own steps */
    bool may_be_repeated; /* since `last_given`, at most one step has ended, an inferred one */
};

static struct {
    struct step_numbering numbering; /* under the writer's `step_lock`; the rest is atomic */
    uint32_t threads;                /* how many threads have begun a span */
    struct communicator {
        uint64_t hash, next_seq;
    } communicators[MAX_COMMUNICATORS];
} * state;
WIPED_ON_FORK(state)

static __thread struct thread cached_thread;

static ALWAYS_INLINE struct thread this_thread(void)
{
    struct thread thread = cached_thread;

    if (thread.generation != writer->generation) {
        uint32_t number = __atomic_fetch_add(&state->threads, 1, __ATOMIC_RELAXED);

        thread = (struct thread){writer->generation, (uint32_t)gettid(),
                                 (number * HOME_SLOTS + 1) % RING_SLOTS};
        cached_thread = thread;
    }
    return thread;
}

/* Fails if nothing is being recorded, or if no slot is free. The latter counts as a lost span. */
static ALWAYS_INLINE int claim_slot(struct claim *claim)
{
    if (!agent_is_recording())
        return -ENOTCONN;
    struct ring *ring = writer->ring;
    struct thread thread = this_thread();
    for (uint32_t tried = 0; tried < RING_SLOTS; tried++) {
        uint32_t index = (thread.home + tried) % RING_SLOTS;
        uint32_t uses = __atomic_load_n(&ring->slots[index].uses, __ATOMIC_RELAXED);
        uint64_t *touched = &ring->touched[index / 64], bit = UINT64_C(1) << index % 64;

        if (uses % 2 || !__atomic_compare_exchange_n(&ring->slots[index].uses, &uses, uses + 1,
                                                     false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED))
            continue;
        if (!(load_acquire(touched) & bit))
            __atomic_fetch_or(touched, bit, __ATOMIC_ACQ_REL);
        if (tried > NEAR_SLOTS)
            cached_thread.home = index;
        *claim = (struct claim){&ring->slots[index], index, uses + 1, thread.tid};
        return 0;
    }
    ring_count_lost(1);
    return -ENOBUFS;
}

/* As ring_put_text(), but copies a short text inline, which beats calling strnlen and memcpy. */
static ALWAYS_INLINE char *put_text(char *at, const char *text, size_t room)
{
    if (text) {
#pragma GCC unroll 16
        for (size_t i = 0; i < 16; i++)
            if (!(at[i] = text[i]))
                return at + i + 1;
    }
    return ring_put_text(at, text, room);
}

/* `end` is the end of what was written to the slot's `rest`. */
static ALWAYS_INLINE void fill_span(const struct claim *claim, enum ring_type type, uint64_t id,
                                    const char *end)
{
    struct ring_span *span = &claim->slot->span;

    span->type = type;
    span->slot = (uint16_t)claim->index;
    span->serial = claim->serial;
    span->tid = claim->tid;
    span->size = (uint32_t)(end - (const char *)span);
    span->id = id;
}

/* The handle is 16 bits of generation, 16 of slot index and 32 of serial. */
static ALWAYS_INLINE rankscope_span publish(const struct claim *claim, int64_t start_ns)
{
    claim->slot->span.start_ns = start_ns;
    store_release(&claim->slot->published, claim->serial);
    return (uint64_t)(uint16_t)writer->generation << 48 | (uint64_t)claim->index << 32 |
           claim->serial;
}

/* Copies the span into the ring, and returns the time of its end. */
static ALWAYS_INLINE int64_t record(const struct ring_slot *slot, bool instant)
{
    size_t size =
        sizeof(slot->span) + MIN(slot->span.size - sizeof(slot->span), sizeof(slot->rest));
    uint64_t position;

    if (ring_reserve(size, 1, &position))
        return monotonic_ns();
    int64_t end_ns = instant ? slot->span.start_ns : monotonic_ns();
    ring_write_short(position, (const char *)slot + offsetof(struct ring_slot, span), size);
    *ring_word(position + RING_STAMP_BYTES + offsetof(struct ring_span, end_ns)) = (uint64_t)end_ns;
    ring_commit(position, size);
    return end_ns;
}

/* Returns NULL for a span that began before a fork or has already ended. */
static ALWAYS_INLINE struct ring_slot *find_open_slot(rankscope_span span)
{
    struct ring *ring = writer ? load_acquire(&writer->ring) : NULL;
    uint32_t index = span >> 32 & 0xffff, serial = (uint32_t)span;

    if (!serial || !ring || span >> 48 != (uint16_t)writer->generation)
        return NULL;
    if (index == RING_STEP_SLOT || index >= RING_SLOTS)
        return NULL;
    return load_acquire(&ring->slots[index].published) == serial ? &ring->slots[index] : NULL;
}

static ALWAYS_INLINE void release_slot(struct ring_slot *slot, rankscope_span span)
{
    store_release(&slot->published, 0);
    store_release(&slot->uses, (uint32_t)span + 1);
}

static ALWAYS_INLINE void end_span(rankscope_span span, bool instant)
{
    struct ring_slot *slot = find_open_slot(span);

    if (!slot)
        return;
    record(slot, instant);
    release_slot(slot, span);
}

void rankscope_end(rankscope_span span)
{
    end_span(span, false);
}

void rankscope_withdraw(rankscope_span span)
{
    struct ring_slot *slot = find_open_slot(span);

    if (slot)
        release_slot(slot, span);
}

void rankscope_discard(rankscope_span span)
{
    if (find_open_slot(span))
        ring_count_lost(1);
    rankscope_withdraw(span);
}

rankscope_span rankscope_range_begin(const char *name, const char *domain)
{
    struct claim claim;

    if (claim_slot(&claim))
        return 0;
    int64_t start_ns = monotonic_ns(); /* read first, so the CPU overlaps it with the copying */
    char *end = put_text(claim.slot->rest, name, RING_NAME_BYTES);
    end = put_text(end, domain, RING_GROUP_BYTES);
    fill_span(&claim, RING_RANGE, (uint64_t)(claim.serial / 2) * RING_SLOTS + claim.index, end);
    return publish(&claim, start_ns);
}

void rankscope_mark(const char *name, const char *domain)
{
    end_span(rankscope_range_begin(name, domain), true);
}

rankscope_span rankscope_api_begin(const char *name, uint64_t correlation_id)
{
    struct claim claim;

    if (claim_slot(&claim))
        return 0;
    fill_span(&claim, RING_API, correlation_id, put_text(claim.slot->rest, name, RING_NAME_BYTES));
    return publish(&claim, monotonic_ns());
}

/* Reads and advances a communicator's next number. Fails if the lock-free hash table is full. */
static int advance_seq(const char *comm_name, uint64_t by, uint64_t *seq)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325); /* FNV-1a */

    for (; comm_name && *comm_name; comm_name++)
        hash = (hash ^ (uint8_t)*comm_name) * UINT64_C(0x100000001b3);
    hash |= !hash;
    for (size_t probe = 0; probe < MAX_COMMUNICATORS; probe++) {
        struct communicator *entry = &state->communicators[(hash + probe) % MAX_COMMUNICATORS];
        uint64_t found = load_acquire(&entry->hash);

        if (!found && compare_exchange(&entry->hash, &found, hash))
            found = hash;
        if (found == hash) {
            *seq = __atomic_fetch_add(&entry->next_seq, by, __ATOMIC_RELAXED);
            return 0;
        }
    }
    return -ENOSPC;
}

uint64_t rankscope_collective_count(const char *comm_name)
{
    uint64_t count = 0;

    if (agent_is_started())
        advance_seq(comm_name, 0, &count);
    return count;
}

/* Writes what follows a collective's ring_span, and returns its end. */
static char *put_collective(char *at, const struct rankscope_collective *given, uint64_t seq)
{
    const struct ring_collective numbers = {given->count, seq, given->device_id, given->stream_id};

    at = mempcpy(at, &numbers, sizeof(numbers));
    at = ring_put_text(at, given->name, RING_NAME_BYTES);
    at = ring_put_text(at, given->comm_name, RING_GROUP_BYTES);
    at = ring_put_text(at, given->data_type, RING_WORD_BYTES);
    at = ring_put_text(at, given->alg_type, RING_WORD_BYTES);
    return given->has_peer ? mempcpy(at, &given->peer, sizeof(given->peer)) : at;
}

rankscope_span rankscope_collective_begin(const struct rankscope_collective *collective)
{
    struct rankscope_collective given;
    struct claim claim;
    uint64_t seq;

    if (!agent_is_started())
        return 0;
    bool is_numbered =
        options_copy(&given, sizeof(given), collective) && !advance_seq(given.comm_name, 1, &seq);
    if (!agent_is_recording())
        return 0;
    if (!is_numbered) {
        ring_count_lost(1);
        return 0;
    }
    if (claim_slot(&claim))
        return 0;
    fill_span(&claim, given.asynchronous ? RING_ASYNC_COLLECTIVE : RING_COLLECTIVE,
              given.correlation_id, put_collective(claim.slot->rest, &given, seq));
    return publish(&claim, monotonic_ns());
}

rankscope_span rankscope_device_span(const struct rankscope_device_span *span)
{
    struct rankscope_device_span given;
    struct rankscope_collective collective;
    struct ring_slot finished;
    struct claim claim = {.slot = &finished};

    if (!agent_is_recording())
        return 0;
    if (!options_copy(&given, sizeof(given), span) ||
        (given.collective && !options_copy(&collective, sizeof(collective), given.collective))) {
        ring_count_lost(1);
        return 0;
    }
    if (given.unfinished && claim_slot(&claim))
        return 0;
    if (given.collective) {
        fill_span(&claim, RING_TIMED_COLLECTIVE, collective.correlation_id,
                  put_collective(claim.slot->rest, &collective, given.seq));
    } else {
        const struct ring_stream_span numbers = {given.queued_ns, given.device_id, given.stream_id};
        char *name = mempcpy(claim.slot->rest, &numbers, sizeof(numbers));

        fill_span(&claim, RING_STREAM_SPAN, given.untimed_waits,
                  put_text(name, given.name, RING_NAME_BYTES));
    }
    claim.slot->span.end_ns = given.end_ns;
    if (given.unfinished)
        return publish(&claim, given.start_ns);
    finished.span.start_ns = given.start_ns;
    ring_put(&finished.span, finished.span.size, 1);
    return 0;
}

/* Overwrites the step in progress, without recording it. The step's slot is never released. */
static void replace_step(struct ring_slot *slot, uint64_t number, int64_t start_ns)
{
    const struct claim claim = {slot, RING_STEP_SLOT, (slot->uses + 1) | 1, this_thread().tid};

    store_release(&slot->published, 0);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    store_release(&slot->uses, claim.serial);
    fill_span(&claim, RING_STEP, number, slot->rest);
    publish(&claim, start_ns);
}

/* Records the step in progress, and begins step `number` at its end. */
static void begin_step(struct ring_slot *slot, uint64_t number)
{
    slot->span.tid = this_thread().tid;
    bool is_recorded = slot->span.type && agent_is_recording();
    replace_step(slot, number, is_recorded ? record(slot, false) : monotonic_ns());
}

/* Returns the step's slot, or NULL if the agent cannot start. Also retries a missing thread. */
static struct ring_slot *find_step_slot(void)
{
    if (!agent_is_started())
        return NULL;
    if (load_acquire(&link_lacks_thread))
        link_retry_if_due();
    return &writer->ring->slots[RING_STEP_SLOT];
}

static void begin_next_step(enum step_origin origin)
{
    struct ring_slot *slot = find_step_slot();

    if (!slot)
        return;
    pthread_mutex_lock(&writer->step_lock);
    if (origin != STEP_INFERRED || !state->numbering.skips_inferred) {
        begin_step(slot, slot->span.id + 1);
        state->numbering.may_be_repeated =
            origin == STEP_INFERRED && state->numbering.origin == STEP_NUMBERED;
        state->numbering.origin = origin;
    }
    state->numbering.skips_inferred = false;
    pthread_mutex_unlock(&writer->step_lock);
}

uint64_t rankscope_step_number(void)
{
    if (!ring_is_published())
        return 0;
    pthread_mutex_lock(&writer->step_lock);
    uint64_t number = writer->ring->slots[RING_STEP_SLOT].span.id;
    pthread_mutex_unlock(&writer->step_lock);
    return number;
}

void rankscope_step(void)
{
    begin_next_step(STEP_COUNTED);
}

void rankscope_step_inferred(void)
{
    begin_next_step(STEP_INFERRED);
}

/* Whether rankscope_step_set(`number`) leaves the step in progress, `current`, as it is. */
static bool changes_nothing(const struct step_numbering *numbering, uint64_t current,
                            uint64_t number)
{
    if (number == current)
        return true;
    if (numbering->may_be_repeated && number == numbering->last_given)
        return true;
    /* At the bottom of its loop, a program gives the number of the step whose end was inferred. */
    return numbering->origin == STEP_INFERRED && number + 1 == current;
}

/* Whether setting `number` ends step `current`. If not, that step just began and is renumbered. */
static bool ends_step(const struct step_numbering *numbering, uint64_t current, uint64_t number)
{
    if (numbering->origin == STEP_COUNTED)
        return number == current + 1;
    return numbering->origin != STEP_INFERRED;
}

void rankscope_step_set(uint64_t number)
{
    /* If this call starts the agent, there is no start-up to record as step 0. */
    bool was_started = ring_is_published();
    struct ring_slot *slot = find_step_slot();

    if (!slot)
        return;
    pthread_mutex_lock(&writer->step_lock);
    /* The program counts up itself, as for micro-batches; an inferred end would split its step. */
    bool is_in_loop = state->numbering.origin == STEP_NUMBERED && number == slot->span.id + 1;
    if (changes_nothing(&state->numbering, slot->span.id, number))
        replace_step(slot, slot->span.id, slot->span.start_ns); /* updates only the step's tid */
    else if (was_started && ends_step(&state->numbering, slot->span.id, number))
        begin_step(slot, number);
    else
        replace_step(slot, number, slot->span.start_ns);
    state->numbering = (struct step_numbering){STEP_NUMBERED, number, .skips_inferred = is_in_loop,
                                               .may_be_repeated = true};
    pthread_mutex_unlock(&writer->step_lock);
}
