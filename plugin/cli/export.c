/* rankscope export: writes trace files through a sink, into one file or a folder of them. */
#include "plugin/analysis/stream.h"
#include "plugin/cli/common/atomic_file.h"
#include "plugin/cli/common/cli.h"
#include "plugin/import/importer.h"
#include "plugin/sinks/sink.h"
#include "proto/util/text.h"

#include <ctype.h>
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>

static struct argp_option options[] = {
    {"format", 'f', "FORMAT", 0, NULL, 0}, /* export_files() fills in the help text */
    {"output", 'o', "OUT", 0, "Default: standard output. FOLDER/ gets a file for each trainer", 0},
    {0},
};

/* The range of one trainer's start times: in the earlier traces, and in all so far. */
struct time_range {
    struct entry entry;
    uint64_t trace;
    int64_t earlier_first_ns, earlier_last_ns, first_ns, last_ns;
};

struct exporter {
    const char *path;
    const struct sink_format *format;
    char **operands, **files; /* the paths as given, and without duplicates */
    struct permissions permissions;
    struct buffer notes; /* of error_text */
    uint64_t done_bytes, total_bytes;

    struct catalog catalog;
    struct rankscope_trainer *trainers; /* one for each of the catalog's shards */

    /* For export_in_file_order(). */
    uint64_t traces;          /* how many have ended; a file may hold several */
    struct table ranges;      /* of struct time_range, by shard */
    struct time_range *range; /* of the current chunk */

    /* The file that is being written. */
    struct atomic_file *output;
    struct sink_setup setup;
    void *sink;
    error_text error;
};

static void parse_option(void *context, int key, char *value)
{
    struct exporter *exporter = context;
    error_text error;

    if (key == 'o')
        exporter->path = strcmp(value, "-") ? value : NULL;
    else
        cli_check(sink_format_find(value, &exporter->format, &error), &error);
}

static void keep_note(void *context, const char *text)
{
    struct exporter *exporter = context;
    error_text note;

    text_repair(note.text, sizeof(note.text), text);
    cli_check_memory(buffer_append(&exporter->notes, &note, sizeof(note)));
}

static void check_sink(const struct exporter *exporter, int result)
{
    if (result && !*exporter->error.text)
        cli_die("out of memory");
    if (result || ferror_unlocked(exporter->output->out))
        atomic_file_fail(exporter->output, result ? exporter->error.text : strerror(errno));
}

static void begin_file(struct exporter *exporter, const char *path)
{
    const struct sink_format *format = exporter->format;

    atomic_file_refuse_inputs(path, exporter->operands);
    exporter->output = atomic_file_open(path, format->needs_path, &exporter->permissions);
    if (format->is_binary && exporter->output->is_for_terminal)
        cli_die("--format %s is not text, and %s is a terminal; name a file with -o", format->name,
                exporter->output->name);
    exporter->setup.out = exporter->output->out;
    exporter->setup.path = exporter->output->path;
    exporter->setup.error = &exporter->error;
    check_sink(exporter, format->open(&exporter->setup, &exporter->sink));
}

static void end_file(struct exporter *exporter)
{
    const struct sink_format *format = exporter->format;

    if (format->note)
        BUFFER_EACH(const error_text, note, &exporter->notes)
            check_sink(exporter, format->note(exporter->sink, note->text));
    if (format->close)
        check_sink(exporter, format->close(exporter->sink));
    atomic_file_close(exporter->output);
}

static void show_progress(const struct exporter *exporter, uint64_t done_bytes)
{
    if (!exporter->output->is_for_terminal)
        cli_progress_bytes(NULL, "exporting", done_bytes, exporter->total_bytes);
}

/* True for a pipe, and for anything else that cannot be read twice. */
static bool is_pipe(const char *path)
{
    struct stat status;

    return !stat(path, &status) && !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode);
}

/* Runs before anything is written, so that a wrong name leaves no partial output. */
static void check_input(struct exporter *exporter, const char *path)
{
    struct trace_reader reader;
    error_text error;

    if (is_pipe(path))
        return;
    cli_check(trace_reader_open(&reader, path, &error), &error);
    exporter->total_bytes += reader.size;
    trace_reader_close(&reader);
}

static void find_range(struct exporter *exporter, const struct rankscope_trainer *trainer,
                       uint64_t trace)
{
    const struct catalog_shard *shard = catalog_shard_of(&exporter->catalog, trainer);
    struct time_range *range =
        table_get(&exporter->ranges, &shard, sizeof(void *), sizeof(*range), SIZE_MAX);

    cli_check_memory(shard && range);
    if (range->trace != trace) {
        range->trace = trace;
        range->earlier_first_ns = range->first_ns;
        range->earlier_last_ns = range->last_ns;
    }
    exporter->range = range;
}

/* Exits if traces overlap: removing duplicates needs a merge by time, impossible from a pipe. */
static int copy_record(void *context, const struct rankscope_trainer *trainer,
                       const activity_t *record)
{
    struct exporter *exporter = context;
    struct time_range *range = exporter->range;

    /* A duplicate has the start time of its original. */
    if (record->start_ns >= range->earlier_first_ns && record->start_ns <= range->earlier_last_ns &&
        range->earlier_last_ns)
        cli_die("traces of job %s rank %u overlap, and cannot be merged from a pipe; save them to "
                "files first",
                trainer->job, trainer->rank);
    if (!range->last_ns || record->start_ns < range->first_ns)
        range->first_ns = record->start_ns;
    range->last_ns = MAX(range->last_ns, record->start_ns);
    return exporter->format->write(exporter->sink, trainer, record);
}

static void copy_file(struct exporter *exporter, const char *path)
{
    struct trace_reader reader;
    struct chunk chunk;
    error_text error;
    int result = trace_reader_open(&reader, path, &error);

    while (!result && (result = trace_reader_next(&reader, false, &chunk, &error)) > 0) {
        find_range(exporter, &chunk.trainer, exporter->traces + reader.ends);
        check_sink(exporter, chunk_each(&chunk, copy_record, exporter));
        show_progress(exporter, exporter->done_bytes + reader.offset);
        result = 0;
    }
    cli_check(result, &error);
    trace_reader_report(&reader, keep_note, exporter);
    exporter->done_bytes += reader.size;
    exporter->traces += reader.ends + 1;
    trace_reader_close(&reader);
}

static void export_in_file_order(struct exporter *exporter)
{
    /* If the catalog has been read, its notes and bytes would be counted twice. */
    exporter->notes.size = 0;
    exporter->total_bytes = 0;
    for (char **file = exporter->files; *file; file++)
        check_input(exporter, *file);
    begin_file(exporter, exporter->path);
    for (char **file = exporter->files; *file; file++)
        copy_file(exporter, *file);
    end_file(exporter);
}

static void read_catalog(struct exporter *exporter)
{
    const struct analysis_listener listener = {
        .note = keep_note, .progress = cli_progress_bytes, .context = exporter};
    struct catalog *catalog = &exporter->catalog;
    char **files = exporter->files;
    error_text error;

    cli_check(
        catalog_read(catalog, (const char *const *)files, inputs_count(files), &listener, &error),
        &error);
    cli_progress_end();
    exporter->total_bytes = catalog->chunk_bytes;
    exporter->trainers = cli_calloc(catalog->shard_count + 1, sizeof(*exporter->trainers));
    for (size_t i = 0; i < catalog->shard_count; i++)
        exporter->trainers[i] = catalog->shards[i]->trainer;
    exporter->setup.start_ns = catalog->start_ns;
}

static void copy_trainer(struct exporter *exporter, size_t index)
{
    struct stream *stream =
        stream_new(&exporter->catalog, exporter->catalog.shards[index], &exporter->done_bytes);
    struct stream_record record;
    activity_t *activity = &record.activity;
    uint64_t shown_bytes = 0;
    error_text error;
    int result;

    cli_check_memory(stream);
    while ((result = stream_next(stream, &record, &error)) > 0) {
        /* A loss with no known end would stretch a timeline to the end of time. */
        if (activity->kind == RANKSCOPE_GAP && activity->end_ns == MAX_TIME_NS) {
            activity->end_ns = activity->start_ns;
            activity->unfinished = true;
        }
        check_sink(exporter,
                   exporter->format->write(exporter->sink, &exporter->trainers[index], activity));
        if (shown_bytes != exporter->done_bytes)
            show_progress(exporter, exporter->done_bytes);
        shown_bytes = exporter->done_bytes;
    }
    stream_free(stream);
    cli_check(result, &error);
}

static void export_trainers(struct exporter *exporter, const char *path, size_t first, size_t count)
{
    exporter->setup.trainers = exporter->trainers + first;
    exporter->setup.trainer_count = count;
    begin_file(exporter, path);
    for (size_t index = first; index < first + count; index++)
        copy_trainer(exporter, index);
    end_file(exporter);
}

static bool names_folder(const char *path)
{
    struct stat status;

    if (!path || !*path)
        return false;
    return path[strlen(path) - 1] == '/' || (!stat(path, &status) && S_ISDIR(status.st_mode));
}

/* A folder that exists keeps its mode. */
static void make_folder(const struct exporter *exporter, const char *path)
{
    if (mkdir(path, 0700)) {
        if (errno == EEXIST)
            return;
        cli_die("cannot make the folder %s: %s; choose another with -o", path, strerror(errno));
    }
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0)
        permissions_apply(&exporter->permissions, fd);
    close_if_open(fd);
}

/* HolisticTraceAnalysis reads every file in a folder, and would silently mix two runs. */
static void warn_of_other_files(const char *folder, const char *extension, size_t replaced)
{
    DIR *listing = opendir(folder);
    size_t count = 0;

    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *dot = strrchr(entry->d_name, '.');

        count += dot && !strcmp(dot + 1, extension);
    }
    closedir(listing);
    if (count > replaced)
        cli_message("%s also holds %zu .%s file(s) from before, which tools will read with these",
                    folder, count - replaced, extension);
}

static void export_job(struct exporter *exporter, const char *folder, size_t first, size_t count)
{
    const struct rankscope_trainer *trainers = exporter->trainers + first;
    const char *slash = folder[strlen(folder) - 1] == '/' ? "" : "/";
    const char *extension = exporter->format->extension;
    size_t copy = 1, replaced = 0;

    make_folder(exporter, folder);
    for (size_t i = 0; i < count; i++) {
        uint32_t rank = trainers[i].rank;
        char suffix[24] = "";

        copy = i && rank == trainers[i - 1].rank ? copy + 1 : 1;
        if (copy > 1)
            snprintf(suffix, sizeof(suffix), "-%zu", copy);
        char *path = cli_format("%s%srank-%u%s.%s", folder, slash, rank, suffix, extension);
        export_trainers(exporter, path, first + i, 1);
        replaced += !access(path, F_OK); /* an old file: new ones are renamed only at the end */
        if (copy > 1)
            cli_message("another trainer also has rank %u, so this one is in %s", rank, path);
        free(path);
    }
    warn_of_other_files(folder, extension, replaced);
}

/* `number` keeps two jobs apart if their names are equal once unsafe characters are replaced. */
static char *folder_of_job(const char *top, size_t number, const struct rankscope_trainer *trainer)
{
    char job[64];

    snprintf(job, sizeof(job), "%s", trainer->job);
    for (char *at = job; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr("-.", *at))
            *at = '_';
    return cli_format("%s/%zu-%s-attempt-%u", top, number, job, trainer->attempt);
}

/* Jobs and attempts repeat each other's ranks, so if there are several, each gets a folder. */
static void export_to_folder(struct exporter *exporter)
{
    const struct rankscope_trainer *trainers = exporter->trainers;
    size_t total = exporter->catalog.shard_count, number = 0;

    if (!total)
        cli_die("there is no trainer in the trace, and so no file for %s; name a file with -o",
                exporter->path);
    if (exporter->catalog.job_count == 1) {
        export_job(exporter, exporter->path, 0, total);
        return;
    }
    make_folder(exporter, exporter->path);
    for (size_t first = 0, end = 0; first < total; first = end) {
        char *folder = folder_of_job(exporter->path, ++number, &trainers[first]);

        while (end < total && trainers_share_job(&trainers[first], &trainers[end]))
            end++;
        export_job(exporter, folder, first, end - first);
        free(folder);
    }
    cli_message("the trace has %zu jobs or attempts; each has a folder in %s", number,
                exporter->path);
}

static int export_files(struct command_line *line)
{
    struct exporter exporter = {0};

    options[0].doc = sink_formats_describe();
    exporter.operands = cli_parse(line, 1, INT_MAX, parse_option, &exporter);
    if (!exporter.format)
        cli_die("export: choose a format, such as --format jsonl; see `rankscope export --help`");
    exporter.files = inputs_distinct(exporter.operands);
    exporter.permissions = inputs_permissions(exporter.operands);
    bool is_folder = names_folder(exporter.path);
    bool needs_order = exporter.format->needs_order, has_pipe = false;
    for (char **file = exporter.files; *file; file++) {
        needs_order |= importer_for_file(*file) != NULL;
        has_pipe |= is_pipe(*file);
    }
    if (is_folder || needs_order || !has_pipe)
        read_catalog(&exporter);
    if (is_folder)
        export_to_folder(&exporter);
    else if (needs_order || exporter.catalog.may_repeat)
        export_trainers(&exporter, exporter.path, 0, exporter.catalog.shard_count);
    else
        export_in_file_order(&exporter);
    atomic_files_publish();
    cli_progress_end();
    BUFFER_EACH(const error_text, note, &exporter.notes)
        cli_message("%s", note->text);
    buffer_free(&exporter.notes);
    catalog_free(&exporter.catalog);
    table_clear(&exporter.ranges);
    free(exporter.trainers);
    free(exporter.files);
    return 0;
}

const struct command export_command = {
    .name = "export",
    .arguments = "FILE... --format FORMAT",
    .summary = "Convert trace files to a timeline, a database, CSV or JSON Lines.",
    .options = options,
    .run = export_files,
};
