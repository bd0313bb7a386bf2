/*
 * Trace files, through the analyses, the verdict and the exporters. The first byte chooses which.
 * The first piece is the file, or else a script that writes one. A second is a Kineto trace.
 */
#include "plugin/analysis/driver.h"
#include "plugin/analysis/stream.h"
#include "plugin/analysis/tool_table.h"
#include "plugin/sinks/sink.h"
#include "plugin/verdict/diff/diff.h"
#include "plugin/verdict/output/page.h"
#include "plugin/verdict/steps/codec.h"
#include "tests/fuzz/trace_script.h"

#include <json-c/json.h>

#define MAX_INTERVALS 32
#define MAX_OUTPUT_BYTES (64 * MIB)

enum use {
    ANALYZE_AS_JSON,
    ANALYZE,
    JUDGE,
    JUDGE_FOR_PAGE,
    EXPORT, /* and on, one for each format */
};

static const char *const paths[] = {"trace.pb", "kineto.json"};

struct reading {
    size_t path_count;
    int64_t first_ns, last_ns;
    FILE *out;
    error_text error;
};

static unsigned use_count(void)
{
    unsigned count = EXPORT;

    while (sink_formats[count - EXPORT])
        count++;
    return count;
}

static int on_record(void *context, const struct rankscope_trainer *trainer,
                     const activity_t *record)
{
    struct reading *reading = context;

    check_record(&(uint64_t){0}, record);
    reading->first_ns = MIN(reading->first_ns, record->start_ns);
    reading->last_ns = MAX(reading->last_ns, record->end_ns);
    return 0;
}

static void read_plainly(struct reading *reading)
{
    struct trace_reader reader;

    if (!trace_reader_open(&reader, paths[0], NULL) &&
        !trace_reader_each(&reader, on_record, reading, NULL))
        trace_reader_report(&reader, check_note, NULL);
    trace_reader_close(&reader);
}

static void analyze(struct reading *reading, bool json, unsigned variant)
{
    static const struct rankscope_tool *const tools[] = {&ledger_tool, &summary_tool, &offcpu_tool,
                                                         &device_tool};
    bool has_intervals = variant & 1 && reading->path_count == 1 && reading->last_ns;

    analysis_run(
        &(struct analysis_options){
            .paths = paths,
            .path_count = reading->path_count,
            .tools = tools,
            .tool_count = COUNT_OF(tools),
            .interval_ns =
                has_intervals ? (reading->last_ns - reading->first_ns) / MAX_INTERVALS + 1 : 0,
            .skip_steps = variant >> 1 & 1,
            .workers = 1,
            .json = json,
            .out = reading->out,
            .listener.note = check_note,
        },
        &reading->error);
}

static void check_ledgers(const struct verdict *verdict)
{
    BUFFER_EACH(struct rank_steps *const, rank_steps, &verdict->rank_list)
        BUFFER_EACH(const struct step_row, row, &(*rank_steps)->steps) {
            int64_t left_ns = row->wall_ns;

            for (int part = 0; part < PART_COUNT; left_ns -= row->parts[part++])
                REQUIRE(row->parts[part] >= 0 && row->parts[part] <= left_ns);
            REQUIRE(!left_ns);
        }
}

/* Compares the job that `diff` would choose with another, or else with itself. */
static void compare(struct reading *reading, const struct verdict *verdict, bool as_text)
{
    struct diff diff = {.jobs = {diff_choose_job(verdict), diff_choose_job(verdict)}};

    if (!diff.jobs[0])
        return;
    BUFFER_EACH(struct judged_job *const, job, &verdict->jobs)
        if (diff_can_compare(*job) && diff.jobs[0] == diff.jobs[1])
            diff.jobs[0] = *job;
    REQUIRE(diff_compare(&diff));
    REQUIRE(diff.jobs[0] != diff.jobs[1] || diff.outcome == DIFF_SAME);
    (as_text ? diff_print : diff_print_json)(&diff, reading->out);
    buffer_free(&diff.changes);
}

static void judge(struct reading *reading, bool for_page)
{
    struct verdict verdict;

    if (!verdict_read(&verdict, paths, reading->path_count, 1, NULL, &reading->error)) {
        check_ledgers(&verdict);
        compare(reading, &verdict, for_page);
        if (for_page) {
            verdict_print(&verdict, reading->out);
            REQUIRE(!page_write(reading->out, &verdict));
        } else {
            verdict_print_json(&verdict, true, reading->out);
        }
    }
    verdict_free(&verdict);
}

static void export_catalog(struct reading *reading, const struct catalog *catalog,
                           const struct sink_format *format)
{
    struct rankscope_trainer *trainers = calloc(catalog->shard_count + 1, sizeof(*trainers));
    struct sink_setup setup = {reading->out, "trace.db",           &reading->error,
                               trainers,     catalog->shard_count, catalog->start_ns};
    struct stream_record record;
    void *sink;

    for (size_t i = 0; i < catalog->shard_count; i++)
        trainers[i] = catalog->shards[i]->trainer;
    if (format->needs_path)
        write_file(setup.path, (struct input){0});
    REQUIRE(!format->open(&setup, &sink));
    for (size_t i = 0; i < catalog->shard_count; i++) {
        struct stream *stream = stream_new(catalog, catalog->shards[i], NULL);

        for (int64_t ns = 0; stream_next(stream, &record, NULL) > 0;
             ns = record.activity.start_ns) {
            REQUIRE(record.activity.start_ns >= ns);
            REQUIRE(!format->write(sink, &trainers[i], &record.activity));
        }
        stream_free(stream);
    }
    REQUIRE(!format->note || !format->note(sink, "a note"));
    REQUIRE(!format->close || !format->close(sink));
    free(trainers);
}

static void export(struct reading *reading, const struct sink_format *format)
{
    struct catalog catalog;

    if (!catalog_read(&catalog, paths, reading->path_count, &(struct analysis_listener){0}, NULL))
        export_catalog(reading, &catalog, format);
    catalog_free(&catalog);
}

/* One value, or one a line. */
static void check_json(const char *text)
{
    json_tokener *tokener = json_tokener_new();

    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS |
                                        JSON_TOKENER_VALIDATE_UTF8);
    for (const char *end = text + strlen(text); text < end;
         text += json_tokener_get_parse_end(tokener)) {
        json_object *value = json_tokener_parse_ex(tokener, text, (int)(end - text));

        REQUIRE(value);
        json_object_put(value);
    }
    json_tokener_free(tokener);
}

static void run(struct input input)
{
    unsigned choice = (unsigned)take_number(&input, 1), use = choice % use_count();
    bool exports_json = use >= EXPORT && strstr(sink_formats[use - EXPORT]->extension, "json");
    struct input piece = take_piece(&input);
    struct reading reading = {.path_count = 1 + !!input.size, .first_ns = MAX_TIME_NS};
    struct buffer file = {0};
    size_t size;
    char *text;

    if (piece.size && *piece.data != '\b') {
        trace_script_run(piece, &file);
        piece = (struct input){file.data, file.size};
    }
    write_file(paths[0], piece);
    buffer_free(&file);
    if (input.size)
        write_file(paths[1], input);
    read_plainly(&reading);
    reading.out = open_memstream(&text, &size);
    if (use <= ANALYZE)
        analyze(&reading, use == ANALYZE_AS_JSON, choice >> 4);
    else if (use <= JUDGE_FOR_PAGE)
        judge(&reading, use == JUDGE_FOR_PAGE);
    else
        export(&reading, sink_formats[use - EXPORT]);
    fclose(reading.out);
    REQUIRE(size <= MAX_OUTPUT_BYTES);
    if (use == ANALYZE_AS_JSON || use == JUDGE || exports_json)
        check_json(text);
    if (use == ANALYZE || use == JUDGE_FOR_PAGE)
        REQUIRE(!strchr(text, '\033'));
    free(text);
}

static void seed_script(unsigned use, enum trace_scene scene, bool as_file)
{
    struct buffer script = {0}, file = {0};

    trace_script_write(scene, &script);
    if (as_file)
        trace_script_run((struct input){script.data, script.size}, &file);
    seed_number(use, 1);
    seed_bytes(as_file ? file.data : script.data, as_file ? file.size : script.size);
    buffer_free(&script);
    buffer_free(&file);
}

/* The scene as a saved incident has it: as rows, with no records. */
static void seed_rows(unsigned use, enum trace_scene scene)
{
    struct buffer script = {0}, file = {0};
    struct verdict verdict;

    trace_script_write(scene, &script);
    trace_script_run((struct input){script.data, script.size}, &file);
    write_file(paths[0], (struct input){file.data, file.size});
    REQUIRE(!verdict_read(&verdict, paths, 1, 1, NULL, NULL));
    file.size = 0;
    trace_append_version(&file);
    BUFFER_EACH(struct rank_steps *const, rank, &verdict.rank_list)
        rank_steps_append_to_trace(*rank, &file);
    trace_append_end(&file, NULL, 0);
    seed_number(use, 1);
    seed_bytes(file.data, file.size);
    seed_end();
    verdict_free(&verdict);
    buffer_free(&script);
    buffer_free(&file);
}

static void seed_overlay(const char *step_mark)
{
    seed_script(JUDGE, SCENE_STARVED, false);
    seed_text(PIECE_END "{\"baseTimeNanoseconds\":%lld,\"host_name\":\"h\",\"traceEvents\":[",
              (long long)SEED_NS);
    for (int i = 0; i < 3; i++)
        seed_text("{\"ph\":\"X\",\"cat\":\"cpu_op\",\"name\":\"%s\",\"pid\":10,\"tid\":10,"
                  "\"ts\":%de5,\"dur\":9e4},",
                  i < 2 ? step_mark : "enumerate(DataLoader)#", i);
    seed_text("]}");
    seed_end();
}

static void make_seeds(void)
{
    for (unsigned use = 0; use < use_count(); use++) {
        seed_script(use, SCENE_EACH_KIND, use % 2);
        seed_end();
    }
    for (enum trace_scene scene = SCENE_SLOW; scene < SCENES; scene++) {
        seed_script(JUDGE + scene % 2, scene, false);
        seed_end();
        seed_rows(JUDGE + scene % 2, scene);
    }
    seed_overlay("ProfilerStep#1");
    seed_overlay("Optimizer.step#SGD.step");
}

const struct target trace_target = {"trace", run, make_seeds};
