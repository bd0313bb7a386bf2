/* The table of importers, and the writing of their chunks. */
#include "plugin/import/importer.h"

#include "proto/codec/wire.h"
#include "proto/util/text.h"

#include <stdarg.h>
#include <string.h>

extern const struct importer kineto_importer;

/* A file goes to the first that recognizes it. Keep Kineto's last: it takes any JSON or gzip. */
static const struct importer *const importers[] = {&kineto_importer};

const struct importer *importer_for_file(const char *path)
{
    for (size_t i = 0; i < COUNT_OF(importers); i++)
        if (importers[i]->recognizes(path))
            return importers[i];
    return NULL;
}

static bool end_chunk(struct import *import)
{
    static const struct rankscope_trainer blank = {.host = "", .job = ""};
    struct imported_chunk chunk = {import->chunk_start_ns, (uint64_t)ftello(import->out), 0};
    struct buffer field = {0};

    if (!chunk_builder_count(import->builder))
        return true;
    struct imported_process *process =
        (struct imported_process *)import->processes.data + import->chunk_process;
    int result = chunk_builder_finish(import->builder, &blank, 0, &field);
    if (!result) {
        /* Write only the Chunk message, without the tag and length that a trace file needs. */
        const uint8_t *tag = field.data;
        const uint8_t *message = varint_get(tag + 1, tag + field.size, &chunk.size);

        fwrite(message, chunk.size, 1, import->out);
    }
    buffer_free(&field);
    return !result && buffer_append(&process->chunks, &chunk, sizeof(chunk));
}

int import_run(struct import *import, error_text *error)
{
    import->builder = chunk_builder_new();
    if (!import->builder)
        return fail_memory(error);
    int result = import->importer->convert(import, error);
    if (!result && !end_chunk(import))
        result = fail_memory(error);
    chunk_builder_free(import->builder);
    if (!result && (fflush(import->out) || ferror(import->out)))
        return fail_errno(error, "cannot convert %s in a temporary file; set TMPDIR", import->path);
    return result;
}

void import_free(struct import *import)
{
    BUFFER_EACH(struct imported_process, process, &import->processes) {
        free((char *)process->trainer.host);
        free((char *)process->trainer.job);
        buffer_free(&process->step_ends);
        buffer_free(&process->chunks);
    }
    buffer_free(&import->processes);
}

struct imported_process *import_add_process(struct import *import, const char *host,
                                            const char *job)
{
    struct imported_process *process = buffer_grow(&import->processes, sizeof(*process));
    char text[1024];

    if (!process)
        return NULL;
    *process = (struct imported_process){0};
    process->trainer.host = strdup(text_repair(text, sizeof(text), host));
    process->trainer.job = strdup(text_repair(text, sizeof(text), job));
    return process->trainer.host && process->trainer.job ? process : NULL;
}

bool import_add_record(struct import *import, struct imported_process *process,
                       const activity_t *record)
{
    size_t index = (size_t)(process - (struct imported_process *)import->processes.data);

    if (index != import->chunk_process && !end_chunk(import))
        return false;
    import->chunk_process = index;
    if (!chunk_builder_count(import->builder) || record->start_ns < import->chunk_start_ns)
        import->chunk_start_ns = record->start_ns;
    if (chunk_builder_add(import->builder, record))
        return false;
    return !chunk_builder_is_full(import->builder) || end_chunk(import);
}

void import_note(const struct import *import, const char *format, ...)
{
    va_list arguments;
    error_text what, line;

    va_start(arguments, format);
    vsnprintf(what.text, sizeof(what.text), format, arguments);
    va_end(arguments);
    error_format(&line, "%s: %s", import->path, what.text);
    if (import->note)
        import->note(import->context, line.text);
}

void import_progress(const struct import *import, uint64_t read_bytes)
{
    if (import->progress)
        import->progress(import->context, "converting", import->done_bytes + read_bytes,
                         import->total_bytes);
}
