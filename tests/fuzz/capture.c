/* Fuzzes the capture importer. Each piece of an input is a file: its number, then its bytes. */
#include "plugin/import/ascend/capture.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/ascend.h"

/* Megabytes of filler for each missing slice would only slow the search. */
#define MAX_BYTES (64 * KIB)

static const struct {
    const char *name, *text;
} files[] = {
    {"device_0/data/stars_soc.data.0.slice_0", NULL},
    {"host/data/aging.compact.task_track.slice_0", NULL},
    {"host/data/aging.api_event.data.slice_0", NULL},
    {"host/data/unaging.additional.hash_dic.slice_0", "\xef\xbb\xbf"
                                                      "1:Add\r\n"},
    {"device_0/data/stars_soc.data.0.slice_0.done", "filesize:512\n"},
    {"host/info.json", "{\"hostname\":\"n\",\"pid\":\"7\",\"platform_version\":\"5\",\"rank_id\":1,"
                       "\"CPU\":[{\"Frequency\":\"100.0\"}],"
                       "\"DeviceInfo\":[{\"hwts_frequency\":\"50\"}]}"},
    {"host/start_info", "{\"collectionTimeBegin\":\"1700000000000000\",\"clockMonotonicRaw\":9}"},
    {"host/host_start.log", "[Host]\nclock_monotonic_raw: 10\ncntvct: 5\ncntvct_diff: 1\n"},
    {"device_0/host_start.log.0", "clock_monotonic_raw: 10\ncntvct: 5\n"},
    {"device_0/dev_start.log.0", "cntvct: 6\n"},
    {"../profiler_metadata.json",
     "{\"parallel_group_info\":{\"g\":{\"group_name\":\"dp\",\"global_ranks\":[0,2]}}}"},
    {.name = "device_0/info.json.0"},
    {.name = "device_0/start_info.0"},
    {.name = "device_0/data/stars_soc.data.0.slice_1"},
    {.name = "device_0/data/stars_soc.data.0.slice_1.done"},
    {.name = "device_0/data/stars_soc.data.0.slice_3"},
    {.name = "device_0/data/ts_track.data.0.slice_0"},
    {.name = "device_0/data/hwts.data.0.slice_0"},
    {.name = "device_0/data/hwts.log.data.0.slice_0"},
    {.name = "device_1/data/hwts.aiv_data.1.slice_0"},
    {.name = "data/Framework.host.vm.task_desc_info.0.slice_0"},
    {.name = "host/data/aging.api_event.data.slice_0.done"},
    {.name = "host/data/aging.api_event.data.slice_2"},
    {.name = "host/data/aging.compact.node_basic_info.slice_0"},
    {.name = "host/data/unaging.compact.task_track.slice_0"},
    {.name = "host/data/unaging.compact.expand_stream_spec.slice_0"},
    {.name = "host/data/aging.additional.msproftx.slice_0"},
    {.name = "host/data/unaging.additional.hash_dic.slice_0.done"},
    {.name = "host/data/unaging.additional.type_info_dic.slice_0"},
    {.name = "profiler_info_3.json"},
};

struct reading {
    struct decoder *decoder;
    size_t bytes;
};

/* Neither call may fail, because `rankscope decode` would report that as a lack of memory. */
static int on_clock(void *context, const struct rankscope_clock *clock)
{
    REQUIRE(!decoder_set_clock(((struct reading *)context)->decoder, clock));
    return 0;
}

static int on_bytes(void *context, uint32_t channel, uint32_t device_id, const void *data,
                    size_t size)
{
    struct reading *reading = context;

    REQUIRE(!(size ? decoder_feed(reading->decoder, channel, device_id, data, size)
                   : decoder_break(reading->decoder, channel, device_id, false)));
    return (reading->bytes += size) > MAX_BYTES ? -E2BIG : 0;
}

static void on_group(void *context, const activity_t *group)
{
    check_record(&(uint64_t){0}, group);
}

static void on_progress(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
    REQUIRE(done_bytes <= total_bytes);
}

static void run(struct input input)
{
    uint64_t hash = 0;
    struct reading reading = {decoder_new(check_record, &hash), 0};
    const struct capture_sink sink = {on_clock,    on_bytes, check_note,
                                      on_progress, &reading, on_group};
    struct capture_set set;
    error_text path, error;

    while (input.size) {
        struct input piece = take_piece(&input);
        unsigned number = (unsigned)take_number(&piece, 1);

        error_format(&path, "captures/PROF_%u/%s", number >> 6,
                     files[number % 64 % COUNT_OF(files)].name);
        write_file(path.text, piece);
    }
    if (!capture_set_find(&set, "captures", &sink, &error))
        BUFFER_EACH(const struct capture, capture, &set.captures)
            capture_read(&set, capture, &sink, &error);
    capture_set_free(&set);
    end_decoder(reading.decoder);
    remove_tree("captures");
}

static void seed_capture(unsigned capture, size_t file_count)
{
    struct log logs[3] = {0};

    for (unsigned task = 0; task < 2; task++) {
        add_stars(&logs[0], 0, 0, 1, task, 100 + 10 * task);
        add_stars(&logs[0], 1, 0, 1, task, 105 + 10 * task);
        add_track(&logs[1], 1, task, 66, 50 + 10 * task, 1);
        add_api(&logs[2], 10000, 5, 48 + 10 * task, 52 + 10 * task, 1);
    }
    for (size_t i = 0; i < file_count; i++) {
        seed_number(capture << 6 | i, 1);
        if (i < COUNT_OF(logs))
            seed_bytes(logs[i].bytes.data, logs[i].bytes.size);
        seed_text("%s" PIECE_END, files[i].text ? files[i].text : "");
    }
    for (size_t i = 0; i < COUNT_OF(logs); i++)
        buffer_free(&logs[i].bytes);
}

static void make_seeds(void)
{
    seed_capture(0, 11);
    seed_end();
    seed_capture(0, 7);
    seed_capture(1, 3);
    seed_end();
}

const struct target capture_target = {"capture", run, make_seeds};
