/* Matches imported processes to the trainers of our own traces, and makes jobs of the rest. */
#include "plugin/analysis/import_mapping.h"

#include "plugin/analysis/stream.h"
#include "plugin/import/importer.h"

#define MAX_NOTES_PER_TYPE 4

enum note_type {
    NOTE_MATCHED_BY_RANK,
    NOTE_UNMATCHED,
    NOTE_NO_RANK,
    NOTE_OTHER_JOB,
    NOTE_TYPE_COUNT,
};

/* What our own trace has of a trainer. */
struct own_trace {
    int64_t first_ns, last_ns;
    bool has_steps, has_collectives, has_loader;
    /* When its kernel events begin and end, in the trace that overlaps the imported process. */
    int64_t scheduler_since_ns, memory_since_ns, covered_until_ns;
};

struct import_mapping {
    const struct import *import;
    const struct imported_process *process;
    struct catalog_shard *shard;
    bool is_matched; /* to a trainer of our own traces, which `own` describes */
    struct own_trace own;
    uint64_t step_offset;
};

struct mapper {
    struct catalog *catalog;
    struct buffer *mappings;
    error_text *error;
    size_t notes[NOTE_TYPE_COUNT];
    bool has_own_traces;
    struct table matched_by_pid; /* a set of shards */
    struct table assigned_ranks; /* of the jobs that we make */
    struct buffer world_sizes;   /* of uint32_t, for each of those jobs */
};

struct assigned_rank {
    struct entry entry; /* by job and rank */
    const struct imported_process *process;
};

static void note(struct mapper *mapper, enum note_type type, const struct import_mapping *mapping,
                 const error_text *what)
{
    size_t before = mapper->notes[type]++;

    if (before <= MAX_NOTES_PER_TYPE)
        import_note(mapping->import, "%s%s", what->text,
                    before == MAX_NOTES_PER_TYPE ? " (further such files are not listed)" : "");
}

static bool add_chunks(struct catalog *catalog, const struct import_mapping *mapping)
{
    if (!catalog_add_trace(catalog, mapping->import->path, mapping))
        return false;
    BUFFER_EACH(const struct imported_chunk, chunk, &mapping->process->chunks)
        if (!catalog_add_chunk(catalog, mapping->shard, chunk->start_ns, chunk->offset,
                               chunk->size))
            return false;
    return true;
}

static bool is_host_collective(const activity_t *record)
{
    return record->kind == RANKSCOPE_COMMUNICATION && record->tid;
}

static bool is_loader_wait(const activity_t *record)
{
    return record->kind == RANKSCOPE_MARKER && !strcmp(record->domain, DOMAIN_LOADER);
}

/* Fills `own`. Returns 1 if the trainer's records overlap the imported process's in time. */
static int scan_own_trace(struct mapper *mapper, const struct catalog_shard *shard,
                          const struct imported_process *process, struct own_trace *own)
{
    struct stream *stream = stream_new(mapper->catalog, shard, NULL);
    struct stream_record next;
    const activity_t *record = &next.activity;
    bool overlaps = false;
    int result;

    if (!stream)
        return fail_memory(mapper->error);
    *own = (struct own_trace){.first_ns = MAX_TIME_NS};
    while ((result = stream_next(stream, &next, mapper->error)) > 0) {
        own->first_ns = MIN(own->first_ns, record->start_ns);
        own->last_ns = MAX(own->last_ns, record->end_ns);
        own->has_steps |= activity_is_step(record) && (!record->unfinished || record->id);
        own->has_collectives |= is_host_collective(record);
        own->has_loader |= is_loader_wait(record);
        if (record->kind == RANKSCOPE_GAP || record->end_ns < process->start_ns)
            continue;
        if (!overlaps) {
            own->scheduler_since_ns = next.trainer->scheduler_since_ns;
            own->memory_since_ns = next.trainer->memory_since_ns;
        }
        overlaps = true;
        if (own->scheduler_since_ns == next.trainer->scheduler_since_ns)
            own->covered_until_ns = MAX(own->covered_until_ns, record->end_ns);
    }
    stream_free(stream);
    if (result)
        return result;
    return overlaps && own->first_ns <= process->end_ns;
}

/* 0 if the process cannot be this trainer. In a container, its pid and host may both differ. */
static int match_score(const struct mapper *mapper, const struct catalog_shard *shard,
                       const struct imported_process *process, bool by_pid)
{
    const struct rankscope_trainer *ours = &shard->trainer, *its = &process->trainer;
    bool is_same_host = !strcmp(ours->host, its->host);
    bool is_same_rank = process->has_rank && ours->rank == its->rank;
    bool has_sizes = ours->world_size && its->world_size;
    bool may_be_same_job = has_sizes ? ours->world_size == its->world_size : is_same_host;
    bool may_match;

    if (by_pid)
        may_match = ours->pid == its->pid && (is_same_host || !*its->host || is_same_rank);
    else
        may_match = is_same_rank && may_be_same_job &&
                    !table_find(&mapper->matched_by_pid, &shard, sizeof(void *));
    return may_match ? 1 + 2 * is_same_host + is_same_rank : 0;
}

/* Matches the process to the trainer with the best score, unless several have that score. */
static int match_trainer(struct mapper *mapper, struct import_mapping *mapping, bool by_pid)
{
    struct import_mapping match = *mapping;
    int best = 0, ties = 0;
    error_text what;

    TABLE_EACH(catalog_shard, shard, &mapper->catalog->by_trainer) {
        int score = match_score(mapper, shard, mapping->process, by_pid), result = 0;
        struct own_trace own;

        if (score && score >= best)
            result = scan_own_trace(mapper, shard, mapping->process, &own);
        if (result < 0)
            return result;
        if (!result)
            continue;
        ties = score == best ? ties + 1 : 0;
        best = score;
        match.shard = shard;
        match.own = own;
    }
    if (!best || ties)
        return 0;
    match.is_matched = true;
    *mapping = match;
    error_format(&what, "its pid %u was taken for pid %u on %s, by its rank and time",
                 match.process->trainer.pid, match.shard->trainer.pid, match.shard->trainer.host);
    if (!by_pid)
        note(mapper, NOTE_MATCHED_BY_RANK, mapping, &what);
    else if (!table_get(&mapper->matched_by_pid, &match.shard, sizeof(void *), sizeof(struct entry),
                        SIZE_MAX))
        return fail_memory(mapper->error);
    return 0;
}

/*
 * Processes in different containers may have the same pid and host name. One process records one
 * file at a time, so two files are from one process only if their times are disjoint or identical.
 */
static bool is_same_process(const struct imported_process *a, const struct imported_process *b)
{
    bool is_copy = a->start_ns == b->start_ns && a->end_ns == b->end_ns;

    return a->trainer.pid == b->trainer.pid && a->has_rank == b->has_rank &&
           !strcmp(a->trainer.host, b->trainer.host) &&
           (is_copy || a->end_ns < b->start_ns || b->end_ns < a->start_ns);
}

/* Returns 1 if the process now has this rank of this job. */
static int assign_rank(struct mapper *mapper, struct import_mapping *mapping, uint32_t job,
                       uint32_t rank)
{
    struct rankscope_trainer trainer = mapping->process->trainer;
    const uint32_t key[] = {job, rank};
    char name[64];

    if (job == BUFFER_COUNT(&mapper->world_sizes, uint32_t) &&
        !buffer_append(&mapper->world_sizes, &trainer.world_size, sizeof(uint32_t)))
        return fail_memory(mapper->error);
    if (((uint32_t *)mapper->world_sizes.data)[job] != trainer.world_size)
        return 0;
    struct assigned_rank *assigned =
        table_get(&mapper->assigned_ranks, key, sizeof(key), sizeof(*assigned), SIZE_MAX);
    if (!assigned)
        return fail_memory(mapper->error);
    if (assigned->process && !is_same_process(assigned->process, mapping->process))
        return 0;
    assigned->process = mapping->process;
    snprintf(name, sizeof(name), job ? "%s-%u" : "%s", mapping->import->importer->name, job + 1);
    trainer.job = name;
    trainer.rank = rank;
    trainer.host = *trainer.host ? trainer.host : "unknown";
    mapping->shard = catalog_shard_of(mapper->catalog, &trainer);
    return mapping->shard ? 1 : fail_memory(mapper->error);
}

/* A process with a rank joins the first job where the rank is free. Any other gets a free rank. */
static int add_as_new_trainer(struct mapper *mapper, struct import_mapping *mapping)
{
    const struct imported_process *process = mapping->process;
    uint32_t job = 0, rank = process->trainer.rank;
    error_text what;
    int result;

    while (!(result = assign_rank(mapper, mapping, job, rank))) {
        if (process->has_rank ||
            ((uint32_t *)mapper->world_sizes.data)[job] != process->trainer.world_size)
            job++;
        else
            rank++;
    }
    if (result < 0)
        return result;
    error_format(&what,
                 "no single trainer of the other traces has its pid %u or its rank at its time, so "
                 "it stands apart, in the job %s",
                 process->trainer.pid, mapping->shard->trainer.job);
    if (mapper->has_own_traces)
        note(mapper, NOTE_UNMATCHED, mapping, &what);
    error_format(&what, "it names no rank, so pid %u is shown as rank %u", process->trainer.pid,
                 rank);
    if (!process->has_rank)
        note(mapper, NOTE_NO_RANK, mapping, &what);
    error_format(&what,
                 "an earlier file has its rank or another world size, so it is in the job %s",
                 mapping->shard->trainer.job);
    if (job)
        note(mapper, NOTE_OTHER_JOB, mapping, &what);
    return 0;
}

static int64_t step_end_ns(const struct import_mapping *mapping, size_t step)
{
    return ((const int64_t *)mapping->process->step_ends.data)[step];
}

static size_t last_step(const struct import_mapping *mapping)
{
    return BUFFER_COUNT(&mapping->process->step_ends, int64_t) - 1;
}

static int by_job_and_first_step(const void *left, const void *right)
{
    const struct import_mapping *a = *(void *const *)left, *b = *(void *const *)right;

    return ORDER_BY(strcmp(a->shard->trainer.job, b->shard->trainer.job),
                    ORDER(a->shard->trainer.attempt, b->shard->trainer.attempt),
                    ORDER(step_end_ns(a, 0), step_end_ns(b, 0)));
}

/* The number of the reference's step that ends nearest to `ns`. One more step is extrapolated. */
static uint64_t nearest_step(const struct import_mapping *reference, int64_t ns)
{
    size_t last = last_step(reference);
    size_t after =
        buffer_count_below(&reference->process->step_ends, sizeof(int64_t), 0, (uint64_t)ns);
    int64_t after_ns = after <= last
                           ? step_end_ns(reference, after)
                           : 2 * step_end_ns(reference, last) - step_end_ns(reference, last - 1);
    bool before_is_nearer = after && ns - step_end_ns(reference, after - 1) < after_ns - ns;

    return reference->step_offset + after - before_is_nearer;
}

/* Each rank's file may begin at a different step, so inferred steps are renumbered by end time. */
static int align_steps(struct mapper *mapper)
{
    const struct import_mapping *reference = NULL;
    struct buffer inferred = {0};

    BUFFER_EACH(struct import_mapping, mapping, mapper->mappings) {
        if (BUFFER_COUNT(&mapping->process->step_ends, int64_t) < 2 || mapping->own.has_steps)
            continue;
        if (!buffer_append(&inferred, &mapping, sizeof(void *))) {
            buffer_free(&inferred);
            return fail_memory(mapper->error);
        }
    }
    buffer_sort(&inferred, sizeof(void *), by_job_and_first_step);
    BUFFER_EACH(struct import_mapping *, each, &inferred) {
        struct import_mapping *mapping = *each;

        if (reference && trainers_share_job(&reference->shard->trainer, &mapping->shard->trainer))
            mapping->step_offset = nearest_step(reference, step_end_ns(mapping, 0));
        else
            reference = mapping;
        if (step_end_ns(mapping, last_step(mapping)) > step_end_ns(reference, last_step(reference)))
            reference = mapping;
        if (each == inferred.data)
            import_note(mapping->import, "%s, and are matched across ranks by the clock",
                        mapping->import->importer->inferred_steps_note);
    }
    buffer_free(&inferred);
    return 0;
}

/* From the surest evidence to the weakest: our own export, a pid, a rank, and then no match. */
static int find_shards(struct mapper *mapper)
{
    int result = 0;

    BUFFER_EACH(struct import_mapping, mapping, mapper->mappings) {
        if (!mapping->process->is_own_export)
            continue;
        mapping->shard = catalog_shard_of(mapper->catalog, &mapping->process->trainer);
        if (!mapping->shard || !add_chunks(mapper->catalog, mapping))
            return fail_memory(mapper->error);
    }
    mapper->has_own_traces = table_count(&mapper->catalog->by_trainer);
    for (int by_pid = 1; by_pid >= 0; by_pid--)
        BUFFER_EACH(struct import_mapping, mapping, mapper->mappings)
            if (!result && !mapping->shard)
                result = match_trainer(mapper, mapping, by_pid);
    for (int has_rank = 1; has_rank >= 0; has_rank--)
        BUFFER_EACH(struct import_mapping, mapping, mapper->mappings)
            if (!result && !mapping->shard && mapping->process->has_rank == has_rank)
                result = add_as_new_trainer(mapper, mapping);
    return result;
}

int import_mappings_build(struct buffer *mappings, struct catalog *catalog, error_text *error)
{
    struct mapper mapper = {.catalog = catalog, .mappings = mappings, .error = error};

    BUFFER_EACH(const struct import, import, &catalog->imports)
        BUFFER_EACH(const struct imported_process, process, &import->processes) {
            const struct import_mapping mapping = {.import = import, .process = process};

            if (!buffer_append(mappings, &mapping, sizeof(mapping)))
                return fail_memory(error);
        }
    int result = find_shards(&mapper);
    if (!result)
        result = align_steps(&mapper);
    BUFFER_EACH(const struct import_mapping, mapping, mappings)
        if (!result && !mapping->process->is_own_export && !add_chunks(catalog, mapping))
            result = fail_memory(error);
    table_clear(&mapper.matched_by_pid);
    table_clear(&mapper.assigned_ranks);
    buffer_free(&mapper.world_sizes);
    return result;
}

bool import_mapping_apply(const struct import_mapping *mapping, struct rankscope_trainer *trainer,
                          activity_t *record)
{
    const struct own_trace *own = &mapping->own;
    uint32_t pid = mapping->process->trainer.pid;
    bool is_covered = record->end_ns <= own->covered_until_ns;

    if (mapping->process->is_own_export) {
        *trainer = mapping->process->trainer;
        return true;
    }
    *trainer = mapping->shard->trainer;
    trainer->scheduler_since_ns = is_covered ? own->scheduler_since_ns : 0;
    trainer->memory_since_ns = is_covered ? own->memory_since_ns : 0;
    if (activity_is_step(record)) {
        record->id += mapping->step_offset;
        if (own->has_steps)
            return false;
    }
    if (!mapping->is_matched)
        return true;
    /* Ranks' files may end at different collectives, so `seq` could make a rank seem behind. */
    record->seq = 0;
    record->tid = pid && record->tid == pid ? trainer->pid : record->tid;
    record->pid = pid && record->pid == pid ? trainer->pid : record->pid;
    if (record->kind == RANKSCOPE_MARKER &&
        !strcmp(record->domain, mapping->import->importer->name))
        return false;
    if (record->end_ns < own->first_ns || record->start_ns > own->last_ns)
        return true;
    if (is_host_collective(record))
        return !own->has_collectives;
    return !own->has_loader || !is_loader_wait(record);
}
