/* Indexes the files in a first pass that skips the records, and then loads chunks on demand. */
#include "plugin/analysis/catalog.h"

#include "plugin/analysis/import_mapping.h"
#include "plugin/import/importer.h"
#include "proto/util/temp_streams.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* A job may have more files than RLIMIT_NOFILE. Files past this count are opened for each chunk. */
#define MAX_OPEN_FILES 16
#define CHUNKS_PER_PROGRESS 64
/* A shorter hole between two traces may be only an error in converting their times to Unix time. */
#define MIN_HOLE_NS MS_NS

struct indexer {
    struct catalog *catalog;
    const struct analysis_listener *listener;
    uint64_t done_bytes, total_bytes;
    bool has_rows; /* the current file does */
};

/* The table's key ends with the host and job names, so the shard's trainer borrows them from it. */
struct catalog_shard *catalog_shard_of(struct catalog *catalog,
                                       const struct rankscope_trainer *trainer)
{
    const uint32_t numbers[] = {trainer->uid, trainer->attempt, trainer->rank, trainer->pid};
    struct buffer *key = &catalog->key;

    key->size = 0;
    if (!buffer_append(key, numbers, sizeof(numbers)) ||
        !buffer_append(key, trainer->host, strlen(trainer->host) + 1) ||
        !buffer_append(key, trainer->job, strlen(trainer->job)))
        return NULL;
    struct catalog_shard *shard =
        table_get(&catalog->by_trainer, key->data, key->size, sizeof(*shard), SIZE_MAX);
    if (shard && !shard->trainer.host) {
        shard->trainer = *trainer;
        shard->trainer.host = (const char *)table_key(shard) + sizeof(numbers);
        shard->trainer.job = shard->trainer.host + strlen(trainer->host) + 1;
    }
    return shard;
}

bool catalog_add_trace(struct catalog *catalog, const char *path,
                       const struct import_mapping *mapping)
{
    struct catalog_trace *trace = buffer_grow(&catalog->traces, sizeof(*trace));

    if (!trace)
        return false;
    *trace = (struct catalog_trace){path, -1, mapping};
    if (mapping)
        trace->fd = fileno(catalog->imported_chunks);
    else if (BUFFER_COUNT(&catalog->traces, struct catalog_trace) <= MAX_OPEN_FILES)
        trace->fd = open(path, O_RDONLY | O_CLOEXEC);
    return true;
}

static uint32_t last_trace(const struct catalog *catalog)
{
    return (uint32_t)BUFFER_COUNT(&catalog->traces, struct catalog_trace) - 1;
}

bool catalog_add_chunk(struct catalog *catalog, struct catalog_shard *shard, int64_t start_ns,
                       uint64_t offset, size_t size)
{
    const struct chunk_place place = {start_ns, offset, (uint32_t)size, last_trace(catalog)};
    const struct chunk_place *first = shard->places.data;

    if (shard->places.size && first->trace != place.trace)
        shard->may_repeat = catalog->may_repeat = true;
    if (start_ns && (!catalog->start_ns || start_ns < catalog->start_ns))
        catalog->start_ns = start_ns;
    catalog->chunk_bytes += place.size;
    return buffer_append(&shard->places, &place, sizeof(place));
}

/*
 * A chunk with a damaged head names no trainer, so a loss is noted for each trainer that has an
 * earlier chunk in the same trace. `damaged` is the reader's count of such chunks so far.
 */
static bool add_possible_loss(struct catalog_shard *shard, uint32_t trace, uint64_t damaged)
{
    size_t count = BUFFER_COUNT(&shard->places, struct chunk_place);
    bool is_new = damaged != shard->damaged_seen;

    shard->damaged_seen = damaged;
    if (!is_new || !count)
        return true;
    struct chunk_place loss = ((struct chunk_place *)shard->places.data)[count - 1];
    if (loss.trace != trace || !loss.start_ns)
        return true;
    loss.size = 0;
    return buffer_append(&shard->places, &loss, sizeof(loss));
}

static bool index_chunk(struct catalog *catalog, const struct trace_reader *reader,
                        const struct chunk *chunk)
{
    struct catalog_shard *shard = catalog_shard_of(catalog, &chunk->trainer);

    if (!shard || !add_possible_loss(shard, last_trace(catalog), reader->damaged))
        return false;
    return catalog_add_chunk(catalog, shard, chunk->start_ns, reader->offset - reader->chunk_size,
                             reader->chunk_size);
}

/* Sets is_cut if one of these hosts has a trainer in the catalog. False when out of memory. */
static bool report_missing_hosts(struct indexer *indexer, const struct buffer *names)
{
    const struct analysis_listener *listener = indexer->listener;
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
        TABLE_EACH(catalog_shard, shard, &indexer->catalog->by_trainer)
            if (table_find(&hosts, shard->trainer.host, strlen(shard->trainer.host)))
                indexer->catalog->is_cut = true;
    table_clear(&hosts);
    return ok;
}

static bool on_rank_steps(void *context, const void *data, size_t size)
{
    struct indexer *indexer = context;
    const struct analysis_listener *listener = indexer->listener;
    const struct rankscope_trainer *trainer = listener->rank_steps(listener->context, data, size);
    struct catalog_shard *shard = trainer ? catalog_shard_of(indexer->catalog, trainer) : NULL;

    if (shard)
        shard->has_rows = indexer->has_rows = true;
    return shard;
}

/* Drops the chunks, from `first_trace` on, of the trainers whose rows stand for them. */
static void drop_chunks_with_rows(struct catalog *catalog, size_t first_trace)
{
    TABLE_EACH(catalog_shard, shard, &catalog->by_trainer) {
        const struct chunk_place *last;

        if (!shard->has_rows)
            continue;
        shard->has_rows = false;
        while ((last = BUFFER_LAST(&shard->places, const struct chunk_place)) &&
               last->trace >= first_trace) {
            catalog->chunk_bytes -= last->size;
            shard->places.size -= sizeof(*last);
        }
        if (!last) {
            buffer_free(&shard->places);
            table_remove(&catalog->by_trainer, shard);
        }
    }
}

static int index_file(struct indexer *indexer, const char *path, error_text *error)
{
    const struct analysis_listener *listener = indexer->listener;
    struct catalog *catalog = indexer->catalog;
    uint64_t ends = UINT64_MAX, count = 0;
    struct trace_reader reader;
    struct chunk chunk;
    size_t first_trace = BUFFER_COUNT(&catalog->traces, struct catalog_trace);
    int result = trace_reader_open(&reader, path, error);

    reader.on_rank_steps = listener->rank_steps ? on_rank_steps : NULL;
    reader.context = indexer;
    indexer->has_rows = false;
    while (!result && (result = trace_reader_next(&reader, true, &chunk, error)) > 0) {
        bool has_trace = ends == reader.ends || catalog_add_trace(catalog, path, NULL);

        ends = reader.ends;
        result = has_trace && index_chunk(catalog, &reader, &chunk) ? 0 : fail_memory(error);
        if (listener->progress && count++ % CHUNKS_PER_PROGRESS == 0)
            listener->progress(listener->context, "indexing", indexer->done_bytes + reader.offset,
                               indexer->total_bytes);
    }
    if (reader.damaged && ends != UINT64_MAX)
        TABLE_EACH(catalog_shard, shard, &catalog->by_trainer)
            if (!result && !add_possible_loss(shard, last_trace(catalog), reader.damaged))
                result = fail_memory(error);
    if (!result && listener->note)
        trace_reader_report(&reader, listener->note, listener->context);
    if (!result && !report_missing_hosts(indexer, &reader.missing_hosts))
        result = fail_memory(error);
    if (indexer->has_rows)
        drop_chunks_with_rows(catalog, first_trace);
    catalog->is_cut |= !reader.complete || reader.damaged;
    indexer->done_bytes += reader.size;
    trace_reader_close(&reader);
    return result;
}

static int run_imports(struct indexer *indexer, error_text *error)
{
    struct catalog *catalog = indexer->catalog;
    struct temp_streams file;

    if (!catalog->imports.size)
        return 0;
    int result = temp_streams_open(&file, error);
    if (result)
        return result;
    catalog->imported_chunks = fdopen(file.fd, "w+");
    if (!catalog->imported_chunks) {
        temp_streams_close(&file);
        return fail_memory(error);
    }
    BUFFER_EACH(struct import, import, &catalog->imports) {
        struct stat status;

        import->out = catalog->imported_chunks;
        import->note = indexer->listener->note;
        import->progress = indexer->listener->progress;
        import->context = indexer->listener->context;
        import->done_bytes = indexer->done_bytes;
        import->total_bytes = indexer->total_bytes;
        result = import_run(import, error);
        if (result)
            return result;
        catalog->is_cut |= import->is_cut;
        indexer->done_bytes += stat(import->path, &status) ? 0 : (uint64_t)status.st_size;
    }
    return import_mappings_build(&catalog->mappings, catalog, error);
}

bool trainers_share_job(const struct rankscope_trainer *a, const struct rankscope_trainer *b)
{
    return a->attempt == b->attempt && !strcmp(a->job, b->job);
}

static int by_job_and_rank(const void *left, const void *right)
{
    const struct rankscope_trainer *a = &(*(struct catalog_shard *const *)left)->trainer;
    const struct rankscope_trainer *b = &(*(struct catalog_shard *const *)right)->trainer;

    return ORDER_BY(strcmp(a->job, b->job), ORDER(a->attempt, b->attempt), ORDER(a->rank, b->rank),
                    strcmp(a->host, b->host), ORDER(a->uid, b->uid), ORDER(a->pid, b->pid));
}

/*
 * Each node counts restarts separately, so the ranks of one job may differ in attempt. Attempts
 * count as one job if they have the same world size and no rank in common.
 */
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
        is_one = trainer->world_size == world_size && !table_find(&ranks, rank, sizeof(*rank));
        if (is_one)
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

/* The time that one trace covers of one trainer. */
struct window {
    int64_t from_ns, to_ns;
};

static int by_start(const void *left, const void *right)
{
    return ORDER(((const struct window *)left)->from_ns, ((const struct window *)right)->from_ns);
}

/* A trace's last chunk has the spans that were open at its end. */
static int read_window(const struct catalog *catalog, const struct chunk_place *last,
                       struct window *window)
{
    struct record_head head;
    struct arena arena;
    struct chunk chunk = {0};

    arena_init(&arena, CHUNK_ARENA_BYTES);
    int result = catalog_load(catalog, last, &chunk, &arena, NULL);
    if (!result) {
        window->from_ns = chunk.trainer.scheduler_since_ns;
        for (size_t i = 0; i < chunk_count(&chunk); i++)
            if (chunk_record_head(&chunk, i, &head))
                window->to_ns = MAX(window->to_ns, head.end_ns);
    }
    arena_release(&arena);
    return result;
}

static bool find_windows(const struct catalog *catalog, const struct catalog_shard *shard,
                         struct buffer *windows)
{
    const struct chunk_place *places = shard->places.data;
    size_t count = BUFFER_COUNT(&shard->places, struct chunk_place);

    for (size_t first = 0, end = 0; shard->may_repeat && first < count; first = end) {
        struct window window = {0};

        while (end < count && places[end].trace == places[first].trace)
            end++;
        if (catalog_trace_of(catalog, &places[first])->mapping)
            continue;
        /* The last chunk may be empty. */
        for (size_t i = end; i > first && !window.to_ns; i--)
            if (read_window(catalog, &places[i - 1], &window))
                break;
        /* A trace without scheduler events does not say when it began, so use its first record. */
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
        buffer_sort(&windows, sizeof(struct window), by_start);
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
    struct indexer indexer = {.catalog = catalog, .listener = listener};
    int result = 0;

    *catalog = (struct catalog){0};
    for (size_t i = 0; i < path_count; i++) {
        struct stat status;

        if (stat(paths[i], &status))
            return fail_errno(error, "cannot open %s", paths[i]);
        if (!S_ISREG(status.st_mode))
            return fail(error, -ESPIPE, "%s is not a regular file; %s", paths[i],
                        S_ISDIR(status.st_mode) ? "name the traces in it" : "save the trace first");
        indexer.total_bytes += (uint64_t)status.st_size;
    }
    for (size_t i = 0; !result && i < path_count; i++) {
        const struct import import = {.importer = importer_for_file(paths[i]), .path = paths[i]};

        if (!import.importer)
            result = index_file(&indexer, paths[i], error);
        else if (!buffer_append(&catalog->imports, &import, sizeof(import)))
            result = fail_memory(error);
    }
    if (!result)
        result = run_imports(&indexer, error);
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
    BUFFER_EACH(const struct catalog_trace, trace, &catalog->traces)
        if (trace->fd >= 0 && !trace->mapping)
            close(trace->fd);
    BUFFER_EACH(struct import, import, &catalog->imports)
        import_free(import);
    if (catalog->imported_chunks)
        fclose(catalog->imported_chunks);
    buffer_free(&catalog->key);
    buffer_free(&catalog->traces);
    buffer_free(&catalog->imports);
    buffer_free(&catalog->mappings);
    free(catalog->shards);
}

int catalog_load(const struct catalog *catalog, const struct chunk_place *place,
                 struct chunk *chunk, struct arena *arena, error_text *error)
{
    const struct catalog_trace *trace = catalog_trace_of(catalog, place);
    void *bytes = place->size ? malloc(place->size) : NULL;
    int result = 0;

    if (!bytes)
        return place->size ? fail_memory(error) : -EBADMSG;
    int fd = trace->fd >= 0 ? trace->fd : open(trace->path, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? -1 : pread(fd, bytes, place->size, (off_t)place->offset);
    if (got < 0)
        result = fail_errno(error, "cannot read %s", trace->path);
    else if (got == place->size && chunk_unpack(chunk, arena, bytes, place->size))
        result = -EBADMSG;
    else if (got != place->size || chunk->start_ns != place->start_ns)
        result = fail(error, -ESTALE, "%s changed while it was read; try again", trace->path);
    if (fd != trace->fd)
        close(fd);
    free(bytes);
    return result;
}
