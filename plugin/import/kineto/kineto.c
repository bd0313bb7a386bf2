/* Takes the events in order, finds the steps, and writes the chunks. */
#include "plugin/import/kineto/private.h"
#include "proto/codec/wire.h"
#include "proto/util/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/stat.h>

/* Kineto's base is the time, rounded down to a quarter of an average year. */
#define BASE_PERIOD_NS (7889238 * SECOND_NS)
/* A time that is less than this after 1970 is counted from something else. */
#define LEAST_UNIX_NS (8 * BASE_PERIOD_NS)

/* The optimizers that run between one backward pass and the next. */
struct round {
    int64_t end_ns;
    size_t optimizers;
    char first[128];
};

struct converter {
    const struct kineto_options *options;
    struct kineto_file *file;
    struct facts facts;
    error_text *error;

    struct kineto_process *process;
    struct chunk_builder *builder;
    int64_t chunk_start_ns;
    struct buffer bytes;
    bool is_out_of_memory;

    activity_t step; /* the latest ProfilerStep, which waits to see whether it is the last */
    bool step_has_work;
    struct round round, round_before;
};

PRINTF_LIKE(2, 3) static void note(const struct converter *converter, const char *format, ...)
{
    va_list arguments;
    error_text what, line;

    va_start(arguments, format);
    vsnprintf(what.text, sizeof(what.text), format, arguments);
    va_end(arguments);
    error_format(&line, "%s: %s", converter->options->path, what.text);
    converter->options->note(converter->options->context, line.text);
}

static void end_chunk(struct converter *converter)
{
    static const struct rankscope_trainer blank = {.host = "", .job = ""};
    struct kineto_chunk chunk = {.start_ns = converter->chunk_start_ns};
    struct buffer *bytes = &converter->bytes;
    const uint8_t *message;

    bytes->size = 0;
    if (!chunk_builder_count(converter->builder))
        return;
    if (chunk_builder_finish(converter->builder, &blank, 0, bytes)) {
        converter->is_out_of_memory = true;
        return;
    }
    message =
        varint_get((uint8_t *)bytes->data + 1, (uint8_t *)bytes->data + bytes->size, &chunk.size);
    chunk.offset = (uint64_t)ftello(converter->options->out);
    fwrite(message, chunk.size, 1, converter->options->out);
    converter->is_out_of_memory |=
        !buffer_append(&converter->process->chunks, &chunk, sizeof(chunk));
}

static int64_t unix_ns(const struct converter *converter, int64_t ns)
{
    return MIN(converter->facts.base_ns + ns, MAX_TIME_NS);
}

static void put(struct converter *converter, const activity_t *relative)
{
    activity_t record = *relative;

    record.start_ns = unix_ns(converter, record.start_ns);
    record.end_ns = unix_ns(converter, record.end_ns);
    if (!chunk_builder_count(converter->builder) || record.start_ns < converter->chunk_start_ns)
        converter->chunk_start_ns = record.start_ns;
    converter->is_out_of_memory |= chunk_builder_add(converter->builder, &record) != 0;
    if (chunk_builder_is_full(converter->builder))
        end_chunk(converter);
}

static activity_t marker_of(const struct facts *facts, const char *domain, const char *name,
                            int64_t start_ns, int64_t end_ns)
{
    return (activity_t){.kind = RANKSCOPE_MARKER,
                        .domain = domain,
                        .name = name,
                        .pid = facts->pid,
                        .tid = facts->tid,
                        .start_ns = start_ns,
                        .end_ns = end_ns};
}

/* One that the window cut off is no step. Left unfinished, it would look like a hang. */
static void put_profiler_step(struct converter *converter, bool is_last)
{
    int64_t window_end_ns = converter->facts.window_end_ns;
    activity_t *step = &converter->step;
    bool is_whole = !step->unfinished && !(is_last && !converter->step_has_work) &&
                    !(is_last && window_end_ns && step->end_ns >= window_end_ns);

    if (!step->kind)
        return;
    step->domain = is_whole ? DOMAIN_STEP : DOMAIN_KINETO;
    step->name = is_whole ? "step" : "part of a step";
    step->unfinished = false;
    put(converter, step);
}

/* The time before the first round's end is only a part of a step. */
static void end_round(struct converter *converter)
{
    struct buffer *ends = &converter->process->step_ends;
    int64_t end_ns = unix_ns(converter, converter->round.end_ns);
    activity_t step = marker_of(&converter->facts, DOMAIN_STEP, "step",
                                converter->round_before.end_ns, converter->round.end_ns);

    step.id = BUFFER_COUNT(ends, int64_t);
    if (step.id)
        put(converter, &step);
    converter->is_out_of_memory |= !buffer_append(ends, &end_ns, sizeof(end_ns));
    converter->round_before = converter->round;
    converter->round = (struct round){0};
}

static void count_steps(struct converter *converter, const struct event *event)
{
    const activity_t *record = &event->record;
    struct round *round = &converter->round;
    bool is_optimizer = event->role == ROLE_OPTIMIZER;

    if (!event->role || record->start_ns < round->end_ns ||
        (event->role != ROLE_BACKWARD && record->tid != converter->facts.tid))
        return;
    /* With no backward pass to go by, the first optimizer's return begins the next round. */
    if (round->optimizers &&
        (!is_optimizer || (!converter->facts.has_backward &&
                           !strncmp(round->first, record->name, sizeof(round->first) - 1))))
        end_round(converter);
    if (!is_optimizer)
        return;
    if (!round->optimizers++)
        snprintf(round->first, sizeof(round->first), "%s", record->name);
    round->end_ns = record->end_ns;
}

static void take_kineto_event(struct converter *converter, struct event *event)
{
    const struct facts *facts = &converter->facts;
    activity_t *record = &event->record;

    if (event->role == ROLE_STEP && record->tid == facts->tid) {
        put_profiler_step(converter, false);
        converter->step = *record;
        converter->step_has_work = false;
        return;
    }
    converter->step_has_work |= record->start_ns < converter->step.end_ns;
    record->unfinished = false;
    if (!facts->has_steps)
        count_steps(converter, event);
    /* gloo's own thread does the transfer, but it is the training thread that may wait for it. */
    if (record->kind == RANKSCOPE_COMMUNICATION && record->tid && record->pid == facts->pid) {
        record->asynchronous = record->tid != facts->tid;
        record->tid = facts->tid ? facts->tid : record->tid;
    }
    put(converter, record);
}

static void end_process(struct converter *converter)
{
    const struct facts *facts = &converter->facts;
    activity_t last =
        marker_of(facts, DOMAIN_KINETO, "Record Window End", facts->last_ns, facts->last_ns);

    if (!converter->process->is_ours) {
        put_profiler_step(converter, true);
        if (converter->round.optimizers >= MAX(converter->round_before.optimizers, 1))
            end_round(converter);
        /* Shows that the rank was not stuck: it is the trace that ends. */
        put(converter, &last);
    }
    /* A file is not in order of time, so what is missing may be from any part of the window. */
    if (facts->stop || facts->damaged) {
        last = activity_gap("kineto", facts->damaged + (facts->stop != NULL), facts->first_ns,
                            facts->last_ns);
        put(converter, &last);
    }
    end_chunk(converter);
}

static struct kineto_process *add_process(struct converter *converter, const char *host,
                                          const char *job)
{
    struct kineto_process *process = buffer_grow(&converter->file->processes, sizeof(*process));
    char text[1024];

    if (!process)
        return NULL;
    *process = (struct kineto_process){
        .trainer.host = strdup(text_repair(text, sizeof(text), host)),
        .start_ns = unix_ns(converter, converter->facts.first_ns),
        .end_ns = unix_ns(converter, converter->facts.last_ns),
    };
    process->trainer.job = strdup(text_repair(text, sizeof(text), job));
    return process->trainer.host && process->trainer.job ? process : NULL;
}

static bool add_exported(struct converter *converter, struct scan object)
{
    char host[1024], job[1024];
    struct kineto_process *process =
        add_process(converter, scan_text(scan_member(object, "host"), host, sizeof(host)),
                    scan_text(scan_member(object, "job"), job, sizeof(job)));
    struct rankscope_trainer *who = process ? &process->trainer : NULL;

    if (!who)
        return false;
    process->is_ours = process->has_rank = true;
    who->attempt = (uint32_t)scan_unsigned(scan_member(object, "attempt"), 0);
    who->rank = (uint32_t)scan_unsigned(scan_member(object, "rank"), 0);
    who->uid = (uint32_t)scan_unsigned(scan_member(object, "uid"), 0);
    who->pid = (uint32_t)scan_unsigned(scan_member(object, "pid"), 0);
    who->local_rank = (uint32_t)scan_unsigned(scan_member(object, "localRank"), 0);
    who->world_size = (uint32_t)scan_unsigned(scan_member(object, "worldSize"), 0);
    who->container = scan_unsigned(scan_member(object, "container"), 0);
    who->scheduler_since_ns =
        (int64_t)MIN(scan_unsigned(scan_member(object, "schedulerSinceNs"), 0), MAX_TIME_NS);
    who->memory_since_ns =
        (int64_t)MIN(scan_unsigned(scan_member(object, "memorySinceNs"), 0), MAX_TIME_NS);
    return true;
}

static int add_processes(struct converter *converter)
{
    const struct facts *facts = &converter->facts;
    struct kineto_process *process;

    if (facts->exported.size) {
        struct scan list = {facts->exported.data,
                            (char *)facts->exported.data + facts->exported.size};
        struct scan object;

        for (size_t i = 0; scan_take(&list, i ? ',' : '[') && scan_peek(&list) == '{' &&
                           scan_value(&list, &object);
             i++) {
            if (i == MAX_EXPORTED_TRAINERS)
                return fail(converter->error, -E2BIG, "%s has over %d trainers; export to a folder",
                            converter->options->path, MAX_EXPORTED_TRAINERS);
            if (!add_exported(converter, object))
                return fail_memory(converter->error);
        }
    }
    if (converter->file->processes.size || !facts->spans)
        return 0;
    process = add_process(converter, facts->host, "");
    if (!process)
        return fail_memory(converter->error);
    process->has_rank = facts->has_rank;
    process->trainer.rank = facts->rank;
    process->trainer.world_size = facts->world_size;
    process->trainer.pid = facts->pid;
    return 0;
}

static int write_records(struct converter *converter, struct sorter *sorter)
{
    struct kineto_process *processes = converter->file->processes.data;
    size_t count = BUFFER_COUNT(&converter->file->processes, struct kineto_process);
    struct event event;
    int result = sorter_next(sorter, &event, converter->error);
    uint64_t strays = 0;

    for (size_t i = 0; i < count && result >= 0; i++) {
        bool is_ours = processes[i].is_ours;

        converter->process = &processes[i];
        for (; result > 0 && !converter->is_out_of_memory &&
               (i == count - 1 || event.process <= i + 1);
             result = sorter_next(sorter, &event, converter->error)) {
            if (!is_ours && !event.process)
                take_kineto_event(converter, &event);
            else if (is_ours && event.process == i + 1)
                put(converter, &event.record);
            else
                strays++;
        }
        end_process(converter);
    }
    if (strays)
        note(converter, "%" PRIu64 " event(s) belong to none of its trainers, and were left out",
             strays);
    converter->file->is_cut |= strays != 0;
    return converter->is_out_of_memory ? fail_memory(converter->error) : result;
}

/* Some versions write the base after the events, where a cut takes it away. */
static void guess_base(struct converter *converter)
{
    struct facts *facts = &converter->facts;
    struct stat status;
    int64_t seconds;

    if (facts->has_base || !facts->spans || facts->last_ns >= LEAST_UNIX_NS)
        return;
    if (!facts->stop || stat(converter->options->path, &status)) {
        note(converter, "it has no baseTimeNanoseconds, so its times are not Unix times");
        return;
    }
    seconds = MIN(MAX(status.st_mtime, 0), MAX_TIME_NS / SECOND_NS - 1) + 1;
    facts->base_ns =
        MAX(seconds * SECOND_NS - facts->first_ns, 0) / BASE_PERIOD_NS * BASE_PERIOD_NS;
    note(converter, "its baseTimeNanoseconds is missing, and was guessed from the file's date");
}

static void note_losses(struct converter *converter)
{
    const struct facts *facts = &converter->facts;

    if (facts->stop)
        note(converter, "it %s at byte %" PRIu64 "; read the %" PRIu64 " span(s) before that",
             facts->stop, facts->stop_offset, facts->spans);
    if (facts->damaged)
        note(converter, "%" PRIu64 " damaged event(s) were left out", facts->damaged);
    if (!facts->spans)
        note(converter, "it has no spans: nothing that Kineto records ran in its window");
    if (facts->had_damage)
        note(converter, "it was exported from a trace that is cut short or damaged");
    converter->file->is_cut = facts->stop || facts->damaged || facts->had_damage;
}

int kineto_convert(struct kineto_file *file, const struct kineto_options *options,
                   error_text *error)
{
    struct converter converter = {options, file, .error = error, .builder = chunk_builder_new()};
    struct sorter sorter;
    int result = sorter_open(&sorter, error);

    *file = (struct kineto_file){0};
    if (!result)
        result = converter.builder ? kineto_read(options, &sorter, &converter.facts, error)
                                   : fail_memory(error);
    if (!result)
        result = sorter_finish(&sorter, error);
    if (!result) {
        converter.facts.first_ns = MIN(converter.facts.first_ns, converter.facts.last_ns);
        note_losses(&converter);
        guess_base(&converter);
        result = add_processes(&converter);
    }
    if (!result)
        result = write_records(&converter, &sorter);
    sorter_close(&sorter);
    chunk_builder_free(converter.builder);
    buffer_free(&converter.bytes);
    buffer_free(&converter.facts.exported);
    return result;
}

void kineto_file_free(struct kineto_file *file)
{
    BUFFER_EACH(struct kineto_process, process, &file->processes) {
        free((char *)process->trainer.host);
        free((char *)process->trainer.job);
        buffer_free(&process->step_ends);
        buffer_free(&process->chunks);
    }
    buffer_free(&file->processes);
}
