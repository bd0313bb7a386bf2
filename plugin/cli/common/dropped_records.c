/* Turns pages into one Gap for each trainer. */
#include "plugin/cli/common/dropped_records.h"

#include "proto/codec/trace_file.h"

struct trainer_key {
    char host[256], job[256];
    uint32_t uid, attempt, rank, pid;
};

struct trainer_gap {
    struct entry entry;
    struct rankscope_trainer trainer; /* its text is in the key */
    activity_t gap;
};

static int add_record(void *context, const struct rankscope_trainer *trainer,
                      const activity_t *record)
{
    struct unwritten *unwritten = context;
    struct trainer_key key = {.uid = trainer->uid,
                              .attempt = trainer->attempt,
                              .rank = trainer->rank,
                              .pid = trainer->pid};
    struct trainer_gap *row;

    strncpy(key.host, trainer->host, sizeof(key.host) - 1);
    strncpy(key.job, trainer->job, sizeof(key.job) - 1);
    row = table_get(&unwritten->trainers, &key, sizeof(key), sizeof(*row), SIZE_MAX);
    if (!row)
        return -ENOMEM;
    if (!row->trainer.host) {
        const struct trainer_key *kept = table_key(row);

        row->trainer = *trainer;
        row->trainer.host = kept->host;
        row->trainer.job = kept->job;
        row->gap = activity_gap("disk", 0, record->end_ns, record->end_ns);
        row->gap.unix_time = true;
    }
    /* By their ends: one long sleep would spread the Gap over steps that are whole in the file. */
    row->gap.start_ns = MIN(row->gap.start_ns, record->end_ns);
    row->gap.end_ns = MAX(row->gap.end_ns, record->end_ns);
    row->gap.lost += record->kind == RANKSCOPE_GAP ? record->lost : 1;
    unwritten->records += record->kind != RANKSCOPE_GAP;
    return 0;
}

int unwritten_add(struct unwritten *unwritten, const struct rankscope_page *page, error_text *error)
{
    struct trace_reader reader;
    struct chunk chunk;
    size_t end_offset = 0;
    int result;

    if (!page->size)
        return 0;
    result = trace_reader_open_page(&reader, page->data, page->size);
    while (!result && trace_reader_next(&reader, false, &chunk, NULL) > 0) {
        result = chunk_each(&chunk, add_record, unwritten);
        end_offset = reader.offset;
    }
    trace_reader_close(&reader);
    if (result)
        return fail_memory(error);
    if (page->last && !buffer_append(&unwritten->end, (const char *)page->data + end_offset,
                                     page->size - end_offset))
        return fail_memory(error);
    return 0;
}

bool unwritten_append(const struct unwritten *unwritten, struct buffer *out)
{
    struct chunk_builder *builder = chunk_builder_new();
    int result = builder ? 0 : -ENOMEM;

    TABLE_EACH(trainer_gap, row, &unwritten->trainers) {
        if (!result)
            result = chunk_builder_add(builder, &row->gap);
        if (!result)
            result = chunk_builder_finish(builder, &row->trainer, 0, out);
    }
    chunk_builder_free(builder);
    return !result && buffer_append(out, unwritten->end.data, unwritten->end.size);
}

void unwritten_free(struct unwritten *unwritten)
{
    table_clear(&unwritten->trainers);
    buffer_free(&unwritten->end);
}
