/*
 * Fuzzes the decoder. An input is a script. Most opcodes write a valid record from a few small
 * numbers, so that starts, ends, tracks and calls match; the rest damage or deliver the records.
 * One decoder gets each delivery whole and another in pieces, and their records must agree.
 */
#include "tests/fuzz/fuzz.h"
#include "tests/support/ascend.h"

#define CHANNELS (RANKSCOPE_CHANNEL_TASK_NAMES + 1)
#define PICK(number, ...)                                                                          \
    ((const unsigned[]){__VA_ARGS__})[(number) % COUNT_OF(((const unsigned[]){__VA_ARGS__}))]

/* An instruction is four bytes: an opcode and three operands. */
enum opcode {
    STARS,
    STARS_V6,
    HWTS,
    TIMELINE,
    KEYPOINT,
    FLIP,
    CALL,
    TRACK,
    NODE_INFO,
    MARKER,
    NAME,
    RAW,   /* its bytes follow */
    POKE,  /* eight more bytes overwrite a part of what was written last */
    CUT,   /* shortens that */
    WAIT,  /* moves the time, either way */
    CLOCK, /* 24 more bytes are a clock */
    DELIVER,
    BREAK,
    QUERY,
    OPCODES
};

struct outcome {
    struct decoder *decoder;
    uint64_t hash, lost;
};

struct fixture {
    struct log logs[CHANNELS];
    uint32_t channel; /* that was written last */
    uint64_t ticks;   /* of the device */
    struct outcome outcomes[2];
};

/* Damaged lines are counted in a Gap for each piece. */
static void on_record(void *context, const activity_t *record)
{
    struct outcome *outcome = context;
    uint64_t unused = 0;

    check_record(record->kind == RANKSCOPE_GAP ? &unused : &outcome->hash, record);
    outcome->lost += record->lost;
}

static struct log *log_of(struct fixture *fixture, unsigned channel)
{
    return &fixture->logs[fixture->channel = channel % CHANNELS];
}

static void add_device_record(struct fixture *fixture, unsigned opcode, unsigned a, unsigned b,
                              unsigned c)
{
    unsigned track = a & 0x80 ? RANKSCOPE_CHANNEL_TS_TRACK_V6 : RANKSCOPE_CHANNEL_TS_TRACK;
    uint64_t ticks = fixture->ticks++;
    uint8_t *record;

    if (opcode == STARS) {
        add_stars(log_of(fixture, RANKSCOPE_CHANNEL_STARS), PICK(a, 0, 1, 34, 35), a >> 2,
                  (b & 0xf) | (b & 0xf0) << 8, c, ticks);
    } else if (opcode == STARS_V6) {
        add_stars_v6(log_of(fixture, RANKSCOPE_CHANNEL_STARS_V6), a % 2, a >> 2, b << 16 | c,
                     ticks);
    } else if (opcode == HWTS) {
        add_hwts(log_of(fixture, RANKSCOPE_CHANNEL_HWTS + (a >> 7)), a % 4, b, c, ticks);
    } else if (opcode == TIMELINE) {
        add_timeline(log_of(fixture, track), PICK(a, 2, 3, 7, 8), b, c, ticks);
    } else if (opcode == KEYPOINT) {
        unsigned tag = PICK(a, 0, 1, 2, 3, 4, 11, 12, 10000, 10001, 20000, 20001, 60000, 60001);

        put(add_keypoint(log_of(fixture, track), tag, b, c, ticks), 32, 2, tag);
    } else {
        record = add_report(log_of(fixture, track), 14, 40);
        put(record, 8, 8, ticks);
        put(record, 16, 2, b);
        put(record, 18, 2, a % 8);
        put(record, 22, 2, c);
    }
}

static void add_host_record(struct fixture *fixture, unsigned opcode, unsigned a, unsigned b,
                            unsigned c)
{
    unsigned compact = RANKSCOPE_CHANNEL_COMPACT + (a >> 7);
    uint64_t ns = 10 * fixture->ticks++;
    char text[156] = "";
    uint8_t *record;

    if (opcode == CALL) {
        record = add_api(log_of(fixture, RANKSCOPE_CHANNEL_API),
                         PICK(a, 10000, 5500, 20000, 5000, 15000, 5500, 100, 10000),
                         PICK(a >> 3, 5, 0x10001, 0x10002, 66), ns - 10 * b,
                         a & 0x80 ? UINT64_MAX : ns, c);
        put(record, 8, 1, record[8] + (a >> 5 & 3));
    } else if (opcode == TRACK) {
        unsigned type = PICK(a, 66, 0, 52, 98, 6, 13, 2, 200);

        record = add_track(log_of(fixture, compact), b, c, type, ns, c % 8);
        put(record, 30, 2, a >> 3 & 7);
        if (a & 0x40) { /* the second version */
            put(record, 4, 4, 808);
            put(record, 28, 4, b);
            put(record, 32, 8, (uint64_t)type << 32 | c);
        }
    } else if (opcode == NODE_INFO) {
        record = add_host(log_of(fixture, compact), 64, PICK(a, 10000, 10000, 5000),
                          PICK(a, 0, 10, 804), ns);
        put(record, 24, 1, b);
        put(record, a % 3 ? 42 : 36, 1, c);
    } else {
        memset(text, 'm', a & 0x80 ? sizeof(text) - 1 : 3);
        record = add_marker(log_of(fixture, RANKSCOPE_CHANNEL_ADDITIONAL), a % 4, c,
                            (ns & ~UINT64_C(0xff)), ns, text);
        put(record, 24, 2, !(a & 4));
        put(record, 26, 2, b);
        put(record, 88, 8, a >> 3 & 7);
    }
}

static void add_name(struct fixture *fixture, unsigned a, unsigned b, unsigned c)
{
    static const char *const names[] = {"step", "KERNEL_AIVEC", "hcom_allReduce_", "FFTS_PLUS", ""};
    static const char *const lines[] = {"%u:%s\n", "5000_%u:%s\r\n", "%2$s 1 %1$u 0\n"};
    error_text line;

    error_format(&line, lines[a % 3], b, names[c % COUNT_OF(names)]);
    buffer_append(&log_of(fixture, RANKSCOPE_CHANNEL_HASH_NAMES + a % 3)->bytes, line.text,
                  strlen(line.text));
}

static void deliver(struct fixture *fixture, unsigned first, unsigned device_id, uint64_t seed)
{
    for (unsigned i = 0; i < CHANNELS; i++) {
        unsigned channel = (first + CHANNELS - i) % CHANNELS;
        struct buffer *bytes = &fixture->logs[channel].bytes;
        struct input rest = {bytes->data, bytes->size};

        if (rest.size)
            decoder_feed(fixture->outcomes[0].decoder, channel, device_id, rest.data, rest.size);
        while (rest.size) {
            struct input piece = take_bytes(&rest, 1 + next_random(&seed) % 200);

            decoder_feed(fixture->outcomes[1].decoder, channel, device_id, piece.data, piece.size);
        }
        bytes->size = 0;
    }
}

static void call_decoder(struct outcome *outcome, unsigned opcode, unsigned a, unsigned b,
                         unsigned c, struct input more)
{
    struct decoder *decoder = outcome->decoder;
    struct rankscope_clock clock = {.device_id = a};

    if (opcode == CLOCK) {
        clock.frequency_hz = take_number(&more, 8);
        clock.ticks = take_number(&more, 8);
        clock.unix_ns = (int64_t)take_number(&more, 8);
        decoder_set_clock(decoder, &clock);
    } else if (opcode == BREAK) {
        decoder_break(decoder, a % CHANNELS, b, c % 2);
    } else if (a % 4 == 0) {
        decoder_tick(decoder);
    } else if (a % 4 == 1) {
        decoder_emit_ready(decoder);
    } else {
        if (a % 4 == 2)
            decoder_advance(decoder, EPOCH_NS + ((int64_t)b << c % 54));
        decoder_each_open(decoder, on_record, outcome);
        decoder_each_held(decoder, on_record, outcome);
        outcome->hash += decoder_holds_records(decoder);
    }
}

static void run_instruction(struct fixture *fixture, struct input *input)
{
    uint32_t word = (uint32_t)take_number(input, 4);
    unsigned opcode = (word & 0xff) % OPCODES, a = word >> 8 & 0xff, b = word >> 16 & 0xff,
             c = word >> 24;
    static const size_t extra_bytes[OPCODES] = {[POKE] = 8, [CLOCK] = 24};
    struct input more = take_bytes(input, opcode == RAW ? b : extra_bytes[opcode]);
    struct buffer *last = &fixture->logs[fixture->channel].bytes;

    if (opcode <= FLIP) {
        add_device_record(fixture, opcode, a, b, c);
    } else if (opcode <= MARKER) {
        add_host_record(fixture, opcode, a, b, c);
    } else if (opcode == NAME) {
        add_name(fixture, a, b, c);
    } else if (opcode == RAW) {
        buffer_append(&log_of(fixture, a)->bytes, more.data, more.size);
    } else if (opcode == POKE) {
        if (a < last->size)
            memcpy((char *)last->data + last->size - a - 1, more.data,
                   MIN(MIN(more.size, b), a + 1));
    } else if (opcode == CUT) {
        last->size -= MIN(a, last->size);
    } else if (opcode == WAIT) {
        fixture->ticks += (uint64_t)(int8_t)a << b % 64;
    } else if (opcode == DELIVER) {
        deliver(fixture, a, b, c);
    } else {
        call_decoder(&fixture->outcomes[0], opcode, a, b, c, more);
        call_decoder(&fixture->outcomes[1], opcode, a, b, c, more);
    }
}

static void run(struct input input)
{
    struct fixture fixture = {.ticks = 1000};
    struct outcome *whole = &fixture.outcomes[0], *split = &fixture.outcomes[1];

    whole->decoder = clocked_decoder(on_record, whole);
    split->decoder = clocked_decoder(on_record, split);
    while (input.size)
        run_instruction(&fixture, &input);
    deliver(&fixture, CHANNELS - 1, 0, fixture.ticks);
    end_decoder(whole->decoder);
    end_decoder(split->decoder);
    REQUIRE(whole->hash == split->hash && whole->lost == split->lost);
    for (size_t i = 0; i < CHANNELS; i++)
        buffer_free(&fixture.logs[i].bytes);
}

static void seed_instruction(enum opcode opcode, unsigned a, unsigned b, unsigned c)
{
    seed_number(opcode | a << 8 | b << 16 | c << 24, 4);
}

static void make_seeds(void)
{
    /* A collective of two tasks, launched or in a graph, on each kind of device. */
    for (unsigned kind = 0; kind < 2 * (TIMELINE + 1); kind++) {
        unsigned device = kind / 2, in_graph = kind % 2 << 7;

        seed_instruction(NAME, 0, 1, 2);
        for (unsigned task = 0; task < 2; task++) {
            seed_instruction(TRACK, in_graph | (device == STARS_V6) << 6, 0, task);
            seed_instruction(CALL, 1 | 1 << 3, 1, 0);
        }
        seed_instruction(NODE_INFO, in_graph ? 130 : 1, 4, 1);
        seed_instruction(CALL, 0, 6, 1);
        for (unsigned edge = 0; edge < 8; edge++)
            seed_instruction(device, edge % 2, 0, edge / 2 % 2);
        seed_instruction(DELIVER, CHANNELS - 1, 0, 0);
        seed_instruction(QUERY, kind, 0, 0);
        seed_end();
    }
    for (unsigned i = 0; i < 13; i++) {
        seed_instruction(MARKER, 1 | (i % 2 == 0) << 7, i % 2, i / 2);
        seed_instruction(KEYPOINT, i, 0, 2);
    }
    seed_end();
}

const struct target decoders_target = {"decoders", run, make_seeds};
