/* Imports a Kineto trace, or our own export in its format. The chunks must read back. */
#include "plugin/import/kineto/private.h"
#include "tests/fuzz/fuzz.h"

static void check_chunk(const char *bytes, const struct imported_chunk *place)
{
    struct rankscope_holder holders[MAX_HOLDERS];
    struct arena arena;
    struct chunk chunk;
    activity_t record;
    uint64_t hash = 0;

    arena_init(&arena, 64 * MIB);
    REQUIRE(!chunk_unpack(&chunk, &arena, bytes + place->offset, place->size));
    for (size_t i = 0; i < chunk_count(&chunk); i++) {
        struct record_head head;

        REQUIRE(chunk_record_head(&chunk, i, &head));
        REQUIRE(chunk_record(&chunk, &head, &record, holders) &&
                record.start_ns >= place->start_ns);
        check_record(&hash, &record);
    }
    arena_release(&arena);
}

/* The reader's buffer is larger than the input, and would hide a read past its end from ASan. */
static void scan_last_event(struct input input)
{
    static struct event_storage storage;
    const char *bytes = (const char *)input.data;
    struct event_text text;
    struct event event;

    for (size_t at = input.size, tries = 0; at-- && tries < 3;) {
        if (bytes[at] != '{')
            continue;
        tries++;
        if (event_scan(&(struct scan){bytes + at, bytes + input.size}, &text, NULL))
            event_convert(&text, &storage, &event);
    }
}

static void run(struct input input)
{
    struct import import = {.path = "kineto.json", .note = check_note};
    error_text error;
    char *bytes;
    size_t size;
    int result;

    scan_last_event(input);
    write_file(import.path, input);
    import.importer = importer_for_file(import.path);
    if (!import.importer)
        return;
    import.out = open_memstream(&bytes, &size);
    result = import_run(&import, &error);
    fclose(import.out);
    REQUIRE(!result || result == -EBADMSG);
    BUFFER_EACH(const struct imported_process, process, &import.processes)
        BUFFER_EACH(const struct imported_chunk, chunk, &process->chunks)
            check_chunk(bytes, chunk);
    import_free(&import);
    free(bytes);
}

static void seed_event(const char *category, const char *name, int start_us, const char *args)
{
    seed_text("{\"ph\":\"X\",\"cat\":\"%s\",\"name\":\"%s\",\"pid\":2,\"tid\":2,\"ts\":%d.5,"
              "\"dur\":9e0,\"args\":{%s}},",
              category, name, start_us, args);
}

static void seed_our_export(uint32_t kind)
{
    seed_text("{\"rankscopeTrainers\":[{\"host\":\"h\",\"job\":\"j\",\"rank\":1},{}],"
              "\"traceEvents\":[{\"ph\":\"X\",\"pid\":2,\"ts\":1,\"dur\":2,\"args\":{\"rank\":1,"
              "\"kind\":\"%s\",\"durationNs\":9",
              kind_name(kind));
    for (size_t i = 0; i < activity_kinds[kind].field_count; i++) {
        const struct field *field = &activity_kinds[kind].fields[i];
        const char *value = field->type == FIELD_ENUM ? "\"io\"" : "3";

        if (field->type == FIELD_HOLDERS)
            value = "[{\"pid\":1,\"comm\":\"c\",\"heldNs\":2}]";
        if (field->type == FIELD_RANKS)
            value = "[0, 2]";
        seed_text(",\"%s\":%s", field->label, value);
    }
    seed_text("}},{\"ph\":\"i\",\"cat\":\"Note\",\"name\":\"cut short\"}]}");
    seed_end();
}

static void make_seeds(void)
{
    static const char *const step_marks[] = {"ProfilerStep#3", "Optimizer.step#SGD.step"};

    for (size_t i = 0; i < COUNT_OF(step_marks); i++) {
        seed_text("{\"schemaVersion\":1,\"host_name\":\"n\\u00e9\\ud83d\\ude00\\n\","
                  "\"distributedInfo\":{\"rank\":1,\"world_size\":2,\"pg_config\":"
                  "[{\"pg_name\":\"0\",\"pg_desc\":\"d\",\"ranks\":[0,1]}]},\"traceEvents\":[");
        for (int step = 0; step < 3; step++)
            seed_event("user_annotation", step_marks[i], 20 * step, "\"finished\":true");
        seed_event("cpu_op", "autograd::engine::evaluate_function: \"raw\"", 12, "");
        seed_event("user_annotation", "gloo:all_reduce", 2,
                   "\"Input type\":[\"float\"],\"Input Dims\":[[2,3]]");
        seed_event("kernel", "ncclKernel", 3,
                   "\"device\":0,\"stream\":7,\"Collective name\":\"allreduce\",\"Seq\":4");
        seed_event(
            "kernel", "ncclKernel", 4,
            "\"Process Group Name\":\"1\",\"Process Group Ranks\":\"[0, 1]\",\"Dst Rank\":0");
        seed_event("Trace", "PyTorch Profiler", 50, "");
        seed_text("{\"ph\":\"M\"}],\"baseTimeNanoseconds\":1700000000000000000}");
        seed_end();
    }
    seed_our_export(RANKSCOPE_OFF_CPU);
    seed_our_export(RANKSCOPE_SUM);
    seed_our_export(RANKSCOPE_KERNEL);
    seed_our_export(RANKSCOPE_GROUP);
}

const struct target kineto_target = {"kineto", run, make_seeds};
