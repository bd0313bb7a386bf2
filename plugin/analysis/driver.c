/* Runs the shards on worker threads, or interleaved on one thread, and prints the results. */
#include "plugin/analysis/driver_private.h"
#include "proto/util/heap.h"

#include <inttypes.h>
#include <sched.h>
#include <stdarg.h>

#define PROGRESS_PERIOD_NS (100 * MS_NS)
#define RECORDS_PER_PROGRESS 4096
#define MAX_SHARD_NOTES 8
#define MAX_SNAPSHOT_BYTES (16 * MIB)

PRINTF_LIKE(2, 3)
static void note(const struct analysis_listener *listener, const char *format, ...)
{
    va_list arguments;
    error_text line;

    va_start(arguments, format);
    vsnprintf(line.text, sizeof(line.text), format, arguments);
    va_end(arguments);
    if (listener->note)
        listener->note(listener->context, line.text);
}

static void note_for_tool(const struct rankscope_analysis *analysis, const char *text)
{
    const struct tool_instance *tool = (const struct tool_instance *)analysis;

    note(tool->listener, "%s: %s", tool->ops.name, text);
}

static void show_progress(const struct driver *driver)
{
    const struct analysis_listener *listener = &driver->options->listener;

    if (listener->progress)
        listener->progress(listener->context, "analyzing",
                           __atomic_load_n(&driver->read_bytes, __ATOMIC_RELAXED),
                           driver->catalog.chunk_bytes);
}

static int copy_tool(struct tool_instance *tool, const struct rankscope_tool *given,
                     error_text *error)
{
    const struct rankscope_tool *ops = &tool->ops;
    bool has_name = given->size >= offsetof(struct rankscope_tool, flags) && given->name;

    if (!options_copy(&tool->ops, sizeof(tool->ops), given) || !ops->name || !ops->record)
        return fail(error, -EINVAL,
                    "tool %s lacks its size, name or record hook; see rankscope/tool.h",
                    has_name ? given->name : "without a name");
    if (ops->flags & ~RANKSCOPE_TOOL_SERIAL)
        return fail(error, -ENOTSUP, "tool %s needs a later version of rankscope; upgrade it",
                    ops->name);
    if (ops->snapshot_size && (!ops->snapshot || !ops->snapshot_merge || !ops->interval))
        return fail(
            error, -EINVAL,
            "tool %s has a snapshot_size; give it snapshot, snapshot_merge and interval too",
            ops->name);
    if (ops->snapshot_size > MAX_SNAPSHOT_BYTES)
        return fail(error, -E2BIG, "tool %s has snapshots of over %zu MiB; make them smaller",
                    ops->name, MAX_SNAPSHOT_BYTES / MIB);
    return 0;
}

static int begin_tool(struct driver *driver, struct tool_instance *tool, error_text *error)
{
    const struct analysis_options *options = driver->options;
    bool is_serial = tool->ops.flags & RANKSCOPE_TOOL_SERIAL;

    tool->listener = &options->listener;
    tool->takes_snapshots = options->interval_ns && tool->ops.snapshot_size;
    tool->serial_out =
        is_serial ? temp_stream_writer(&driver->temp_streams, &tool->serial_output) : NULL;
    tool->view = (struct rankscope_analysis){
        .state = calloc(1, MAX(tool->ops.state_size, 1)),
        .json = options->json,
        .interval_ns = options->interval_ns,
        .shard_count = driver->shard_count,
        .job_count = driver->catalog.job_count,
        .note = note_for_tool,
        .input_is_cut = driver->catalog.is_cut,
        .context = options->context,
    };
    if (!tool->view.state || (is_serial && !tool->serial_out))
        return fail_memory(error);
    if (options->interval_ns && !tool->takes_snapshots)
        note_for_tool(&tool->view, "this tool has no intervals, and reports on the whole trace");
    driver->has_intervals |= tool->takes_snapshots;
    tool->has_begun = true;
    return tool_result(tool, NULL, tool->ops.begin ? tool->ops.begin(&tool->view) : 0,
                       &tool->view.error, error);
}

static int merge_shard(struct shard *shard, error_text *error)
{
    struct driver *driver = shard->driver;
    const struct analysis_options *options = driver->options;

    if (!shard->result)
        shard->result = shard_merge(shard);
    if (shard->result)
        return fail(error, shard->result, "%s", shard->error.text);
    driver->lost_records += shard->lost;
    if (shard->lost && driver->lossy_shards++ < MAX_SHARD_NOTES)
        note(&options->listener,
             "%s: %" PRIu64 " record(s) were lost, so its results are incomplete", shard->label,
             shard->lost);
    if (shard->from_ns == INT64_MAX && driver->skipped_shards++ < MAX_SHARD_NOTES)
        note(&options->listener, "%s has fewer than %" PRIu64 " steps, so all of it was skipped",
             shard->label, options->skip_steps);
    shard_release(shard);
    return 0;
}

static bool has_work(const struct shard *shard)
{
    return shard->has_next || shard->interval >= 0;
}

static bool is_wanted(const struct driver *driver, size_t index)
{
    return index < __atomic_load_n(&driver->cancel_from, __ATOMIC_RELAXED);
}

/* A failure cancels only later shards, so the error that is reported does not depend on timing. */
static void *run_worker(void *context)
{
    struct driver *driver = context;

    for (;;) {
        size_t index = __atomic_fetch_add(&driver->next_shard, 1, __ATOMIC_RELAXED);

        if (!is_wanted(driver, index))
            return NULL;
        struct shard *shard = &driver->shards[index];
        int result = shard_begin(shard);
        while (!result && has_work(shard))
            result = is_wanted(driver, index) ? shard_advance(shard) : -ECANCELED;
        if (!result)
            result = shard_end(shard);
        shard->result = result;
        pthread_mutex_lock(&driver->lock);
        if (result && is_wanted(driver, index))
            __atomic_store_n(&driver->cancel_from, index, __ATOMIC_RELAXED);
        shard->is_done = true;
        pthread_cond_signal(&driver->shard_done);
        pthread_mutex_unlock(&driver->lock);
    }
}

static void wait_for_shard(struct driver *driver, const struct shard *shard)
{
    for (bool is_done = false; !is_done;) {
        int64_t until_ns = monotonic_ns() + PROGRESS_PERIOD_NS;
        const struct timespec until = {until_ns / SECOND_NS, until_ns % SECOND_NS};

        pthread_mutex_lock(&driver->lock);
        if (!shard->is_done)
            pthread_cond_clockwait(&driver->shard_done, &driver->lock, CLOCK_MONOTONIC, &until);
        is_done = shard->is_done;
        pthread_mutex_unlock(&driver->lock);
        show_progress(driver);
    }
}

static size_t worker_count(const struct driver *driver)
{
    size_t count = driver->options->workers;
    cpu_set_t cpus;

    if (!count)
        count = sched_getaffinity(0, sizeof(cpus), &cpus) ? 1 : (size_t)CPU_COUNT(&cpus);
    return MAX(MIN(count, driver->shard_count), 1);
}

static int run_in_parallel(struct driver *driver, error_text *error)
{
    size_t wanted = worker_count(driver), started = 0;
    pthread_t *workers = calloc(wanted, sizeof(pthread_t));
    int result = 0;

    if (!workers)
        return fail_memory(error);
    driver->cancel_from = driver->shard_count;
    while (started < wanted && !pthread_create(&workers[started], NULL, run_worker, driver))
        started++;
    /* If no worker can be started, the calling thread does the work. */
    if (!started)
        run_worker(driver);
    for (size_t i = 0; !result && i < driver->shard_count; i++) {
        wait_for_shard(driver, &driver->shards[i]);
        result = merge_shard(&driver->shards[i], error);
    }
    pthread_mutex_lock(&driver->lock);
    __atomic_store_n(&driver->cancel_from, 0, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&driver->lock);
    while (started)
        pthread_join(workers[--started], NULL);
    free(workers);
    return result;
}

/* Snapshots win ties, so all shards end an interval before any gets a record of the next one. */
static bool shard_is_before(const void *left, const void *right)
{
    const struct shard *a = left, *b = right;
    bool a_is_snapshot, b_is_snapshot;
    int64_t a_ns = shard_next_ns(a, &a_is_snapshot), b_ns = shard_next_ns(b, &b_is_snapshot);

    if (a_ns != b_ns)
        return a_ns < b_ns;
    return a_is_snapshot != b_is_snapshot ? a_is_snapshot : a->index < b->index;
}

static int run_serially(struct driver *driver, error_text *error)
{
    struct heap queue = {.is_before = shard_is_before};
    struct shard *shard = NULL;
    int result = 0;

    for (size_t i = 0; !result && i < driver->shard_count; i++) {
        shard = &driver->shards[i];
        result = shard_begin(shard);
        if (!result && !heap_push(&queue, shard))
            result = fail_memory(&shard->error);
    }
    for (size_t steps = 0; !result && (shard = heap_top(&queue)); steps++) {
        if (has_work(shard))
            result = shard_advance(shard);
        if (result || has_work(shard)) {
            heap_sift_down(&queue);
        } else {
            heap_pop(&queue);
            result = shard_end(shard);
        }
        if (steps % RECORDS_PER_PROGRESS == 0)
            show_progress(driver);
    }
    buffer_free(&queue.items);
    if (result)
        return fail(error, result, "%s", shard->error.text);
    for (size_t i = 0; !result && i < driver->shard_count; i++)
        result = merge_shard(&driver->shards[i], error);
    return result;
}

static int run_shards(struct driver *driver, error_text *error)
{
    const struct analysis_listener *listener = &driver->options->listener;
    bool is_serial = false;
    int result = 0;

    driver->shards = calloc(driver->catalog.shard_count + 1, sizeof(struct shard));
    if (!driver->shards)
        return fail_memory(error);
    driver->shard_count = driver->catalog.shard_count;
    for (size_t i = 0; i < driver->shard_count; i++)
        driver->shards[i] =
            (struct shard){.driver = driver, .source = driver->catalog.shards[i], .index = i};
    for (size_t i = 0; !result && i < driver->tool_count; i++) {
        result = begin_tool(driver, &driver->tools[i], error);
        is_serial |= driver->tools[i].serial_out != NULL;
    }
    if (!result)
        result = (is_serial ? run_serially : run_in_parallel)(driver, error);
    if (result)
        return result;
    if (driver->lossy_shards > MAX_SHARD_NOTES)
        note(listener, "in all, %zu ranks lost %" PRIu64 " records", driver->lossy_shards,
             driver->lost_records);
    if (driver->skipped_shards > MAX_SHARD_NOTES)
        note(listener, "in all, %zu ranks were skipped whole", driver->skipped_shards);
    for (size_t i = 0; i < driver->tool_count; i++)
        if (driver->tools[i].serial_out)
            fflush(driver->tools[i].serial_out);
    return temp_streams_check(&driver->temp_streams, error);
}

static int print_results(struct driver *driver, size_t index, error_text *error)
{
    struct tool_instance *tool = &driver->tools[index];
    FILE *out = driver->options->out;
    int result = 0;

    if (driver->tool_count > 1 && !driver->options->json)
        fprintf(out, "%s== %s\n", index ? "\n" : "", tool->ops.name);
    temp_stream_copy(&driver->temp_streams, &tool->serial_output, out);
    for (size_t i = 0; i < driver->shard_count; i++)
        temp_stream_copy(&driver->temp_streams, &driver->shards[i].tools[index].output, out);
    if (tool->takes_snapshots)
        result = intervals_report(driver, index, error);
    if (!result && tool->ops.end)
        result = tool_result(tool, NULL, tool->ops.end(&tool->view, out), &tool->view.error, error);
    return result ? result : temp_streams_check(&driver->temp_streams, error);
}

static void driver_free(struct driver *driver)
{
    for (size_t i = 0; i < driver->shard_count; i++) {
        shard_release(&driver->shards[i]);
        free(driver->shards[i].tools);
    }
    for (size_t i = 0; i < driver->tool_count; i++) {
        struct tool_instance *tool = &driver->tools[i];

        if (tool->has_begun && tool->ops.free)
            tool->ops.free(&tool->view);
        if (tool->serial_out)
            fclose(tool->serial_out);
        free(tool->view.state);
    }
    free(driver->shards);
    free(driver->tools);
    catalog_free(&driver->catalog);
    temp_streams_close(&driver->temp_streams);
}

int analysis_run(const struct analysis_options *options, error_text *error)
{
    const struct analysis_listener *listener = &options->listener;
    struct driver driver = {
        .options = options,
        .temp_streams.fd = -1,
        .tool_count = options->tool_count,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .shard_done = PTHREAD_COND_INITIALIZER,
    };
    int result = 0;

    if (!options->tool_count || options->interval_ns < 0 || options->interval_ns > MAX_TIME_NS)
        return fail(error, -EINVAL, "an analysis needs a tool, and an interval under a century");
    driver.tools = calloc(options->tool_count, sizeof(struct tool_instance));
    if (!driver.tools)
        return fail_memory(error);
    for (size_t i = 0; !result && i < driver.tool_count; i++)
        result = copy_tool(&driver.tools[i], options->tools[i], error);
    if (!result && options->out)
        result = temp_streams_open(&driver.temp_streams, error);
    if (!result)
        result =
            catalog_read(&driver.catalog, options->paths, options->path_count, listener, error);
    if (!result)
        result = run_shards(&driver, error);
    if (listener->progress)
        listener->progress(listener->context, NULL, 0, 0);
    for (size_t i = 0; !result && options->out && i < driver.tool_count; i++)
        result = print_results(&driver, i, error);
    driver_free(&driver);
    return result;
}
