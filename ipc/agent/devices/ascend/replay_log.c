/* Writes the log of what stays valid, without a lock, and knows what is in it. */
#include "ipc/agent/devices/ascend/reporter.h"

#include <sys/mman.h>

/* Graphs may be loaded without end, and must leave room for names. */
#define MAX_REPORTS_END (RING_KEPT_BYTES / 4 * 3)
#define PROBES 8

/* A key moves on to the next table only where one is crowded, so few names touch few pages. */
static const size_t table_sizes[] = {1 << 12, 1 << 15, 1 << 18, 1 << 19};

/* Private memory, which a fork copies: the runtime in a child does not say its names again. */
static struct definitions {
    struct known {
        uint64_t key, value; /* 0: none */
    } known[(1 << 12) + (1 << 15) + (1 << 18) + (1 << 19)];
    struct ring_kept log;
} * definitions;

/* Fails if the entry would end past `limit`. */
static bool append(struct ring_kept *log, size_t limit, struct kept_entry head, const void *data)
{
    for (;;) {
        uint64_t at = load_acquire(&log->end);
        struct kept_entry *entry;
        uint16_t size = 0;
        bool is_ours;

        if (at % 8 || at > limit - kept_entry_size(head.size))
            return false;
        entry = (struct kept_entry *)(log->data + at);
        /* The size is the claim, so that others can step over an entry that is not ready. */
        is_ours = __atomic_compare_exchange_n(&entry->size, &size, head.size, false,
                                              __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
        __atomic_compare_exchange_n(&log->end, &at,
                                    at + kept_entry_size(is_ours ? head.size : size), false,
                                    __ATOMIC_ACQ_REL, __ATOMIC_RELAXED);
        if (is_ours) {
            entry->position = head.position;
            entry->is_definition = head.is_definition;
            memcpy(entry + 1, data, head.size);
            store_release(&entry->channel, head.channel);
            return true;
        }
    }
}

static void inherit_definitions(void)
{
    const struct ring_kept *log = &definitions->log;
    const struct kept_entry *entry;

    for (size_t at = 0; at < log->end; at += kept_entry_size(entry->size)) {
        entry = (const struct kept_entry *)(log->data + at);
        if (entry->channel)
            append(&agent->ring->kept, RING_KEPT_BYTES, *entry, entry + 1);
    }
    agent->ring->kept.unkept_definitions = log->unkept_definitions;
}

static void set_up(void)
{
    int saved = errno;

    if (definitions) {
        inherit_definitions();
    } else {
        void *memory = mmap(NULL, sizeof(*definitions), PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

        if (memory != MAP_FAILED) {
            madvise(memory, sizeof(*definitions), MADV_NOHUGEPAGE);
            definitions = memory;
        }
    }
    errno = saved;
}

void kept_start(void)
{
    pthread_once(&agent->kept_once, set_up);
}

/* NULL if it is not there, or if there is no room to add it. */
static struct known *find(enum rankscope_channel channel, uint64_t id, bool add)
{
    uint64_t key = (id ^ (uint64_t)channel << 56) * UINT64_C(0x9e3779b97f4a7c15);
    struct known *table = definitions ? definitions->known : NULL;

    key |= !key;
    for (size_t i = 0; table && i < COUNT_OF(table_sizes); table += table_sizes[i++]) {
        for (size_t probe = 0; probe < PROBES; probe++) {
            struct known *known = &table[((key >> 40) + probe) & (table_sizes[i] - 1)];
            uint64_t found = load_acquire(&known->key);

            if (!found && !add)
                return NULL;
            if ((!found && __atomic_compare_exchange_n(&known->key, &found, key, false,
                                                       __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) ||
                found == key)
                return known;
        }
    }
    return NULL;
}

static uint64_t never_zero(uint64_t value)
{
    return value ? value : UINT64_C(1) << 63;
}

bool kept_has(enum rankscope_channel channel, uint64_t key, uint64_t value)
{
    const struct known *known;

    kept_start();
    known = find(channel, key, false);
    return known && load_acquire(&known->value) == never_zero(value);
}

/* What the log has no room for still reaches the monitor of the moment. */
static void put_unkept(enum rankscope_channel channel, const void *data, size_t size,
                       uint64_t *count)
{
    __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
    if (agent_is_recording())
        device_put_report(channel, data, size);
}

void kept_define(enum rankscope_channel channel, uint64_t key, uint64_t value, const void *data,
                 size_t size)
{
    const struct kept_entry head = {
        .size = (uint16_t)size, .channel = (uint8_t)channel, .is_definition = true};
    struct known *known;

    if (kept_has(channel, key, value))
        return;
    if (definitions && !append(&definitions->log, RING_KEPT_BYTES, head, data))
        __atomic_fetch_add(&definitions->log.unkept_definitions, 1, __ATOMIC_RELAXED);
    if (!append(&agent->ring->kept, RING_KEPT_BYTES, head, data))
        put_unkept(channel, data, size, &agent->ring->kept.unkept_definitions);
    /* Only now: a thread that finds it goes on to report records that rely on it. */
    known = find(channel, key, true);
    if (known)
        store_release(&known->value, never_zero(value));
}

void kept_add_report(enum rankscope_channel channel, const void *record, size_t size)
{
    const struct kept_entry head = {.size = (uint16_t)size,
                                    .channel = (uint8_t)channel,
                                    .position = load_acquire(&agent->ring->head)};

    if (!append(&agent->ring->kept, MAX_REPORTS_END, head, record))
        put_unkept(channel, record, size, &agent->ring->kept.unkept_reports);
}
