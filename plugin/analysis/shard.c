/* Feeds one trainer's records to the tools, and takes their snapshots as intervals end. */
#include "plugin/analysis/driver_private.h"
#include "proto/util/json.h"
#include "proto/util/text.h"

int tool_result(const struct tool_instance *tool, const struct shard *shard, int result,
                error_text *reason, error_text *error)
{
    if (!result)
        return 0;
    /* A loaded tool may return a value that is not an errno, or leave its text unterminated. */
    if (result > 0 || result <= -4096)
        result = -EINVAL;
    reason->text[sizeof(reason->text) - 1] = '\0';
    const char *text = *reason->text ? reason->text : strerror(-result);
    if (!shard)
        return fail(error, result, "tool %s failed: %s", tool->ops.name, text);
    return fail(error, result, "tool %s failed on %s (pid %u on %.64s): %s", tool->ops.name,
                shard->label, shard->source->trainer.pid, shard->source->trainer.host, text);
}

static int shard_tool_result(struct shard *shard, size_t tool, int result)
{
    return tool_result(&shard->driver->tools[tool], shard, result, &shard->tools[tool].view.error,
                       &shard->error);
}

static bool describe_shard(struct shard *shard)
{
    const struct rankscope_trainer *trainer = &shard->source->trainer;
    char job[128], attempt[32] = "";
    error_text label;
    size_t size;

    if (trainer->attempt)
        snprintf(attempt, sizeof(attempt), ", attempt %u", trainer->attempt);
    error_format(&label, "rank %u%s%s%s", trainer->rank, *trainer->job ? " of job " : "",
                 text_printable(job, sizeof(job), trainer->job), attempt);
    shard->label = strdup(label.text);
    FILE *out = open_memstream(&shard->json, &size);
    if (!out)
        return false;
    json_raw(out, "\"host\":");
    json_string(out, trainer->host);
    json_text_member(out, "job", trainer->job);
    fprintf(out, ",\"attempt\":%u,\"rank\":%u,\"pid\":%u", trainer->attempt, trainer->rank,
            trainer->pid);
    return !fclose(out) && shard->label;
}

static int begin_tool(struct shard *shard, size_t index)
{
    struct tool_instance *tool = &shard->driver->tools[index];
    struct temp_streams *temp_streams = &shard->driver->temp_streams;
    struct shard_tool *shard_tool = &shard->tools[index];

    if (!tool->serial_out)
        shard_tool->own_out = temp_stream_writer(temp_streams, &shard_tool->output);
    if (tool->takes_snapshots) {
        shard_tool->snapshot_out = temp_stream_writer(temp_streams, &shard_tool->snapshots);
        shard_tool->snapshot = malloc(tool->ops.snapshot_size);
        if (!shard_tool->snapshot_out || !shard_tool->snapshot)
            return fail_memory(&shard->error);
    }
    shard_tool->view = (struct rankscope_shard){
        .state = calloc(1, MAX(tool->ops.shard_state_size, 1)),
        .analysis = &tool->view,
        .trainer = &shard->source->trainer,
        .index = shard->index,
        .label = shard->label,
        .json = shard->json,
        .out = tool->serial_out ? tool->serial_out : shard_tool->own_out,
    };
    if (!shard_tool->view.state || !shard_tool->view.out)
        return fail_memory(&shard->error);
    shard_tool->has_begun = true;
    if (!tool->ops.shard_begin)
        return 0;
    return shard_tool_result(shard, index, tool->ops.shard_begin(&shard_tool->view));
}

/* Finds where the skipped steps end. A separate pass, as clipping needs that time in advance. */
static int skip_steps(struct shard *shard)
{
    uint64_t left = shard->driver->options->skip_steps;
    struct stream *stream = stream_new(&shard->driver->catalog, shard->source, NULL);
    struct stream_record record;
    int result = 0;

    if (!stream)
        return fail_memory(&shard->error);
    while (left && (result = stream_next(stream, &record, &shard->error)) > 0) {
        if (activity_is_step(&record.activity) && !record.activity.unfinished) {
            shard->from_ns = record.activity.end_ns;
            left--;
        }
    }
    stream_free(stream);
    if (left)
        shard->from_ns = INT64_MAX;
    return MIN(result, 0);
}

/*
 * Whether to keep the record. Before `from_ns`, only a wait, a range or a Gap that reaches past
 * that time is kept, and it is clipped to start there. A Group or a Fact is moved there.
 */
static bool clip_record(activity_t *record, int64_t from_ns)
{
    const uint32_t kinds = KIND_BIT(RANKSCOPE_OFF_CPU) | KIND_BIT(RANKSCOPE_MARKER) |
                           KIND_BIT(RANKSCOPE_COMMUNICATION) | KIND_BIT(RANKSCOPE_GAP);

    if (record->start_ns >= from_ns)
        return true;
    if (activity_stays_valid(record) && from_ns <= MAX_TIME_NS) {
        record->start_ns = record->end_ns = from_ns;
        return true;
    }
    if (record->end_ns <= from_ns || !(KIND_BIT(record->kind) & kinds) || activity_is_step(record))
        return false;
    uint64_t left_ns = (uint64_t)(record->end_ns - from_ns);
    record->start_ns = from_ns;
    if (record->run_delay_ns > left_ns) {
        record->run_delay_ns = left_ns;
        record->holder_count = 0;
    }
    record->throttled_ns = MIN(record->throttled_ns, left_ns - record->run_delay_ns);
    return true;
}

static int read_next(struct shard *shard)
{
    int result;

    do
        result = stream_next(shard->stream, &shard->next, &shard->error);
    while (result > 0 && !clip_record(&shard->next.activity, shard->from_ns));
    shard->has_next = result > 0;
    return MIN(result, 0);
}

int shard_begin(struct shard *shard)
{
    struct driver *driver = shard->driver;
    int result = 0;

    shard->interval = -1;
    shard->tools = calloc(driver->tool_count, sizeof(struct shard_tool));
    shard->stream = stream_new(&driver->catalog, shard->source, &driver->read_bytes);
    if (!shard->tools || !shard->stream || !describe_shard(shard))
        return fail_memory(&shard->error);
    if (driver->options->skip_steps)
        result = skip_steps(shard);
    for (size_t i = 0; !result && i < driver->tool_count; i++)
        result = begin_tool(shard, i);
    return result ? result : read_next(shard);
}

int64_t shard_next_ns(const struct shard *shard, bool *is_snapshot)
{
    int64_t record_ns = shard->has_next ? shard->next.activity.start_ns : INT64_MAX;
    int64_t snapshot_ns = (shard->interval + 1) * shard->driver->options->interval_ns;

    *is_snapshot = shard->interval >= 0 && snapshot_ns <= record_ns;
    return *is_snapshot ? snapshot_ns : record_ns;
}

static int take_snapshots(struct shard *shard, int64_t end_ns)
{
    for (size_t i = 0; i < shard->driver->tool_count; i++) {
        const struct tool_instance *tool = &shard->driver->tools[i];
        struct shard_tool *shard_tool = &shard->tools[i];

        if (!tool->takes_snapshots)
            continue;
        memset(shard_tool->snapshot, 0, tool->ops.snapshot_size);
        int result = tool->ops.snapshot(&shard_tool->view, end_ns, shard_tool->snapshot);
        if (result)
            return shard_tool_result(shard, i, result);
        fwrite(&shard->interval, sizeof(shard->interval), 1, shard_tool->snapshot_out);
        fwrite(shard_tool->snapshot, tool->ops.snapshot_size, 1, shard_tool->snapshot_out);
    }
    if (shard->interval >= shard->last_interval)
        shard->interval = -1;
    else if (++shard->interval > shard->quiet_after)
        shard->interval = shard->last_interval;
    return temp_streams_check(&shard->driver->temp_streams, &shard->error);
}

/* A shard is active in each interval that a record touches. A Gap counts only where it starts. */
static void extend_activity(struct shard *shard, const activity_t *record)
{
    int64_t interval_ns = shard->driver->options->interval_ns;
    int64_t first = record->start_ns / interval_ns;
    int64_t last = record->kind == RANKSCOPE_GAP ? first : (record->end_ns - 1) / interval_ns;

    shard->interval = first;
    shard->quiet_after = first + MAX_QUIET_INTERVALS;
    shard->last_interval = MAX(shard->last_interval, last);
}

int shard_advance(struct shard *shard)
{
    const activity_t *record = &shard->next.activity;
    bool is_snapshot;
    int64_t at_ns = shard_next_ns(shard, &is_snapshot);

    if (is_snapshot)
        return take_snapshots(shard, at_ns);
    if (shard->driver->has_intervals)
        extend_activity(shard, record);
    shard->lost += record->lost;
    for (size_t i = 0; i < shard->driver->tool_count; i++) {
        const struct rankscope_tool *ops = &shard->driver->tools[i].ops;
        int result = 0;

        if (!ops->kinds || (ops->kinds & KIND_BIT(record->kind)))
            result = ops->record(&shard->tools[i].view, shard->next.trainer, record);
        if (result)
            return shard_tool_result(shard, i, result);
    }
    return read_next(shard);
}

static void close_stream(FILE **stream)
{
    if (*stream)
        fclose(*stream);
    *stream = NULL;
}

int shard_end(struct shard *shard)
{
    int result = 0;

    stream_free(shard->stream);
    shard->stream = NULL;
    for (size_t i = 0; !result && i < shard->driver->tool_count; i++) {
        const struct rankscope_tool *ops = &shard->driver->tools[i].ops;

        close_stream(&shard->tools[i].snapshot_out);
        if (ops->shard_end)
            result = shard_tool_result(shard, i, ops->shard_end(&shard->tools[i].view));
    }
    return result;
}

int shard_merge(struct shard *shard)
{
    int result = 0;

    for (size_t i = 0; !result && i < shard->driver->tool_count; i++) {
        const struct rankscope_tool *ops = &shard->driver->tools[i].ops;

        if (ops->shard_merge)
            result = shard_tool_result(shard, i, ops->shard_merge(&shard->tools[i].view));
    }
    return result;
}

void shard_release(struct shard *shard)
{
    for (size_t i = 0; shard->tools && i < shard->driver->tool_count; i++) {
        const struct rankscope_tool *ops = &shard->driver->tools[i].ops;
        struct shard_tool *shard_tool = &shard->tools[i];

        if (shard_tool->has_begun && ops->shard_free)
            ops->shard_free(&shard_tool->view);
        close_stream(&shard_tool->own_out);
        close_stream(&shard_tool->snapshot_out);
        free(shard_tool->view.state);
        free(shard_tool->snapshot);
        *shard_tool =
            (struct shard_tool){.output = shard_tool->output, .snapshots = shard_tool->snapshots};
    }
    stream_free(shard->stream);
    free(shard->label);
    free(shard->json);
    shard->stream = NULL;
    shard->label = shard->json = NULL;
}
