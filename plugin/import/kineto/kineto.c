/*
 * The importer for the traces of Kineto, PyTorch's profiler, and for our own `chrome` export. It
 * reads a file once, in bounded memory, sorts the events in $TMPDIR, and then finds the steps.
 */
#include "plugin/import/kineto/private.h"

#include <inttypes.h>
#include <sys/stat.h>

#define IMPORTER_NAME "kineto"
#define MAX_EXPORTED_TRAINERS 65536
/* Kineto's times count from a base: the Unix time, rounded down to a multiple of a quarter year. */
#define BASE_PERIOD_NS (7889238 * SECOND_NS)
/* An earlier time than this is not a Unix time. */
#define MIN_UNIX_NS (8 * BASE_PERIOD_NS)

/* The optimizer calls between one backward pass and the next. They end a step. */
struct update {
    int64_t end_ns;
    size_t optimizers;
    char first_name[128];
};

/* The state of one file's conversion. Its bool functions return false only when out of memory. */
struct converter {
    struct import *import;
    struct file_info info;
    struct imported_process *process;

    activity_t step; /* the latest ProfilerStep, held back until we know whether it is the last */
    bool step_has_work;
    struct update update, previous_update;
};

static int64_t unix_ns(const struct converter *converter, int64_t ns)
{
    return MIN(converter->info.base_ns + ns, MAX_TIME_NS);
}

static bool add_record(struct converter *converter, const activity_t *relative)
{
    activity_t record = *relative;

    record.start_ns = unix_ns(converter, record.start_ns);
    record.end_ns = unix_ns(converter, record.end_ns);
    return import_add_record(converter->import, converter->process, &record);
}

static activity_t marker_of(const struct file_info *info, const char *domain, const char *name,
                            int64_t start_ns, int64_t end_ns)
{
    return (activity_t){.kind = RANKSCOPE_MARKER,
                        .domain = domain,
                        .name = name,
                        .pid = info->pid,
                        .tid = info->tid,
                        .start_ns = start_ns,
                        .end_ns = end_ns};
}

/* A step cut off by the end of recording becomes a plain marker. Unfinished, it would look hung. */
static bool flush_profiler_step(struct converter *converter, bool is_last)
{
    int64_t window_end_ns = converter->info.window_end_ns;
    activity_t *step = &converter->step;
    bool ends_window = window_end_ns && step->end_ns >= window_end_ns;
    bool is_cut = step->unfinished || (is_last && (ends_window || !converter->step_has_work));

    if (!step->kind)
        return true;
    step->domain = is_cut ? IMPORTER_NAME : DOMAIN_STEP;
    step->name = is_cut ? "part of a step" : "step";
    step->unfinished = false;
    return add_record(converter, step);
}

static bool end_inferred_step(struct converter *converter)
{
    struct buffer *ends = &converter->process->step_ends;
    int64_t end_ns = unix_ns(converter, converter->update.end_ns);
    activity_t step = marker_of(&converter->info, DOMAIN_STEP, "step",
                                converter->previous_update.end_ns, converter->update.end_ns);

    step.id = BUFFER_COUNT(ends, int64_t);
    converter->previous_update = converter->update;
    converter->update = (struct update){0};
    if (!buffer_append(ends, &end_ns, sizeof(end_ns)))
        return false;
    /* Step 0 began before the recording did, so it gets no record. */
    return !step.id || add_record(converter, &step);
}

/* Finds the ends of steps from the optimizer calls, for a file without ProfilerStep markers. */
static bool infer_steps(struct converter *converter, const struct event *event)
{
    const activity_t *record = &event->record;
    struct update *update = &converter->update;
    bool is_optimizer = event->role == ROLE_OPTIMIZER, ends_step = update->optimizers > 0;

    if (!event->role || record->start_ns < update->end_ns)
        return true;
    if (event->role != ROLE_BACKWARD && record->tid != converter->info.tid)
        return true;
    /* In a file without backward passes, the first optimizer's next call begins the next update. */
    if (is_optimizer)
        ends_step &= !converter->info.has_backward &&
                     !strncmp(update->first_name, record->name, sizeof(update->first_name) - 1);
    if (ends_step && !end_inferred_step(converter))
        return false;
    if (!is_optimizer)
        return true;
    if (!update->optimizers++)
        snprintf(update->first_name, sizeof(update->first_name), "%s", record->name);
    update->end_ns = record->end_ns;
    return true;
}

static bool add_kineto_event(struct converter *converter, struct event *event)
{
    const struct file_info *info = &converter->info;
    activity_t *record = &event->record;

    if (event->role == ROLE_STEP && record->tid == info->tid) {
        if (!flush_profiler_step(converter, false))
            return false;
        converter->step = *record;
        converter->step_has_work = false;
        return true;
    }
    converter->step_has_work |= record->start_ns < converter->step.end_ns;
    record->unfinished = false;
    if (!info->has_steps && !infer_steps(converter, event))
        return false;
    /* gloo's own thread does the transfer, but it is the training thread that may wait for it. */
    if (record->kind == RANKSCOPE_COMMUNICATION && record->tid && record->pid == info->pid) {
        record->asynchronous = record->tid != info->tid;
        record->tid = info->tid ?: record->tid;
    }
    return add_record(converter, record);
}

static bool add_groups(struct converter *converter)
{
    TABLE_EACH(kineto_group, group, &converter->info.groups.by_name) {
        const activity_t record = {.kind = RANKSCOPE_GROUP,
                                   .start_ns = converter->info.first_ns,
                                   .end_ns = converter->info.first_ns,
                                   .comm_name = group->name,
                                   .description = group->description,
                                   .ranks = group->ranks,
                                   .rank_count = group->rank_count};

        if (!add_record(converter, &record))
            return false;
    }
    return true;
}

static bool end_window(struct converter *converter)
{
    const struct file_info *info = &converter->info;
    /* This marker shows that the records stop because recording ended, not because of a hang. */
    const activity_t end =
        marker_of(info, IMPORTER_NAME, "Record Window End", info->last_ns, info->last_ns);
    size_t whole_update = MAX(converter->previous_update.optimizers, 1);

    if (!flush_profiler_step(converter, true))
        return false;
    if (converter->update.optimizers >= whole_update && !end_inferred_step(converter))
        return false;
    return add_record(converter, &end);
}

static bool end_process(struct converter *converter)
{
    const struct file_info *info = &converter->info;
    /* A file is not in order of time, so what is missing may be from any part of the window. */
    const activity_t gap = activity_gap(IMPORTER_NAME, info->damaged + (info->stop_reason != NULL),
                                        info->first_ns, info->last_ns);

    if (!converter->process->is_own_export && !end_window(converter))
        return false;
    return !gap.lost || add_record(converter, &gap);
}

static bool add_exported_trainer(struct import *import, struct scan object)
{
    char host[1024], job[1024];
    struct imported_process *process =
        import_add_process(import, scan_text(scan_member(object, "host"), host, sizeof(host)),
                           scan_text(scan_member(object, "job"), job, sizeof(job)));

    if (!process)
        return false;
    process->is_own_export = process->has_rank = true;
    struct rankscope_trainer *trainer = &process->trainer;
    trainer->attempt = (uint32_t)scan_unsigned(scan_member(object, "attempt"), 0);
    trainer->rank = (uint32_t)scan_unsigned(scan_member(object, "rank"), 0);
    trainer->uid = (uint32_t)scan_unsigned(scan_member(object, "uid"), 0);
    trainer->pid = (uint32_t)scan_unsigned(scan_member(object, "pid"), 0);
    trainer->local_rank = (uint32_t)scan_unsigned(scan_member(object, "localRank"), 0);
    trainer->world_size = (uint32_t)scan_unsigned(scan_member(object, "worldSize"), 0);
    trainer->container = scan_unsigned(scan_member(object, "container"), 0);
    trainer->scheduler_since_ns = scan_time_ns(scan_member(object, "schedulerSinceNs"));
    trainer->memory_since_ns = scan_time_ns(scan_member(object, "memorySinceNs"));
    return true;
}

/* Kineto writes a file for each process. Our own export may hold many. */
static int add_processes(struct import *import, const struct file_info *info, error_text *error)
{
    const char *text = info->exported_trainers.data ?: "";
    struct scan list = {text, text + info->exported_trainers.size}, object;

    for (size_t i = 0; scan_array_object(&list, i, &object); i++) {
        if (i == MAX_EXPORTED_TRAINERS)
            return fail(error, -E2BIG, "%s has over %d trainers; export to a folder", import->path,
                        MAX_EXPORTED_TRAINERS);
        if (!add_exported_trainer(import, object))
            return fail_memory(error);
    }
    if (import->processes.size || !info->spans)
        return 0;
    struct imported_process *process = import_add_process(import, info->host, "");
    if (!process)
        return fail_memory(error);
    process->has_rank = info->has_rank;
    process->trainer.rank = info->rank;
    process->trainer.world_size = info->world_size;
    process->trainer.pid = info->pid;
    return 0;
}

/* Events that belong to no process are left out, and the file then counts as damaged. */
static int write_records(struct converter *converter, struct sorter *sorter, error_text *error)
{
    struct import *import = converter->import;
    size_t count = BUFFER_COUNT(&import->processes, struct imported_process), number = 0;
    uint64_t strays = 0;
    struct event event;
    int result = sorter_next(sorter, &event, error);

    BUFFER_EACH(struct imported_process, process, &import->processes) {
        number++;
        converter->process = process;
        process->start_ns = unix_ns(converter, converter->info.first_ns);
        process->end_ns = unix_ns(converter, converter->info.last_ns);
        if (!process->is_own_export && !add_groups(converter))
            return fail_memory(error);
        while (result > 0 && (event.process <= number || number == count)) {
            bool ok = true;

            if (event.process != (process->is_own_export ? number : 0))
                strays++;
            else if (process->is_own_export)
                ok = add_record(converter, &event.record);
            else
                ok = add_kineto_event(converter, &event);
            result = ok ? sorter_next(sorter, &event, error) : fail_memory(error);
        }
        if (result < 0)
            return result;
        if (!end_process(converter))
            return fail_memory(error);
    }
    if (strays)
        import_note(import,
                    "%" PRIu64 " event(s) belong to none of its trainers, and were left out",
                    strays);
    import->is_cut |= strays != 0;
    return 0;
}

/* Some versions write the base after the events, so a file that is cut short lacks it. */
static void guess_base(const struct import *import, struct file_info *info)
{
    struct stat status;

    if (info->has_base || !info->spans || info->last_ns >= MIN_UNIX_NS)
        return;
    if (!info->stop_reason || stat(import->path, &status)) {
        import_note(import, "it has no baseTimeNanoseconds, so its times are not Unix times");
        return;
    }
    int64_t seconds = MIN(MAX(status.st_mtime, 0), MAX_TIME_NS / SECOND_NS - 1) + 1;
    info->base_ns = MAX(seconds * SECOND_NS - info->first_ns, 0) / BASE_PERIOD_NS * BASE_PERIOD_NS;
    import_note(import, "its baseTimeNanoseconds is missing, and was guessed from the file's date");
}

static void note_losses(const struct import *import, const struct file_info *info)
{
    if (info->stop_reason)
        import_note(import, "it %s at byte %" PRIu64 "; read the %" PRIu64 " span(s) before that",
                    info->stop_reason, info->stop_offset, info->spans);
    if (info->damaged)
        import_note(import, "%" PRIu64 " damaged event(s) were left out", info->damaged);
    if (info->groups.is_over_limit)
        import_note(import, "it has too many process groups, so some have no Group record");
    if (!info->spans)
        import_note(import, "it has no spans: nothing that Kineto records ran in its window");
    if (info->source_was_cut)
        import_note(import, "it was exported from a trace that is cut short or damaged");
}

static int convert(struct import *import, error_text *error)
{
    struct converter converter = {.import = import};
    struct file_info *info = &converter.info;
    struct sorter *sorter;
    int result = sorter_new(&sorter, error);

    if (!result)
        result = kineto_read(import, sorter, info, error);
    if (!result)
        result = sorter_finish(sorter, error);
    if (!result) {
        note_losses(import, info);
        guess_base(import, info);
        result = add_processes(import, info, error);
    }
    if (!result)
        result = write_records(&converter, sorter, error);
    sorter_free(sorter);
    buffer_free(&info->exported_trainers);
    table_clear(&info->groups.by_name);
    import->is_cut |= info->stop_reason || info->damaged || info->source_was_cut;
    return result;
}

const struct importer kineto_importer = {
    .name = IMPORTER_NAME,
    .inferred_steps_note = "with no ProfilerStep, steps end with the optimizers",
    .recognizes = kineto_recognizes,
    .convert = convert,
};
