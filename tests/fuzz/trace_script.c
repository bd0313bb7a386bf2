/* Orders fill a pattern of records, which is then played for some steps on each rank. */
#include "tests/fuzz/trace_script.h"

#include "proto/codec/trace_file.h"

#define RANKS 4
#define MAX_PATTERN 24
#define MAX_RECORDS 600

/* An order is this byte and four operands. */
enum order {
    RECORD,  /* its kind, its ranks, and its start and length in the step */
    FIELD,   /* of the last record: which, and its value, shifted */
    PLAY,    /* so many steps, of that length, on these ranks */
    FORGET,  /* that many of the pattern's records */
    TRAINER, /* for these ranks: which of its numbers, and the value, shifted */
    FLUSH,   /* the chunks, perhaps with an end of the trace */
    DAMAGE,  /* a byte of the file */
    ORDERS
};

#define UNFINISHED 0x80 /* with a record's ranks */
#define AT_EDGE 0x40    /* likewise: it ends with its step */

#define STACK "main (a.py:3);f (/lib/python3/traceback.py:1);<b>\033 (a.py:9)"

static const char *const words[] = {
    "",
    "step",
    "dataloader",
    "gc",
    "checkpoint",
    "kernel",
    "agent",
    "all_reduce",
    "python",
    "pt_data_worker",
    "main;take_gil",
    "futex_wait;schedule",
    "kineto",
    "runtime",
    "=1+\"<b>\033[1m\n,",
    "\xff\xc3",
    "phase",
    "KERNEL_AIVEC",
    DOMAIN_STREAM,
    STREAM_WAIT,
    STREAM_OTHER,
    STREAM_UNWATCHED,
    "backward",
    "pt_autograd_0",
    ASCEND_LAUNCH_THREAD,
    STACK,
    "_worker_loop (/site-packages/w.py:2);load (a.py:5); (:);x (",
    "forward",
    "optimizer",
    "evaluate",
    WAIT_SOCKET,
    WAIT_FILE,
    EXCEPTION_UNCAUGHT,
    EXCEPTION_HANDLING,
    "Too many open files",
    DOMAIN_COMPILE,
    DOMAIN_LOSS,
    LOSS_DIVERGED,
    DOMAIN_LOOP,
    LOOP_EXTRA_SYNC,
    LOOP_WORKERS_START,
    LOOP_TRAINING_BEGINS,
    COUNTER_RESIDENT,
    FACT_SCRIPT,
    FACT_CPUS,
    FACT_ONLY_CPU,
    FACT_THREADS,
    "1",
};

struct rank {
    struct rankscope_trainer trainer;
    struct chunk_builder *builder;
    int64_t now_ns;
    uint64_t step;
};

struct scene {
    struct rank ranks[RANKS];
    struct {
        activity_t record; /* with times from the step's start */
        struct rankscope_holder holder;
        unsigned ranks;
    } pattern[MAX_PATTERN];
    size_t pattern_count, record_count;
    struct buffer *file;
};

/* Up to 200 they are milliseconds, and then they double, up to the end of time. */
static int64_t ns_of(uint8_t byte)
{
    return byte <= 200 ? byte * MS_NS : INT64_C(1) << MIN(byte - 173, 61);
}

static void set_field(struct scene *scene, const uint8_t *operands)
{
    activity_t *record = &scene->pattern[scene->pattern_count - 1].record;
    struct rankscope_holder *holder = &scene->pattern[scene->pattern_count - 1].holder;
    const struct kind *kind = &activity_kinds[record->kind];
    const struct field *field = &kind->fields[operands[0] % kind->field_count];
    uint64_t value = (uint64_t)(int8_t)operands[1] << operands[2] % 64;
    const char *word = words[operands[1] % COUNT_OF(words)];

    if (field->type == FIELD_TEXT) {
        field_set_text(record, field, word);
    } else if (field->type == FIELD_HOLDERS) {
        *holder = (struct rankscope_holder){word, value, operands[3]};
        record->holders = holder;
        record->holder_count = 1;
    } else if (field->type == FIELD_RANKS) {
        static const uint32_t ranks[] = {0, 1, 2, 3, 0, 2, 1, 3, 3, 100000, UINT32_MAX};

        record->ranks = ranks + operands[1] % COUNT_OF(ranks);
        record->rank_count = MIN(operands[2] % 5U, COUNT_OF(ranks) - operands[1] % COUNT_OF(ranks));
    } else {
        field_set_number(record, field, field->type == FIELD_TIME ? value / 4 : value);
    }
}

static void set_trainer(struct rankscope_trainer *trainer, const uint8_t *operands)
{
    uint32_t *numbers[] = {&trainer->attempt, &trainer->rank, &trainer->uid, &trainer->pid,
                           &trainer->world_size};
    uint64_t value = (uint64_t)(int8_t)operands[2] << operands[3] % 64;
    unsigned which = operands[1] % (COUNT_OF(numbers) + 3);

    if (which < COUNT_OF(numbers))
        *numbers[which] = (uint32_t)value;
    else if (which == COUNT_OF(numbers))
        trainer->scheduler_since_ns = trainer->memory_since_ns = (int64_t)(value / 4);
    else
        *(which % 2 ? &trainer->host : &trainer->job) = words[operands[2] % COUNT_OF(words)];
}

static void add(struct scene *scene, struct rank *rank, activity_t record)
{
    record.start_ns = MIN(rank->now_ns + record.start_ns, MAX_TIME_NS);
    record.end_ns = MIN(rank->now_ns + record.end_ns, MAX_TIME_NS);
    record.pid += record.device_id ? 0 : rank->trainer.pid;
    record.tid += record.device_id ? 0 : rank->trainer.pid;
    record.id += rank->step;
    record.seq += rank->step;
    if (scene->record_count++ < MAX_RECORDS)
        chunk_builder_add(rank->builder, &record);
}

static void play_step(struct scene *scene, unsigned index, int64_t length_ns, bool unfinished)
{
    struct rank *rank = &scene->ranks[index];

    for (size_t i = 0; i < scene->pattern_count; i++) {
        activity_t record = scene->pattern[i].record;

        if (scene->pattern[i].ranks & AT_EDGE)
            record.end_ns = MAX(record.start_ns, length_ns);
        if (scene->pattern[i].ranks & 1U << index)
            add(scene, rank, record);
    }
    add(scene, rank,
        (activity_t){.kind = RANKSCOPE_MARKER,
                     .unfinished = unfinished,
                     .end_ns = length_ns,
                     .name = DOMAIN_STEP,
                     .domain = DOMAIN_STEP});
    rank->now_ns = MIN(rank->now_ns + length_ns, MAX_TIME_NS);
    rank->step++;
}

static void flush(struct scene *scene, bool ends)
{
    for (struct rank *rank = scene->ranks; rank < scene->ranks + RANKS; rank++)
        if (chunk_builder_count(rank->builder))
            chunk_builder_finish(rank->builder, &rank->trainer, 0, scene->file);
    if (ends)
        trace_append_end(scene->file, NULL, 0);
}

static void obey(struct scene *scene, unsigned order, const uint8_t *operands)
{
    if (order == RECORD && scene->pattern_count < MAX_PATTERN) {
        scene->pattern[scene->pattern_count].ranks = operands[1];
        scene->pattern[scene->pattern_count++].record =
            (activity_t){.kind = 1 + operands[0] % (KIND_COUNT - 1),
                         .unfinished = operands[1] & UNFINISHED,
                         .start_ns = ns_of(operands[2]),
                         .end_ns = MIN(ns_of(operands[2]) + ns_of(operands[3]), MAX_TIME_NS)};
    } else if (order == FIELD && scene->pattern_count) {
        set_field(scene, operands);
    } else if (order == PLAY) {
        for (unsigned i = 0; i < operands[0] % 32U * RANKS && scene->record_count < MAX_RECORDS;
             i++)
            if (operands[2] & 1U << i % RANKS)
                play_step(scene, i % RANKS, ns_of(operands[1]), operands[2] & UNFINISHED);
    } else if (order == FORGET) {
        scene->pattern_count -= MIN(scene->pattern_count, operands[0]);
    } else if (order == TRAINER) {
        for (unsigned i = 0; i < RANKS; i++)
            if (operands[0] & 1U << i)
                set_trainer(&scene->ranks[i].trainer, operands);
    } else if (order == FLUSH) {
        flush(scene, operands[0] % 2);
    } else if (order == DAMAGE) {
        ((uint8_t *)scene->file->data)[(operands[0] << 8 | operands[1]) % scene->file->size] =
            operands[2];
    }
}

void trace_script_run(struct input script, struct buffer *file)
{
    struct scene scene = {.file = file};

    trace_append_version(file);
    for (uint32_t i = 0; i < RANKS; i++)
        scene.ranks[i] = (struct rank){{.host = "h",
                                        .job = "job",
                                        .rank = i,
                                        .pid = 10 + 10 * i,
                                        .scheduler_since_ns = 1,
                                        .memory_since_ns = 1},
                                       chunk_builder_new(),
                                       SEED_NS,
                                       0};
    while (script.size >= 5) {
        const uint8_t *order = take_bytes(&script, 5).data;

        obey(&scene, *order % ORDERS, order + 1);
    }
    flush(&scene, !script.size);
    for (size_t i = 0; i < RANKS; i++)
        chunk_builder_free(scene.ranks[i].builder);
}

#define WRITE(...) buffer_append(script, (uint8_t[5]){__VA_ARGS__}, 5)
#define WRITE_RECORD(kind, ranks, start, length) WRITE(RECORD, (kind)-1, ranks, start, length)

static void write_field(struct buffer *script, uint32_t kind, const char *label, uint8_t value,
                        uint8_t shift)
{
    uint8_t index = 0;

    while (strcmp(activity_kinds[kind].fields[index].label, label) != 0)
        index++;
    WRITE(FIELD, index, value, shift, 99);
}

/* A wait for data, which another thread of rank 0 ends. */
static void write_sleep(struct buffer *script, uint8_t ranks, uint8_t length)
{
    WRITE_RECORD(RANKSCOPE_MARKER, ranks, 10, length);
    write_field(script, RANKSCOPE_MARKER, "domain", 2, 0);
    WRITE_RECORD(RANKSCOPE_OFF_CPU, ranks, 10, length);
    write_field(script, RANKSCOPE_OFF_CPU, "state", RANKSCOPE_SLEEPING, 0);
    write_field(script, RANKSCOPE_OFF_CPU, "wakerPid", 10, 0);
    write_field(script, RANKSCOPE_OFF_CPU, "wakerTid", 11, 0);
    WRITE_RECORD(RANKSCOPE_PAGE_FAULT, ranks, 10, length);
    write_field(script, RANKSCOPE_PAGE_FAULT, "tid", 1, 0);
}

static void write_each_kind(struct buffer *script)
{
    for (uint8_t kind = 1; kind < (uint8_t)KIND_COUNT; kind++) {
        WRITE_RECORD(kind, 1, kind, 2);
        WRITE(FIELD, 0, 14);
        if (kind <= RANKSCOPE_COMMUNICATION)
            write_field(script, kind, "correlationId", 1, 0);
        if (kind == RANKSCOPE_OFF_CPU)
            write_field(script, kind, "holders", 14, 9);
    }
    write_sleep(script, 1, 2);
    WRITE(PLAY, 1, 20, 1);
}

static uint8_t word_of(const char *text)
{
    uint8_t index = 0;

    while (strcmp(words[index], text) != 0)
        index++;
    return index;
}

static void write_stream_span(struct buffer *script, uint8_t ranks, uint8_t start, uint8_t length,
                              const char *name)
{
    WRITE_RECORD(RANKSCOPE_MARKER, ranks, start, length);
    write_field(script, RANKSCOPE_MARKER, "name", word_of(name), 0);
    write_field(script, RANKSCOPE_MARKER, "domain", word_of(DOMAIN_STREAM), 0);
    write_field(script, RANKSCOPE_MARKER, "sourceKind", RANKSCOPE_DEVICE, 0);
    write_field(script, RANKSCOPE_MARKER, "deviceId", 1, 0);
    write_field(script, RANKSCOPE_MARKER, "queuedNs", 40, 20);
}

/* The devices are half a step behind their hosts, and then rank 2's stands still. */
static void write_timed_device(struct buffer *script)
{
    write_stream_span(script, 7, 20, 80, "backward");
    write_field(script, RANKSCOPE_MARKER, "count", 1, 0);
    write_stream_span(script, 7, 100, 20, STREAM_WAIT);
    WRITE_RECORD(RANKSCOPE_COMMUNICATION, 7, 100, 20);
    write_field(script, RANKSCOPE_COMMUNICATION, "deviceId", 1, 0);
    write_field(script, RANKSCOPE_COMMUNICATION, "asynchronous", 1, 0);
    WRITE_RECORD(RANKSCOPE_COMMUNICATION, 7, 10, 1);
    WRITE(PLAY, 12, 100, 7);
    WRITE(FORGET, 4);
    write_stream_span(script, 4 | AT_EDGE | UNFINISHED, 20, 0, "backward");
    write_field(script, RANKSCOPE_MARKER, "queuedNs", 1, 36);
    WRITE(PLAY, 1, 210, 7 | UNFINISHED);
}

static void write_text(struct buffer *script, uint32_t kind, const char *label, const char *word)
{
    write_field(script, kind, label, word_of(word), 0);
}

/* Rank 2 spends the time that it has lost in one function, or else raises an exception there. */
static void write_python(struct buffer *script, bool raises)
{
    uint8_t kind = raises ? RANKSCOPE_EXCEPTION : RANKSCOPE_SAMPLE;

    WRITE_RECORD(RANKSCOPE_FACT, 7, 0, 0);
    write_text(script, RANKSCOPE_FACT, "name", FACT_SCRIPT);
    write_field(script, RANKSCOPE_FACT, "text", 14, 0);
    WRITE_RECORD(RANKSCOPE_MARKER, 7, 1, 8);
    write_text(script, RANKSCOPE_MARKER, "name", "forward");
    write_text(script, RANKSCOPE_MARKER, "domain", DOMAIN_PHASE);
    WRITE_RECORD(kind, 4, 40, 0);
    write_text(script, kind, "userStack", STACK);
    write_text(script, kind, raises ? "source" : "waitKind",
               raises ? EXCEPTION_UNCAUGHT : WAIT_SOCKET);
    write_field(script, kind, raises ? "text" : "waitName", 14, 0);
}

void trace_script_write(enum trace_scene scene, struct buffer *script)
{
    bool has_died = scene == SCENE_DIED || scene == SCENE_RAISED;

    if (scene == SCENE_EACH_KIND) {
        write_each_kind(script);
        return;
    }
    if (scene == SCENE_TIMED_DEVICE) {
        write_timed_device(script);
        return;
    }
    WRITE_RECORD(RANKSCOPE_COMMUNICATION, 7 | AT_EDGE, 90, 0);
    WRITE_RECORD(RANKSCOPE_KERNEL, 7 * (scene == SCENE_SLOW_DEVICE), 1, 80);
    WRITE(PLAY, 12, 100, 7);
    WRITE(FORGET, 2);
    WRITE_RECORD(RANKSCOPE_COMMUNICATION, 3 | AT_EDGE | UNFINISHED * (scene == SCENE_HUNG), 90, 0);
    if (scene == SCENE_SAMPLED || scene == SCENE_RAISED)
        write_python(script, scene == SCENE_RAISED);
    if (has_died) {
        WRITE_RECORD(RANKSCOPE_EXIT, 4, 50, 0);
        write_field(script, RANKSCOPE_EXIT, scene == SCENE_DIED ? "signal" : "status", 9, 0);
    } else if (scene == SCENE_SAMPLED) {
        WRITE_RECORD(RANKSCOPE_OFF_CPU, 4, 10, 70);
        write_field(script, RANKSCOPE_OFF_CPU, "state", RANKSCOPE_SLEEPING, 0);
    } else if (scene == SCENE_STARVED) {
        write_sleep(script, 1, 70);
    } else if (scene == SCENE_SLOW_DEVICE) {
        WRITE_RECORD(RANKSCOPE_KERNEL, 3, 1, 80);
        WRITE_RECORD(RANKSCOPE_KERNEL, 4, 1, 150);
    } else {
        WRITE_RECORD(RANKSCOPE_OFF_CPU, 4 | (AT_EDGE | UNFINISHED) * (scene == SCENE_HUNG), 10, 67);
        write_field(script, RANKSCOPE_OFF_CPU, "state",
                    scene == SCENE_HUNG ? RANKSCOPE_SLEEPING : RANKSCOPE_PREEMPTED, 0);
        write_field(script, RANKSCOPE_OFF_CPU, "runDelayNs", 1, 26);
        write_field(script, RANKSCOPE_OFF_CPU, "holders", 7, 23);
    }
    if (scene == SCENE_HUNG || has_died) {
        WRITE(PLAY, 1, 210, 7 | UNFINISHED);
    } else {
        WRITE_RECORD(RANKSCOPE_COMMUNICATION, 4 | AT_EDGE, 160, 0);
        WRITE(PLAY, 10, 170, 7);
    }
}
