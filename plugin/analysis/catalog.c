/* The first pass over the files, which skips the records; and random access to chunks after it. */
#include "plugin/analysis/catalog.h"

#include "plugin/analysis/import_mapping.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* A job can have more files than a process descriptors. The rest are opened for each chunk. */
#define MAX_OPEN_FILES 16
#define CHUNKS_FOR_PROGRESS 64
/* Two traces that touch may differ by this much in their conversion to Unix time. */
#define MIN_HOLE_NS MS_NS

struct survey {
    struct catalog *catalog;
    const struct analysis_listener *listener;
    uint64_t done_bytes, total_bytes;
};

/* The key ends with the host and the job, which the shard's trainer then points to. */
struct catalog_shard *catalog_shard_of(struct catalog *catalog, const struct rankscope_trainer *who)
{
    const uint32_t numbers[] = {who->uid, who->attempt, who->rank, who->pid};
    struct buffer *key = &catalog->key;
    struct catalog_shard *shard;

    key->size = 0;
    if (!buffer_append(key, numbers, sizeof(numbers)) ||
        !buffer_append(key, who->host, strlen(who->host) + 1) ||
        !buffer_append(key, who->job, strlen(who->job)))
        return NULL;
    shard = table_get(&catalog->by_trainer, key->data, key->size, sizeof(*shard), SIZE_MAX);
    if (shard && !shard->trainer.host) {
        shard->trainer = *who;
        shard->trainer.host = (const char *)table_key(shard) + sizeof(numbers);
        shard->trainer.job = shard->trainer.host + strlen(who->host) + 1;
    }
    return shard;
}

/* A chunk whose head is damaged has no known owner, so each trainer around it may have lost it. */
static bool add_doubt(struct catalog_shard *shard, uint32_t trace, uint64_t damaged)
{
    size_t count = BUFFER_COUNT(&shard->places, struct chunk_place);
    bool is_new = damaged != shard->damaged_seen;
    struct chunk_place doubt;

    shard->damaged_seen = damaged;
    if (!is_new || !count)
        return true;
    doubt = ((struct chunk_place *)shard->places.data)[count - 1];
    doubt.size = 0;
    return doubt.trace != trace || !doubt.start_ns ||
           buffer_append(&shard->places, &doubt, sizeof(doubt));
}

static uint32_t last_trace(const struct catalog *catalog)
{
    return (uint32_t)BUFFER_COUNT(&catalog->paths, char *) - 1;
}

static bool add_chunk(struct survey *survey, const struct trace_reader *reader,
                      const struct chunk *chunk)
{
    struct catalog_shard *shard = catalog_shard_of(survey->catalog, &chunk->trainer);
    const struct chunk_place place = {
        .start_ns = chunk->start_ns,
        .offset = reader->offset - reader->chunk_size,
        .size = (uint32_t)reader->chunk_size,
        .trace = last_trace(survey->catalog),
    };

    survey->catalog->chunk_bytes += place.size;
    return shard && add_doubt(shard, place.trace, reader->damaged) &&
           buffer_append(&shard->places, &place, sizeof(place));
}

/* The trace is cut if one of them has trainers in it. False when out of memory. */
static bool take_missing_hosts(struct survey *survey, const struct buffer *names)
{
    const struct analysis_listener *listener = survey->listener;
    struct table hosts = {0};
    bool ok = true;

    for (size_t at = 0; at < names->size;) {
        const char *host = (const char *)names->data + at;

        if (listener->missing_host)
            listener->missing_host(listener->context, host);
        ok &= table_get(&hosts, host, strlen(host), sizeof(struct entry), SIZE_MAX) != NULL;
        at += strlen(host) + 1;
    }
    if (names->size)
        TABLE_EACH(catalog_shard, shard, &survey->catalog->by_trainer)
            if (table_find(&hosts, shard->trainer.host, strlen(shard->trainer.host)))
                survey->catalog->is_cut = true;
    table_clear(&hosts);
    return ok;
}

static bool add_trace(struct catalog *catalog, const char *path)
{
    size_t before = BUFFER_COUNT(&catalog->paths, char *);
    int *fd = before < MAX_OPEN_FILES ? buffer_grow(&catalog->fds, sizeof(*fd)) : NULL;

    if (fd)
        *fd = open(path, O_RDONLY | O_CLOEXEC);
    return (fd || before >= MAX_OPEN_FILES) && buffer_append(&catalog->paths, &path, sizeof(path));
}

static int survey_file(struct survey *survey, const char *path, error_text *error)
{
    const struct analysis_listener *listener = survey->listener;
    struct catalog *catalog = survey->catalog;
    uint64_t ends = UINT64_MAX, count = 0;
    struct trace_reader reader;
    struct chunk chunk;
    int result = trace_reader_open(&reader, path, error);

    while (!result && (result = trace_reader_next(&reader, true, &chunk, error)) > 0) {
        bool added =
            (ends == reader.ends || add_trace(catalog, path)) && add_chunk(survey, &reader, &chunk);

        ends = reader.ends;
        result = added ? 0 : fail_memory(error);
        if (listener->progress && count++ % CHUNKS_FOR_PROGRESS == 0)
            listener->progress(listener->context, "indexing", survey->done_bytes + reader.offset,
                               survey->total_bytes);
    }
    if (reader.damaged && ends != UINT64_MAX)
        TABLE_EACH(catalog_shard, shard, &catalog->by_trainer)
            if (!result && !add_doubt(shard, last_trace(catalog), reader.damaged))
                result = fail_memory(error);
    if (!result && listener->note)
        trace_reader_report(&reader, listener->note, listener->context);
    if (!result && !take_missing_hosts(survey, &reader.missing_hosts))
        result = fail_memory(error);
    catalog->is_cut |= !reader.complete || reader.damaged;
    survey->done_bytes += reader.size;
    trace_reader_close(&reader);
    return result;
}

static void pass_note(void *context, const char *text)
{
    const struct analysis_listener *listener = ((const struct survey *)context)->listener;

    if (listener->note)
        listener->note(listener->context, text);
}

static void pass_progress(void *context, uint64_t done_bytes)
{
    const struct survey *survey = context;
    const struct analysis_listener *listener = survey->listener;

    if (listener->progress)
        listener->progress(listener->context, "converting", survey->done_bytes + done_bytes,
                           survey->total_bytes);
}

static int survey_kineto(struct survey *survey, const char *path, error_text *error)
{
    const struct kineto_options options = {
        .path = path, .note = pass_note, .progress = pass_progress, .context = survey};
    int result = overlays_add(survey->catalog, &options, error);
    struct stat status;

    survey->done_bytes += stat(path, &status) ? 0 : (uint64_t)status.st_size;
    return result;
}

bool trainers_share_job(const struct rankscope_trainer *a, const struct rankscope_trainer *b)
{
    return a->attempt == b->attempt && !strcmp(a->job, b->job);
}

static int by_job_and_rank(const void *left, const void *right)
{
    const struct rankscope_trainer *a = &(*(struct catalog_shard *const *)left)->trainer,
                                   *b = &(*(struct catalog_shard *const *)right)->trainer;
    const int orders[] = {
        strcmp(a->job, b->job),   ORDER(a->attempt, b->attempt), ORDER(a->rank, b->rank),
        strcmp(a->host, b->host), ORDER(a->uid, b->uid),         ORDER(a->pid, b->pid),
    };

    for (size_t i = 0; i < COUNT_OF(orders); i++)
        if (orders[i])
            return orders[i];
    return 0;
}

/* Each node counts restarts by itself, so attempts of one size that share no rank are one job. */
static bool attempts_are_one_job(struct catalog_shard *const *shards, size_t count)
{
    uint32_t world_size = shards[0]->trainer.world_size;
    struct table ranks = {0};
    bool is_one = world_size != 0;

    for (size_t i = 0; i < count && is_one; i++) {
        const struct rankscope_trainer *trainer = &shards[i]->trainer;
        const uint32_t *rank = &trainer->rank;

        if (i && *rank == shards[i - 1]->trainer.rank &&
            trainers_share_job(trainer, &shards[i - 1]->trainer))
            continue;
        if (trainer->world_size != world_size || table_find(&ranks, rank, sizeof(*rank)))
            is_one = false;
        else
            is_one = table_add(&ranks, rank, sizeof(*rank), sizeof(struct entry)) != NULL;
    }
    table_clear(&ranks);
    return is_one;
}

static size_t count_jobs(struct catalog_shard *const *shards, size_t count)
{
    size_t jobs = 0;

    for (size_t first = 0, end; first < count; first = end) {
        const char *name = shards[first]->trainer.job;
        size_t attempts = 1;

        for (end = first + 1; end < count && !strcmp(shards[end]->trainer.job, name); end++)
            attempts += shards[end]->trainer.attempt != shards[end - 1]->trainer.attempt;
        jobs += attempts_are_one_job(shards + first, end - first) ? 1 : attempts;
    }
    return jobs;
}

static int sort_shards(struct catalog *catalog, error_text *error)
{
    struct catalog_shard **shards = calloc(table_count(&catalog->by_trainer) + 1, sizeof(void *));

    if (!shards)
        return fail_memory(error);
    catalog->shards = shards;
    TABLE_EACH(catalog_shard, shard, &catalog->by_trainer)
        shards[catalog->shard_count++] = shard;
    qsort(shards, catalog->shard_count, sizeof(void *), by_job_and_rank);
    catalog->job_count = count_jobs(shards, catalog->shard_count);
    return 0;
}

/* The time in which one trace followed one trainer. */
struct window {
    int64_t from_ns, to_ns;
};

static int by_start(const void *left, const void *right)
{
    return ORDER(((const struct window *)left)->from_ns, ((const struct window *)right)->from_ns);
}

/* A trace's last chunk has the spans that were open at its end. False if it cannot be read. */
static bool read_window(const struct catalog *catalog, const struct chunk_place *last,
                        struct window *window)
{
    struct record_head head;
    struct arena arena;
    struct chunk chunk = {0};
    bool is_read;

    arena_init(&arena, CHUNK_ARENA_BYTES);
    is_read = !catalog_load(catalog, last, &chunk, &arena, NULL);
    if (is_read) {
        window->from_ns = chunk.trainer.scheduler_since_ns;
        for (size_t i = 0; i < chunk_count(&chunk); i++)
            if (chunk_record_head(&chunk, i, &head))
                window->to_ns = MAX(window->to_ns, head.end_ns);
    }
    arena_release(&arena);
    return is_read;
}

static bool find_windows(const struct catalog *catalog, const struct catalog_shard *shard,
                         struct buffer *windows)
{
    const struct chunk_place *places = shard->places.data;
    size_t count = BUFFER_COUNT(&shard->places, struct chunk_place);

    if (!count || places[0].trace == places[count - 1].trace)
        return true;
    for (size_t first = 0, end = 0; first < count; first = end) {
        struct window window = {0};

        while (end < count && places[end].trace == places[first].trace)
            end++;
        if (overlay_of(catalog, places[first].trace))
            continue;
        /* The very last may be empty. */
        for (size_t i = end; i > first && !window.to_ns; i--)
            if (!read_window(catalog, &places[i - 1], &window))
                break;
        /* Without kernel events it does not say, and its earliest record must do. */
        if (!window.from_ns) {
            window.from_ns = INT64_MAX;
            for (size_t i = first; i < end; i++)
                window.from_ns = MIN(window.from_ns, places[i].start_ns);
        }
        if (window.to_ns && !buffer_append(windows, &window, sizeof(window)))
            return false;
    }
    return true;
}

static int report_holes(const struct catalog *catalog, const struct analysis_listener *listener,
                        error_text *error)
{
    struct buffer windows = {0};
    bool ok = true;

    for (size_t i = 0; ok && i < catalog->shard_count; i++) {
        int64_t seen_until_ns = 0;

        windows.size = 0;
        ok = find_windows(catalog, catalog->shards[i], &windows);
        if (windows.size)
            qsort(windows.data, BUFFER_COUNT(&windows, struct window), sizeof(struct window),
                  by_start);
        BUFFER_EACH(const struct window, window, &windows) {
            if (seen_until_ns && window->from_ns - seen_until_ns > MIN_HOLE_NS)
                listener->hole(listener->context, &catalog->shards[i]->trainer, seen_until_ns,
                               window->from_ns);
            seen_until_ns = MAX(seen_until_ns, window->to_ns);
        }
    }
    buffer_free(&windows);
    return ok ? 0 : fail_memory(error);
}

int catalog_read(struct catalog *catalog, const char *const *paths, size_t path_count,
                 const struct analysis_listener *listener, error_text *error)
{
    struct survey survey = {.catalog = catalog, .listener = listener};
    struct buffer kineto_paths = {0};
    int result = 0;

    *catalog = (struct catalog){0};
    for (size_t i = 0; i < path_count; i++) {
        struct stat status;

        if (stat(paths[i], &status))
            return fail_errno(error, "cannot open %s", paths[i]);
        if (!S_ISREG(status.st_mode))
            return fail(error, -ESPIPE, "%s is not a regular file; %s", paths[i],
                        S_ISDIR(status.st_mode) ? "name the traces in it" : "save the trace first");
        survey.total_bytes += (uint64_t)status.st_size;
    }
    for (size_t i = 0; !result && i < path_count; i++)
        if (!kineto_recognizes(paths[i]))
            result = survey_file(&survey, paths[i], error);
        else if (!buffer_append(&kineto_paths, &paths[i], sizeof(paths[i])))
            result = fail_memory(error);
    BUFFER_EACH(const char *, path, &kineto_paths)
        result = result ? result : survey_kineto(&survey, *path, error);
    buffer_free(&kineto_paths);
    if (!result)
        result = overlays_place(catalog, listener, error);
    if (!result)
        result = sort_shards(catalog, error);
    if (!result && listener->hole)
        result = report_holes(catalog, listener, error);
    return result;
}

void catalog_free(struct catalog *catalog)
{
    TABLE_EACH(catalog_shard, shard, &catalog->by_trainer)
        buffer_free(&shard->places);
    table_clear(&catalog->by_trainer);
    BUFFER_EACH(const int, fd, &catalog->fds)
        if (*fd >= 0)
            close(*fd);
    buffer_free(&catalog->fds);
    buffer_free(&catalog->paths);
    buffer_free(&catalog->key);
    overlays_free(catalog);
    free(catalog->shards);
}

static int kept_fd(const struct catalog *catalog, uint32_t trace)
{
    if (overlay_of(catalog, trace))
        return fileno(catalog->converted);
    return trace < BUFFER_COUNT(&catalog->fds, int) ? ((const int *)catalog->fds.data)[trace] : -1;
}

int catalog_load(const struct catalog *catalog, const struct chunk_place *place,
                 struct chunk *chunk, struct arena *arena, error_text *error)
{
    const char *path = ((const char *const *)catalog->paths.data)[place->trace];
    void *bytes = place->size ? malloc(place->size) : NULL;
    ssize_t got;
    int kept = kept_fd(catalog, place->trace), fd, result;

    if (!bytes)
        return place->size ? fail_memory(error) : -EBADMSG;
    fd = kept >= 0 ? kept : open(path, O_RDONLY | O_CLOEXEC);
    got = fd < 0 ? -1 : pread(fd, bytes, place->size, (off_t)place->offset);
    if (got < 0)
        result = fail_errno(error, "cannot read %s", path);
    else if (got == place->size && chunk_unpack(chunk, arena, bytes, place->size))
        result = -EBADMSG;
    else if (got != place->size || chunk->start_ns != place->start_ns)
        result = fail(error, -ESTALE, "%s changed while it was read; try again", path);
    else
        result = 0;
    if (fd != kept)
        close(fd);
    free(bytes);
    return result;
}
