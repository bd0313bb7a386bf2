/*
 * Makes large traces with the product's own writer, and prints how many records it wrote.
 *
 *   traces convert IN OUT                     what the product reads from IN, such as Kineto's JSON
 *   traces repeat IN OUT NODES LAPS KERNELS   a real job's steps, in its chunks, again and again
 *
 * KERNELS is how many launches and device kernels are added to each step.
 */
#include "plugin/analysis/stream.h"

#include <err.h>
#include <inttypes.h>

#define WARM_UP_STEPS 2
#define MAX_RANKS 64
#define OPS 300

struct writer {
    FILE *out;
    struct chunk_builder *builder;
    struct buffer bytes;
    struct rankscope_trainer trainer;
    uint64_t records;
};

/* What is repeated of one rank. */
struct lap {
    int64_t from_ns, to_ns;
    uint64_t steps, collectives;
};

static error_text error;

static int check(int result)
{
    if (result < 0)
        errx(2, "%s", *error.text ? error.text : strerror(-result));
    return result;
}

static void end_chunk(struct writer *writer)
{
    if (chunk_builder_count(writer->builder))
        check(chunk_builder_finish(writer->builder, &writer->trainer, 1, &writer->bytes));
    fwrite(writer->bytes.data, 1, writer->bytes.size, writer->out);
    writer->bytes.size = 0;
}

static void put(struct writer *writer, const activity_t *record)
{
    check(chunk_builder_add(writer->builder, record));
    writer->records++;
    if (chunk_builder_is_full(writer->builder))
        end_chunk(writer);
}

static void convert(struct writer *writer, const char *path)
{
    struct stream_record next;
    struct catalog catalog;

    check(catalog_read(&catalog, &path, 1, &(struct analysis_listener){0}, &error));
    for (size_t i = 0; i < catalog.shard_count; i++) {
        struct stream *stream = stream_new(&catalog, catalog.shards[i], NULL);

        writer->trainer = catalog.shards[i]->trainer;
        while (check(stream ? stream_next(stream, &next, &error) : -ENOMEM))
            put(writer, &next.activity);
        end_chunk(writer);
        stream_free(stream);
    }
    catalog_free(&catalog);
}

static int find_lap(void *laps, const struct rankscope_trainer *trainer, const activity_t *record)
{
    struct lap *lap = (struct lap *)laps + trainer->rank % MAX_RANKS;

    lap->collectives += record->kind == RANKSCOPE_COMMUNICATION;
    if (!activity_is_step(record) || record->unfinished || record->id < WARM_UP_STEPS)
        return 0;
    lap->from_ns = lap->steps++ ? lap->from_ns : record->start_ns;
    lap->to_ns = record->end_ns;
    return 0;
}

/* As a device reports them: a batch of calls, and then the work of two streams. */
static void put_device_work(struct writer *writer, const activity_t *step, uint64_t count)
{
    static char names[OPS][32];
    int64_t each_ns = (step->end_ns - step->start_ns) / (int64_t)(count + 2);

    for (uint64_t i = 0; count && i < 2 * count; i++) {
        uint64_t task = i % count, number = step->id * count + task, op = task * 7919 % OPS;
        uint64_t noise = (number + writer->trainer.rank) * UINT64_C(0x9e3779b97f4a7c15) >> 54;
        activity_t record = {.start_ns = step->start_ns + (int64_t)task * each_ns,
                             .correlation_id = number + 1};

        if (!*names[op])
            snprintf(names[op], sizeof(names[op]), "aclnnMatmul_MatMulV2_%" PRIu64, op);
        if (i < count) {
            record.kind = RANKSCOPE_API;
            record.name = "launch";
            record.op = names[op];
            record.layer = "node";
            record.pid = step->pid;
            record.tid = step->tid;
            record.end_ns = record.start_ns + each_ns * (int64_t)(1024 + noise) / 8192;
        } else {
            record.kind = task % 50 == 49 ? RANKSCOPE_COMMUNICATION : RANKSCOPE_KERNEL;
            record.name = record.kind == RANKSCOPE_KERNEL ? names[op] : "hcom_allReduce";
            record.kernel_name = names[op];
            record.type = "KERNEL_AICORE";
            record.comm_name = "dp";
            record.seq = number / 50;
            record.stream_id = record.kind == RANKSCOPE_KERNEL ? 2 : 5;
            record.task_id = number % 65536;
            record.start_ns += each_ns / 3;
            record.end_ns = record.start_ns + each_ns * (int64_t)(10 * op + noise) / 4096;
        }
        put(writer, &record);
    }
}

struct copy {
    struct writer *writer;
    struct lap laps[MAX_RANKS];
    int64_t lap_ns;
    uint64_t lap, kernels;
};

static int put_copy(void *context, const struct rankscope_trainer *trainer, const activity_t *real)
{
    const struct copy *copy = context;
    const struct lap *lap = &copy->laps[trainer->rank % MAX_RANKS];
    activity_t record = *real;

    if (real->start_ns < lap->from_ns || real->end_ns > lap->to_ns)
        return 0;
    record.start_ns += (int64_t)copy->lap * copy->lap_ns;
    record.end_ns += (int64_t)copy->lap * copy->lap_ns;
    record.seq += copy->lap * lap->collectives;
    record.id += activity_is_step(real) ? copy->lap * lap->steps : 0;
    put(copy->writer, &record);
    if (activity_is_step(real))
        put_device_work(copy->writer, &record, copy->kernels);
    return 0;
}

static void put_lap(struct copy *copy, const char *path, uint32_t nodes)
{
    struct rankscope_trainer *trainer = &copy->writer->trainer;
    struct trace_reader reader;
    struct chunk chunk;
    char host[32];

    check(trace_reader_open(&reader, path, &error));
    while (check(trace_reader_next(&reader, false, &chunk, &error)))
        for (uint32_t node = 0; node < nodes; node++) {
            snprintf(host, sizeof(host), "node%u", node);
            *trainer = chunk.trainer;
            trainer->host = host;
            trainer->rank += node * trainer->world_size;
            trainer->world_size *= nodes;
            chunk_each(&chunk, put_copy, copy);
            end_chunk(copy->writer);
        }
    trace_reader_close(&reader);
}

static void repeat(struct writer *writer, const char *path, char **numbers)
{
    struct copy copy = {.writer = writer, .kernels = strtoull(numbers[2], NULL, 10)};
    struct trace_reader reader;

    check(trace_reader_open(&reader, path, &error));
    check(trace_reader_each(&reader, find_lap, copy.laps, &error));
    trace_reader_close(&reader);
    for (size_t i = 0; i < MAX_RANKS; i++)
        copy.lap_ns = MAX(copy.lap_ns, copy.laps[i].to_ns - copy.laps[i].from_ns);
    for (; copy.lap < strtoull(numbers[1], NULL, 10); copy.lap++)
        put_lap(&copy, path, (uint32_t)strtoul(numbers[0], NULL, 10));
}

int main(int argc, char **argv)
{
    bool repeats = argc == 7 && !strcmp(argv[1], "repeat");
    struct writer writer = {.builder = chunk_builder_new()};

    if (!repeats && (argc != 4 || strcmp(argv[1], "convert") != 0))
        errx(2, "give `convert IN OUT` or `repeat IN OUT NODES LAPS KERNELS`");
    writer.out = fopen(argv[3], "w");
    if (!writer.out || !writer.builder || !trace_append_version(&writer.bytes))
        err(2, "cannot write %s", argv[3]);
    if (repeats)
        repeat(&writer, argv[2], argv + 4);
    else
        convert(&writer, argv[2]);
    check(trace_append_end(&writer.bytes, NULL, 0) ? 0 : -ENOMEM);
    end_chunk(&writer);
    if (ferror(writer.out) | fclose(writer.out))
        err(2, "cannot write %s", argv[3]);
    printf("%" PRIu64 "\n", writer.records);
    chunk_builder_free(writer.builder);
    buffer_free(&writer.bytes);
    return 0;
}
