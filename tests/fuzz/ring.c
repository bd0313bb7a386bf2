/*
 * An agent's ring, as the monitor reads it into its store. Each piece is an order's byte and its
 * bytes. Most write a sound frame around those, and the rest scribble, or let the monitor read.
 */
#include "plugin/sources/private.h"
#include "tests/fuzz/rig.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define RING_BYTES (sizeof(struct ring) + RING_MIN_BYTES)

enum order {
    RECORD,
    RAW, /* a type, a channel, a device and a flag; and the bytes, whose size is filled in */
    CLOCK,
    HOLE,
    SLOT,
    LOG_ENTRY,
    SCRIBBLE, /* at a word of the header */
    DRAIN,
    RESTART, /* of the monitor */
    ORDERS
};

struct scene {
    struct ring *ring;
    int fd;
    struct agent_source source;
    uint64_t hash;
};

int ring_new(struct ring **ring)
{
    int fd = memfd_create("fuzz", MFD_ALLOW_SEALING);

    REQUIRE(!ftruncate(fd, RING_BYTES) && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK));
    *ring = mmap(NULL, RING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    REQUIRE(*ring != MAP_FAILED);
    (*ring)->magic = RING_MAGIC;
    (*ring)->capacity = RING_MIN_BYTES;
    /* So that records straddle its end. */
    (*ring)->head = (*ring)->tail = RING_MIN_BYTES - 72;
    return fd;
}

void ring_free(struct ring *ring, int fd)
{
    munmap(ring, RING_BYTES);
    close(fd);
}

static void write_at(struct ring *ring, uint64_t position, const void *data, size_t size)
{
    size_t at = position % RING_MIN_BYTES, first = MIN(size, RING_MIN_BYTES - at);

    memcpy(ring->data + at, data, first);
    memcpy(ring->data, (const char *)data + first, size - first);
}

void ring_add(struct ring *ring, struct input payload)
{
    uint64_t stamp = ring_stamp(ring->head, payload.size);

    write_at(ring, ring->head, &stamp, sizeof(stamp));
    write_at(ring, ring->head + sizeof(stamp), payload.data, payload.size);
    ring->head += ring_record_size(payload.size);
}

static void add_raw(struct ring *ring, struct input piece)
{
    struct ring_raw raw = {.type = take_number(&piece, 1) % 2 ? RING_REPORT : RING_RAW};
    struct buffer payload = {0};

    raw.channel = (uint8_t)take_number(&piece, 1);
    raw.device_id = (uint8_t)take_number(&piece, 1);
    raw.after_drop = take_number(&piece, 1) % 2;
    raw.size = (uint16_t)piece.size;
    buffer_append(&payload, &raw, sizeof(raw));
    buffer_append(&payload, piece.data, piece.size);
    ring_add(ring, (struct input){payload.data, payload.size});
    buffer_free(&payload);
}

static void add_clock(struct ring *ring, struct input piece)
{
    struct ring_clock clock = {0};

    memcpy(&clock, piece.data, MIN(piece.size, sizeof(clock)));
    clock.type = RING_CLOCK;
    clock.check = ring_clock_check(&clock);
    ring->clocks[clock.device_id % COUNT_OF(ring->clocks)] = clock;
    ring_add(ring, (struct input){(const uint8_t *)&clock, sizeof(clock)});
}

static void open_span(struct ring *ring, struct input piece)
{
    size_t index = take_number(&piece, 2) % RING_SLOTS;

    memcpy(&ring->slots[index], piece.data, MIN(piece.size, sizeof(*ring->slots)));
    ring->touched[index / 64] |= UINT64_C(1) << index % 64;
}

static void add_log_entry(struct ring *ring, struct input piece)
{
    struct kept_entry entry = {.channel = (uint8_t)take_number(&piece, 1), .position = ring->head};

    entry.is_definition = take_number(&piece, 1) % 2;
    entry.size = (uint16_t)piece.size;
    if (ring->kept.end > MIB)
        return;
    memcpy(mempcpy(ring->kept.data + ring->kept.end, &entry, sizeof(entry)), piece.data,
           piece.size);
    ring->kept.end += replay_entry_size(entry.size);
}

static void scribble(struct ring *ring, struct input piece)
{
    size_t word = take_number(&piece, 2);
    char *at = word & 0x8000 ? (char *)&ring->kept + word % 32 * 8
                             : (char *)ring + word % (offsetof(struct ring, slots) / 8) * 8;

    memcpy(at, piece.data, MIN(piece.size, 64));
}

static void obey(struct scene *scene, struct input piece)
{
    struct agent_source *source = &scene->source;
    unsigned order = take_number(&piece, 1) % ORDERS;

    piece.size = MIN(piece.size, RING_MAX_RAW);
    if (order == RECORD) {
        ring_add(scene->ring, piece);
    } else if (order == RAW) {
        add_raw(scene->ring, piece);
    } else if (order == CLOCK) {
        add_clock(scene->ring, piece);
    } else if (order == HOLE) {
        scene->ring->head += 8 * take_number(&piece, 1);
    } else if (order == SLOT) {
        open_span(scene->ring, piece);
    } else if (order == LOG_ENTRY) {
        add_log_entry(scene->ring, piece);
    } else if (order == SCRIBBLE) {
        scribble(scene->ring, piece);
    } else if (order == DRAIN) {
        agent_source_drain(source, monotonic_ns());
        agent_source_each_open(source, check_record, &scene->hash);
        if (source->decoder)
            decoder_tick(source->decoder);
    } else {
        agent_source_close(source);
        *source = (struct agent_source){.owner = source->owner, .pid = source->pid};
        agent_source_open(source, scene->fd, NULL);
    }
}

/* As a trace does. */
static void read_store(struct trainer *trainer)
{
    struct store_cursor cursor;
    struct stored stored;
    uint64_t hash = 0;

    store_cursor_open_past(&cursor, trainer->log, 0);
    while (store_cursor_next(&cursor, &stored)) {
        activity_to_unix_time(&stored.activity, registry_clock_offset_ns(trainer->registry));
        check_record(&hash, &stored.activity);
    }
}

static void run(struct input input)
{
    struct scene scene = {.source.pid = getpid()};
    struct registry registry;
    struct event_base *events = event_base_new();
    struct collector *collector;
    struct trainer *trainer;
    struct config config;
    struct log log = {0};

    REQUIRE(!config_load(&config, NULL, NULL, NULL));
    config.bpf = BPF_OFF;
    registry_init(&registry, &config, &log);
    REQUIRE(events && !collector_new(&collector, &registry, events, false, NULL));
    REQUIRE(!registry_add(&registry, &(struct identity){.job = "job"}, getuid(),
                          &(struct container){0}, getpid(), &trainer, NULL));
    scene.source.owner = sources_of(collector, trainer);
    scene.source.owner->lease = 0; /* so that boundaries go to the span aggregator */
    scene.fd = ring_new(&scene.ring);
    REQUIRE(!agent_source_open(&scene.source, scene.fd, NULL));
    while (input.size)
        obey(&scene, take_piece(&input));
    agent_source_finish(&scene.source, monotonic_ns());
    read_store(trainer);
    collector_free(collector);
    registry_free(&registry);
    event_base_free(events);
    ring_free(scene.ring, scene.fd);
}

static void seed_order(uint64_t head, size_t head_size, const void *data, size_t size)
{
    seed_number(head, head_size);
    seed_bytes(data, size);
    seed_text(PIECE_END);
}

static void seed_spans(void)
{
    static const uint16_t types[] = {RING_STEP,
                                     RING_RANGE,
                                     RING_API,
                                     RING_COLLECTIVE,
                                     RING_SAMPLE,
                                     RING_STREAM_SPAN,
                                     RING_TIMED_COLLECTIVE,
                                     RING_EXCEPTION,
                                     RING_FACT};
    struct ring_slot slot = {.published = 2, .rest = "name\0gc\0                   \0a\0b"};
    const size_t size = sizeof(slot.span) + 32;

    for (size_t i = 0; i < COUNT_OF(types); i++) {
        slot.span = (struct ring_span){
            .type = types[i], .serial = 1, .tid = 1, .size = size, .start_ns = 10, .end_ns = 20};
        seed_order(RECORD, 1, &slot.span, size);
        seed_order(SLOT, 3, &slot, offsetof(struct ring_slot, span) + size);
        seed_order(DRAIN, 1, NULL, 0);
        seed_end();
    }
}

static void seed_group(void)
{
    /* Its ranks are two runs: 1, 3, 5 and then 0. */
    const struct {
        struct ring_group head;
        char rest[16];
    } group = {{.declared_ns = 10, .rank_count = 4}, "tp\0mesh\0\2\3\4\11\1\0"};

    seed_order(LOG_ENTRY | RING_GROUP_CHANNEL << 8, 3, &group, sizeof(group.head) + 14);
    seed_order(DRAIN, 1, NULL, 0);
    seed_order(RESTART, 1, NULL, 0);
    seed_end();
}

static void make_seeds(void)
{
    struct ring_clock clock = {.frequency_hz = SECOND_NS, .unix_ns = SEED_NS};
    const struct ring_activity kernel = {
        .type = RING_ACTIVITY, .kind = RANKSCOPE_KERNEL, .start_ns = SEED_NS, .end_ns = SEED_NS};
    /* A task's start and end, and another start; and its track. */
    const uint64_t device[3][8] = {
        {0x100016bd30000, 100}, {0x100016bd30041, 101}, {0x200016bd30080, 102}};
    const uint64_t track[8] = {0x32213885a5a, 1, 50, 0x100010000, 66, 1};

    seed_spans();
    seed_group();
    seed_order(HOLE | 1 << 8, 2, NULL, 0);
    seed_order(RECORD, 1, &kernel, sizeof(kernel));
    seed_order(SCRIBBLE | offsetof(struct ring, lost) / 8 << 8, 3, "\1", 1);
    seed_end();

    seed_order(CLOCK, 1, &clock, sizeof(clock));
    clock.device_id = RANKSCOPE_HOST_CLOCK;
    seed_order(CLOCK, 1, &clock, sizeof(clock));
    seed_order(LOG_ENTRY | RANKSCOPE_CHANNEL_HASH_NAMES << 8, 3, "1:Add\n", 6);
    seed_order(RAW | 1 << 8 | RANKSCOPE_CHANNEL_COMPACT << 16, 5, track, sizeof(track));
    seed_order(RAW | RANKSCOPE_CHANNEL_STARS << 16, 5, device, sizeof(device));
    seed_order(DRAIN, 1, NULL, 0);
    seed_order(RESTART, 1, NULL, 0);
    seed_end();
}

const struct target ring_target = {"ring", run, make_seeds};
