/* rankscope decode: converts Ascend captures to a trace file, with no monitor. */
#include "decoders/ascend/decoder.h"
#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/trace_output.h"
#include "plugin/import/ascend/capture.h"
#include "proto/codec/trace_file.h"
#include "proto/util/text.h"

#include <inttypes.h>

#define MAX_NOTES 64

static const struct argp_option options[] = {
    {"output", 'o', "FILE", 0, "The trace file", 0},
    {0},
};

struct decoding {
    struct rankscope_trainer trainer;
    struct decoder *decoder;
    struct chunk_builder *builder;
    struct buffer pending;
    struct trace_output *output;
    uint64_t records, lost;
    size_t trainers;
    struct arena arena;
    char *notes[MAX_NOTES + 1];
    size_t note_count; /* including those that did not fit */
};

static void write_pending(struct decoding *decoding)
{
    struct buffer *pending = &decoding->pending;
    error_text error;

    cli_check(trace_output_write(decoding->output, pending->data, pending->size, &error), &error);
    pending->size = 0;
}

static void write_chunk(struct decoding *decoding)
{
    cli_check_memory(
        !chunk_builder_finish(decoding->builder, &decoding->trainer, 0, &decoding->pending));
    write_pending(decoding);
}

static void on_activity(void *context, const activity_t *activity)
{
    struct decoding *decoding = context;

    if (chunk_builder_is_full(decoding->builder))
        write_chunk(decoding);
    cli_check_memory(!chunk_builder_add(decoding->builder, activity));
    decoding->records += activity->kind != RANKSCOPE_GAP;
    decoding->lost += activity->lost;
}

static int on_clock(void *context, const struct rankscope_clock *clock)
{
    struct decoding *decoding = context;

    cli_check_memory(!decoder_set_clock(decoding->decoder, clock));
    return 0;
}

static int on_bytes(void *context, uint32_t channel, uint32_t device_id, const void *data,
                    size_t size)
{
    struct decoder *decoder = ((struct decoding *)context)->decoder;

    cli_check_memory(!(size ? decoder_feed(decoder, channel, device_id, data, size)
                            : decoder_break(decoder, channel, device_id, false)));
    return 0;
}

static void on_note(void *context, const char *text)
{
    struct decoding *decoding = context;

    cli_message("%s", text);
    if (decoding->note_count < MAX_NOTES)
        decoding->notes[decoding->note_count] = arena_text(&decoding->arena, text);
    decoding->note_count++;
}

static void on_progress(void *context, uint64_t done, uint64_t total)
{
    cli_progress_bytes(NULL, "decoding", done, total);
}

static void begin_trainer(struct decoding *decoding, const struct capture *capture)
{
    decoding->trainer = (struct rankscope_trainer){
        .host = capture->host,
        .job = capture->identity.job,
        .attempt = capture->identity.attempt,
        .rank = capture->identity.rank,
        .uid = geteuid(),
        .pid = capture->pid,
        .local_rank = capture->identity.local_rank,
        .world_size = capture->identity.world_size,
    };
    decoding->decoder = decoder_new(on_activity, decoding);
    cli_check_memory(decoding->decoder);
    decoding->trainers++;
}

static void end_trainer(struct decoding *decoding)
{
    if (!decoding->decoder)
        return;
    decoder_finish(decoding->decoder);
    decoder_free(decoding->decoder);
    write_chunk(decoding);
}

static void end_trace(struct decoding *decoding)
{
    error_text error;

    if (decoding->note_count > MAX_NOTES) {
        error_format(&error, "`decode` printed %zu more notes", decoding->note_count - MAX_NOTES);
        decoding->notes[MAX_NOTES] = arena_text(&decoding->arena, error.text);
    }
    cli_check_memory(trace_append_end(&decoding->pending, decoding->notes,
                                      MIN(decoding->note_count, MAX_NOTES + 1)));
    write_pending(decoding);
}

static void print_summary(const struct decoding *decoding, const char *path, uint64_t size)
{
    error_text whose;

    if (decoding->trainers > 1)
        error_format(&whose, "%zu trainers", decoding->trainers);
    else
        error_format(&whose, "rank %u", decoding->trainer.rank);
    cli_message("wrote %s (%s) for %s: %" PRIu64 " records, %" PRIu64 " lost%s", path,
                text_of_size(size).text, whose.text, decoding->records, decoding->lost,
                decoding->lost ? "; its Gap records say where" : "");
}

static int decode(struct command_line *line)
{
    struct decoding decoding = {0};
    const struct capture_sink sink = {on_clock,    on_bytes,  on_note,
                                      on_progress, &decoding, on_activity};
    char **operands = cli_parse(line, 1, 1, NULL, NULL);
    const char *path = line->values['o'];
    struct capture_set set;
    error_text error;

    if (!path)
        cli_die("decode: name the file to write, with -o FILE");
    arena_init(&decoding.arena, MIB);
    cli_check(capture_set_find(&set, operands[0], &sink, &error), &error);
    decoding.builder = chunk_builder_new();
    cli_check_memory(decoding.builder && trace_append_version(&decoding.pending));

    decoding.output = trace_output_open(path);
    BUFFER_EACH(const struct capture, capture, &set.captures) {
        if (!capture->continues) {
            end_trainer(&decoding);
            begin_trainer(&decoding, capture);
        }
        if (capture_read(&set, capture, &sink, &error)) {
            trace_output_close(decoding.output, NULL);
            cli_die("%s", error.text);
        }
    }
    end_trainer(&decoding);
    end_trace(&decoding);
    uint64_t size = trace_output_size(decoding.output);
    cli_check(trace_output_close(decoding.output, &error), &error);
    print_summary(&decoding, path, size);

    capture_set_free(&set);
    chunk_builder_free(decoding.builder);
    buffer_free(&decoding.pending);
    arena_release(&decoding.arena);
    return 0;
}

const struct command decode_command = {
    .name = "decode",
    .arguments = "CAPTURE -o FILE",
    .summary = "Decode Ascend captures into a trace file.\v"
               "CAPTURE is a PROF_ folder, one device's folder in it, or a folder above several.",
    .options = options,
    .run = decode,
};
