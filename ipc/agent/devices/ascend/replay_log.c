/* A lock-free, deduplicated log of Ascend names, replayed to a restarted monitor. */
#include "ipc/agent/devices/ascend/private.h"

#include <sys/mman.h>

/* Each loaded graph adds unaging records, without limit, so keep the last quarter for names. */
#define MAX_REPORTS_END (REPLAY_LOG_BYTES / 4 * 3)
#define PROBES 8

/* A key tries the next, larger table only after PROBES collisions, so few names touch few pages. */
static const size_t table_sizes[] = {1 << 12, 1 << 15, 1 << 18, 1 << 19};

/* Private memory, which a fork copies: the runtime in a child does not report its names again. */
static struct definitions {
    struct index_entry {
        uint64_t key, value; /* 0: none */
    } index[(1 << 12) + (1 << 15) + (1 << 18) + (1 << 19)];
    struct ring_kept log;
} * definitions;

static pthread_once_t *set_up_once;
WIPED_ON_FORK(set_up_once)

static void set_up(void)
{
    int saved = errno;

    if (definitions) { /* inherited at a fork: copy them to this process's ring */
        const struct ring_kept *log = &definitions->log;
        const struct kept_entry *entry;

        for (size_t at = 0; at < log->end; at += replay_entry_size(entry->size)) {
            entry = (const struct kept_entry *)(log->data + at);
            if (entry->channel)
                ring_log_append(&writer->ring->kept, REPLAY_LOG_BYTES, *entry, entry + 1);
        }
        writer->ring->kept.unkept_definitions = log->unkept_definitions;
        return;
    }
    void *memory = mmap(NULL, sizeof(*definitions), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory != MAP_FAILED) {
        madvise(memory, sizeof(*definitions), MADV_NOHUGEPAGE);
        definitions = memory;
    }
    errno = saved;
}

void replay_log_start(void)
{
    pthread_once(set_up_once, set_up);
}

/* Fibonacci hashing with linear probing. NULL if the key is absent and was not added. */
static struct index_entry *find(enum rankscope_channel channel, uint64_t id, bool add)
{
    uint64_t key = (id ^ (uint64_t)channel << 56) * UINT64_C(0x9e3779b97f4a7c15);
    struct index_entry *table = definitions ? definitions->index : NULL;

    key |= !key;
    for (size_t i = 0; table && i < COUNT_OF(table_sizes); table += table_sizes[i++]) {
        for (size_t probe = 0; probe < PROBES; probe++) {
            struct index_entry *entry = &table[((key >> 40) + probe) & (table_sizes[i] - 1)];
            uint64_t found = load_acquire(&entry->key);

            if (!found && !add)
                return NULL;
            if (!found && compare_exchange(&entry->key, &found, key))
                return entry;
            if (found == key)
                return entry;
        }
    }
    return NULL;
}

static uint64_t never_zero(uint64_t value)
{
    return value ? value : UINT64_C(1) << 63;
}

bool replay_log_has(enum rankscope_channel channel, uint64_t key, uint64_t value)
{
    replay_log_start();
    const struct index_entry *entry = find(channel, key, false);
    return entry && load_acquire(&entry->value) == never_zero(value);
}

/* What the log has no room for goes to the ring, so the current monitor still gets it. */
static void put_overflow(enum rankscope_channel channel, const void *data, size_t size,
                         uint64_t *count)
{
    __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
    if (agent_is_recording())
        channel_put_report(channel, data, size);
}

void replay_log_define(enum rankscope_channel channel, uint64_t key, uint64_t value,
                       const void *data, size_t size)
{
    const struct kept_entry head = {
        .size = (uint16_t)size, .channel = (uint8_t)channel, .is_definition = true};

    if (replay_log_has(channel, key, value))
        return;
    if (definitions && ring_log_append(&definitions->log, REPLAY_LOG_BYTES, head, data))
        __atomic_fetch_add(&definitions->log.unkept_definitions, 1, __ATOMIC_RELAXED);
    if (ring_log_append(&writer->ring->kept, REPLAY_LOG_BYTES, head, data))
        put_overflow(channel, data, size, &writer->ring->kept.unkept_definitions);
    /* Index the name last: a thread that finds it there goes on to report records that use it. */
    struct index_entry *entry = find(channel, key, true);
    if (entry)
        store_release(&entry->value, never_zero(value));
}

void replay_log_add_report(enum rankscope_channel channel, const void *record, size_t size)
{
    const struct kept_entry head = {.size = (uint16_t)size,
                                    .channel = (uint8_t)channel,
                                    .position = load_acquire(&writer->ring->head)};

    if (ring_log_append(&writer->ring->kept, MAX_REPORTS_END, head, record))
        put_overflow(channel, record, size, &writer->ring->kept.unkept_reports);
}
