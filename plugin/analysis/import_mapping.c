/* Joins Kineto's processes to our own trainers, and makes jobs of the rest. */
#include "plugin/analysis/import_mapping.h"

#include "plugin/analysis/stream.h"
#include "proto/util/temp_streams.h"

#define MAX_NOTES_OF_A_SORT 4

enum note_sort {
    NOTE_JOINED_BY_RANK,
    NOTE_NOT_JOINED,
    NOTE_NO_RANK,
    NOTE_OTHER_JOB,
    NOTE_COUNTED_STEPS,
    NOTE_SORT_COUNT,
};

struct placer {
    struct catalog *catalog;
    const struct analysis_listener *listener;
    error_text *error;
    size_t notes[NOTE_SORT_COUNT];
    bool has_own;
    struct table seats;
    struct buffer world_sizes; /* of uint32_t, for each job that we make */
};

struct seat {
    struct entry entry; /* by job and rank */
    const struct overlay *overlay;
};

static void note(struct placer *placer, enum note_sort sort, const struct overlay *overlay,
                 const error_text *what)
{
    size_t before = placer->notes[sort]++;
    error_text line;

    error_format(&line, "%s: %s%s", overlay->path, what->text,
                 before == MAX_NOTES_OF_A_SORT ? " (further such files are not listed)" : "");
    if (placer->listener->note && before <= MAX_NOTES_OF_A_SORT)
        placer->listener->note(placer->listener->context, line.text);
}

static int open_converted(struct catalog *catalog, error_text *error)
{
    struct temp_streams temp_streams;
    int result = temp_streams_open(&temp_streams, error);

    catalog->converted = result ? NULL : fdopen(temp_streams.fd, "w+");
    if (catalog->converted)
        return 0;
    temp_streams_close(&temp_streams);
    return result ? result : fail_memory(error);
}

int overlays_add(struct catalog *catalog, const struct kineto_options *options, error_text *error)
{
    struct kineto_options own = *options;
    struct kineto_file *file;
    int result = catalog->converted ? 0 : open_converted(catalog, error);

    if (result)
        return result;
    file = buffer_grow(&catalog->kineto_files, sizeof(*file));
    if (!file)
        return fail_memory(error);
    own.out = catalog->converted;
    result = kineto_convert(file, &own, error);
    if (result)
        return result;
    if (fflush(own.out) || ferror(own.out))
        return fail_errno(error, "cannot convert %s in a temporary file; set TMPDIR", own.path);
    catalog->is_cut |= file->is_cut;
    BUFFER_EACH(struct kineto_process, process, &file->processes) {
        const struct overlay overlay = {.path = own.path, .process = process};

        if (!buffer_append(&catalog->paths, &own.path, sizeof(own.path)) ||
            !buffer_append(&catalog->overlays, &overlay, sizeof(overlay)))
            return fail_memory(error);
    }
    return 0;
}

void overlays_free(struct catalog *catalog)
{
    BUFFER_EACH(struct kineto_file, file, &catalog->kineto_files)
        kineto_file_free(file);
    buffer_free(&catalog->kineto_files);
    buffer_free(&catalog->overlays);
    if (catalog->converted)
        fclose(catalog->converted);
}

static bool add_places(struct catalog *catalog, const struct overlay *overlay)
{
    size_t after = BUFFER_COUNT(&catalog->overlays, struct overlay) -
                   (size_t)(overlay - (const struct overlay *)catalog->overlays.data);

    BUFFER_EACH(const struct kineto_chunk, chunk, &overlay->process->chunks) {
        const struct chunk_place place = {
            chunk->start_ns, chunk->offset, (uint32_t)chunk->size,
            (uint32_t)(BUFFER_COUNT(&catalog->paths, char *) - after)};

        catalog->chunk_bytes += place.size;
        if (!buffer_append(&overlay->shard->places, &place, sizeof(place)))
            return false;
    }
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

/* Returns 1 if the trainer has records in the process's window. */
static int read_own(struct placer *placer, const struct catalog_shard *shard,
                    const struct kineto_process *process, struct own_trace *own)
{
    struct stream *stream = stream_new(placer->catalog, shard, NULL);
    struct stream_record next;
    const activity_t *record = &next.activity;
    bool overlaps = false;
    int result;

    if (!stream)
        return fail_memory(placer->error);
    *own = (struct own_trace){.first_ns = MAX_TIME_NS};
    while ((result = stream_next(stream, &next, placer->error)) > 0) {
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
    return result ? result : overlaps && own->first_ns <= process->end_ns;
}

/* 0 if it cannot be this trainer. In a container, the pid and the host's name may both differ. */
static int likeness(const struct catalog_shard *shard, const struct kineto_process *process,
                    bool by_pid)
{
    const struct rankscope_trainer *ours = &shard->trainer, *its = &process->trainer;
    bool is_same_host = !strcmp(ours->host, its->host);
    bool is_same_rank = process->has_rank && ours->rank == its->rank;
    bool is_same_size = ours->world_size && ours->world_size == its->world_size;
    bool may_be =
        by_pid ? ours->pid == its->pid && (is_same_host || !*its->host || is_same_rank)
               : is_same_rank && !shard->is_joined_by_pid &&
                     (is_same_size || (is_same_host && !(ours->world_size && its->world_size)));

    return may_be ? 1 + 2 * is_same_host + is_same_rank : 0;
}

static int join(struct placer *placer, struct overlay *overlay, bool by_pid)
{
    int best = 0, ties = 0;
    error_text what;

    TABLE_EACH(catalog_shard, shard, &placer->catalog->by_trainer) {
        int score = likeness(shard, overlay->process, by_pid);
        struct own_trace own;
        int result = score && score >= best ? read_own(placer, shard, overlay->process, &own) : 0;

        if (result < 0)
            return result;
        if (!result)
            continue;
        ties = score == best ? ties + 1 : 0;
        best = score;
        overlay->shard = shard;
        overlay->own = own;
    }
    if (!best || ties) {
        overlay->shard = NULL;
        overlay->own = (struct own_trace){0};
        return 0;
    }
    overlay->is_joined = true;
    overlay->shard->is_joined_by_pid |= by_pid;
    error_format(&what, "its pid %u was taken for pid %u on %s, by its rank and time",
                 overlay->process->trainer.pid, overlay->shard->trainer.pid,
                 overlay->shard->trainer.host);
    if (!by_pid)
        note(placer, NOTE_JOINED_BY_RANK, overlay, &what);
    return 0;
}

/* A process has one window at a time, but in containers many have the same pid. */
static bool is_same_process(const struct kineto_process *a, const struct kineto_process *b)
{
    bool is_copy = a->start_ns == b->start_ns && a->end_ns == b->end_ns;

    return a->trainer.pid == b->trainer.pid && a->has_rank == b->has_rank &&
           !strcmp(a->trainer.host, b->trainer.host) &&
           (is_copy || a->end_ns < b->start_ns || b->end_ns < a->start_ns);
}

/* Returns 1 if the process now has this rank of this job. */
static int take_seat(struct placer *placer, struct overlay *overlay, uint32_t job, uint32_t rank)
{
    struct rankscope_trainer trainer = overlay->process->trainer;
    const uint32_t key[] = {job, rank};
    struct seat *seat;
    char name[32];

    if (job == BUFFER_COUNT(&placer->world_sizes, uint32_t) &&
        !buffer_append(&placer->world_sizes, &trainer.world_size, sizeof(uint32_t)))
        return fail_memory(placer->error);
    if (((uint32_t *)placer->world_sizes.data)[job] != trainer.world_size)
        return 0;
    seat = table_get(&placer->seats, key, sizeof(key), sizeof(*seat), SIZE_MAX);
    if (seat && seat->overlay && !is_same_process(seat->overlay->process, overlay->process))
        return 0;
    snprintf(name, sizeof(name), job ? "kineto-%u" : "kineto", job + 1);
    trainer.job = name;
    trainer.rank = rank;
    trainer.host = *trainer.host ? trainer.host : "unknown";
    overlay->shard = seat ? catalog_shard_of(placer->catalog, &trainer) : NULL;
    if (!overlay->shard)
        return fail_memory(placer->error);
    seat->overlay = overlay;
    return 1;
}

/* With a rank, it goes to the first job that has that one free. Without, it gets a free one. */
static int seat_alone(struct placer *placer, struct overlay *overlay)
{
    const struct kineto_process *process = overlay->process;
    uint32_t job = 0, rank = process->trainer.rank;
    error_text what;
    int result;

    while (!(result = take_seat(placer, overlay, job, rank))) {
        if (process->has_rank ||
            ((uint32_t *)placer->world_sizes.data)[job] != process->trainer.world_size)
            job++;
        else
            rank++;
    }
    if (result < 0)
        return result;
    error_format(&what,
                 "no single trainer of the other traces has its pid %u or its rank at its time, so "
                 "it stands apart, in the job %s",
                 process->trainer.pid, overlay->shard->trainer.job);
    if (placer->has_own)
        note(placer, NOTE_NOT_JOINED, overlay, &what);
    error_format(&what, "it names no rank, so pid %u is shown as rank %u", process->trainer.pid,
                 rank);
    if (!process->has_rank)
        note(placer, NOTE_NO_RANK, overlay, &what);
    error_format(&what,
                 "an earlier file has its rank or another world size, so it is in the job %s",
                 overlay->shard->trainer.job);
    if (job)
        note(placer, NOTE_OTHER_JOB, overlay, &what);
    return 0;
}

static int64_t step_end_ns(const struct overlay *overlay, size_t step)
{
    return ((const int64_t *)overlay->process->step_ends.data)[step];
}

static size_t last_step(const struct overlay *overlay)
{
    return BUFFER_COUNT(&overlay->process->step_ends, int64_t) - 1;
}

static int by_job_and_first_step(const void *left, const void *right)
{
    const struct overlay *a = *(struct overlay *const *)left, *b = *(struct overlay *const *)right;
    int order = strcmp(a->shard->trainer.job, b->shard->trainer.job);

    order = order ? order : ORDER(a->shard->trainer.attempt, b->shard->trainer.attempt);
    return order ? order : ORDER(step_end_ns(a, 0), step_end_ns(b, 0));
}

/* The number of the step of `guide` that ends nearest to `ns`, or one past its window. */
static uint64_t nearest_step(const struct overlay *guide, int64_t ns)
{
    size_t last = last_step(guide);
    size_t after = buffer_count_below(&guide->process->step_ends, sizeof(int64_t), 0, (uint64_t)ns);
    int64_t after_ns = after <= last ? step_end_ns(guide, after)
                                     : 2 * step_end_ns(guide, last) - step_end_ns(guide, last - 1);
    bool before_is_nearer = after && ns - step_end_ns(guide, after - 1) < after_ns - ns;

    return guide->step_offset + after - before_is_nearer;
}

/* Windows open in different steps, so steps that we counted get one number where they end together.
 */
static int number_steps(struct placer *placer)
{
    const struct overlay *guide = NULL;
    struct buffer counted = {0};

    BUFFER_EACH(struct overlay, overlay, &placer->catalog->overlays)
        if (overlay->process->step_ends.size > sizeof(int64_t) && !overlay->own.has_steps &&
            !buffer_append(&counted, &overlay, sizeof(void *))) {
            buffer_free(&counted);
            return fail_memory(placer->error);
        }
    if (counted.size)
        qsort(counted.data, BUFFER_COUNT(&counted, void *), sizeof(void *), by_job_and_first_step);
    BUFFER_EACH(struct overlay *, each, &counted) {
        struct overlay *overlay = *each;

        if (guide && trainers_share_job(&guide->shard->trainer, &overlay->shard->trainer))
            overlay->step_offset = nearest_step(guide, step_end_ns(overlay, 0));
        else
            guide = overlay;
        if (step_end_ns(overlay, last_step(overlay)) > step_end_ns(guide, last_step(guide)))
            guide = overlay;
        if (!placer->notes[NOTE_COUNTED_STEPS])
            note(placer, NOTE_COUNTED_STEPS, overlay,
                 &(error_text){"with no ProfilerStep, steps end with the optimizers, and are "
                               "matched across ranks by the clock"});
    }
    buffer_free(&counted);
    return 0;
}

static int find_shards(struct placer *placer)
{
    struct buffer *overlays = &placer->catalog->overlays;
    int result = 0;

    BUFFER_EACH(struct overlay, overlay, overlays)
        if (overlay->process->is_ours &&
            (!(overlay->shard = catalog_shard_of(placer->catalog, &overlay->process->trainer)) ||
             !add_places(placer->catalog, overlay)))
            return fail_memory(placer->error);
    placer->has_own = table_count(&placer->catalog->by_trainer);
    for (int by_pid = 1; by_pid >= 0; by_pid--)
        BUFFER_EACH(struct overlay, overlay, overlays)
            if (!result && !overlay->shard)
                result = join(placer, overlay, by_pid);
    for (int has_rank = 1; has_rank >= 0; has_rank--)
        BUFFER_EACH(struct overlay, overlay, overlays)
            if (!result && !overlay->shard && overlay->process->has_rank == has_rank)
                result = seat_alone(placer, overlay);
    return result;
}

int overlays_place(struct catalog *catalog, const struct analysis_listener *listener,
                   error_text *error)
{
    struct placer placer = {.catalog = catalog, .listener = listener, .error = error};
    int result = find_shards(&placer);

    if (!result)
        result = number_steps(&placer);
    BUFFER_EACH(struct overlay, overlay, &catalog->overlays)
        if (!result && !overlay->process->is_ours && !add_places(catalog, overlay))
            result = fail_memory(error);
    table_clear(&placer.seats);
    buffer_free(&placer.world_sizes);
    return result;
}

bool overlay_apply(const struct overlay *overlay, struct rankscope_trainer *trainer,
                   activity_t *record)
{
    const struct own_trace *own = &overlay->own;
    uint32_t pid = overlay->process->trainer.pid;
    bool is_covered = record->end_ns <= own->covered_until_ns;

    if (overlay->process->is_ours) {
        *trainer = overlay->process->trainer;
        return true;
    }
    *trainer = overlay->shard->trainer;
    trainer->scheduler_since_ns = is_covered ? own->scheduler_since_ns : 0;
    trainer->memory_since_ns = is_covered ? own->memory_since_ns : 0;
    if (activity_is_step(record)) {
        record->id += overlay->step_offset;
        if (own->has_steps)
            return false;
    }
    if (!overlay->is_joined)
        return true;
    /* Its numbers stop where each rank's window does, and would show one as behind another. */
    record->seq = 0;
    record->tid = pid && record->tid == pid ? trainer->pid : record->tid;
    record->pid = pid && record->pid == pid ? trainer->pid : record->pid;
    if (record->kind == RANKSCOPE_MARKER && !strcmp(record->domain, DOMAIN_KINETO))
        return false;
    return record->end_ns < own->first_ns || record->start_ns > own->last_ns ||
           !((own->has_collectives && is_host_collective(record)) ||
             (own->has_loader && is_loader_wait(record)));
}
