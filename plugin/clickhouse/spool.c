/*
 * Keeps the spool's files and queues. A file's name holds its row count, so that the rows of a
 * damaged file can still be counted as dropped.
 */
#include "plugin/clickhouse/spool.h"

#include "plugin/core/folder.h"
#include "proto/util/signals.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <utlist.h>

#define MAX_INCOMING_BYTES (64 * MIB)
/* The limit on compressed batches that stay in memory because they could not be written. */
#define MAX_MEMORY_BYTES (16 * MIB)
#define BLOCK_BYTES (4 * KIB)

struct spool {
    int folder, saved_fd;
    char *path;
    uint64_t limit_bytes, last_serial;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock; /* guards the rest, and is never held during disk I/O */
    pthread_cond_t wake_thread;
    bool is_draining;
    struct batch *incoming, *queues[REFUSED_QUEUE + 1];
    uint64_t incoming_bytes, disk_bytes, memory_bytes;
    struct spool_counts counts;
};

struct file_name {
    char text[80];
};

static struct file_name file_name_of(const struct batch *batch)
{
    struct file_name name;

    snprintf(name.text, sizeof(name.text), "%016" PRIu64 "-%u-%u-%u.rows", batch->serial,
             (unsigned)batch->table, batch->rows, batch->raw_size);
    return name;
}

/* Returns whether `name` is a batch file's name, and if so fills in `batch` from it. */
static bool is_batch_file(const char *name, struct batch *batch)
{
    uint64_t numbers[4];
    char *at = (char *)name;

    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        numbers[i] = strtoull(at + (i && *at), &at, 10);
    *batch = (struct batch){.serial = numbers[0],
                            .table = (enum row_table)(numbers[1] % TABLE_COUNT),
                            .rows = (uint32_t)numbers[2],
                            .raw_size = (uint32_t)MIN(numbers[3], 2 * BATCH_BYTES),
                            .may_be_stored = true};
    return strcmp(file_name_of(batch).text, name) == 0;
}

static uint64_t disk_usage(uint64_t bytes)
{
    return roundup(MAX(bytes, 1), BLOCK_BYTES);
}

void spool_count_dropped(struct spool *spool, uint64_t rows, const char *reason)
{
    pthread_mutex_lock(&spool->lock);
    spool->counts.dropped += rows;
    error_format(&spool->counts.drop_reason, "%s", reason);
    pthread_mutex_unlock(&spool->lock);
}

static void set_unsaved(struct spool *spool, struct batch *batch, bool is_unsaved)
{
    if (batch->table != TABLE_STEPS || batch->is_unsaved == is_unsaved)
        return;
    batch->is_unsaved = is_unsaved;
    pthread_mutex_lock(&spool->lock);
    if (is_unsaved)
        spool->counts.unsaved_steps += batch->rows;
    else
        spool->counts.unsaved_steps -= batch->rows;
    if (!spool->counts.unsaved_steps)
        eventfd_write(spool->saved_fd, 1);
    pthread_mutex_unlock(&spool->lock);
}

/* Counts as dropped, and frees, a batch that has never been in a queue. */
static void drop_incoming(struct spool *spool, struct batch *batch, const char *reason)
{
    spool_count_dropped(spool, batch->rows, reason);
    set_unsaved(spool, batch, false);
    batch_free(batch);
}

/* Deletes a dequeued batch. Its rows count as dropped, or as sent if `drop_reason` is NULL. */
static void discard(struct spool *spool, struct batch *batch, const char *drop_reason)
{
    set_unsaved(spool, batch, false);
    if (batch->disk_bytes)
        unlinkat(spool->folder, file_name_of(batch).text, 0);
    pthread_mutex_lock(&spool->lock);
    spool->disk_bytes -= batch->disk_bytes;
    spool->memory_bytes -= batch->bytes.size;
    spool->counts.spooled -= batch->rows;
    spool->counts.refused -= batch->is_refused ? batch->rows : 0;
    spool->counts.sent += drop_reason ? 0 : batch->rows;
    spool->counts.dropped += drop_reason ? batch->rows : 0;
    if (drop_reason)
        error_format(&spool->counts.drop_reason, "%s", drop_reason);
    pthread_mutex_unlock(&spool->lock);
    batch_free(batch);
}

/*
 * Drops the oldest batch if `*used + more` is over the limit, and returns whether it dropped one.
 * With `spares_files`, only a batch that is in memory may be dropped.
 */
static bool drop_oldest(struct spool *spool, const uint64_t *used, uint64_t more, uint64_t limit,
                        bool spares_files, const char *reason)
{
    struct batch *oldest = NULL;

    pthread_mutex_lock(&spool->lock);
    for (int i = 0; i <= REFUSED_QUEUE && *used + more > limit; i++) {
        struct batch *first = spool->queues[i];

        while (first && spares_files && first->disk_bytes)
            first = first->next;
        if (first && (!oldest || first->serial < oldest->serial))
            oldest = first;
    }
    if (oldest)
        DL_DELETE(spool->queues[oldest->is_refused ? REFUSED_QUEUE : oldest->table], oldest);
    pthread_mutex_unlock(&spool->lock);
    if (!oldest)
        return false;
    discard(spool, oldest, reason);
    return true;
}

static void make_room(struct spool *spool, uint64_t bytes)
{
    while (drop_oldest(spool, &spool->disk_bytes, bytes, spool->limit_bytes, false,
                       "the spool was full; raise clickhouse_spool_size"))
        continue;
}

static void enqueue(struct spool *spool, struct batch *batch, const error_text *disk_error)
{
    pthread_mutex_lock(&spool->lock);
    DL_APPEND(spool->queues[batch->table], batch);
    spool->disk_bytes += batch->disk_bytes;
    spool->memory_bytes += batch->bytes.size;
    spool->counts.spooled += batch->rows;
    spool->counts.disk_error = *disk_error;
    pthread_mutex_unlock(&spool->lock);
}

/* EINVAL comes from a file system that has nothing to sync. */
static int sync_file(int fd)
{
    return fsync(fd) && errno != EINVAL ? -errno : 0;
}

static int write_and_sync(struct spool *spool, struct batch *batch, int fd)
{
    ssize_t size = write(fd, batch->bytes.data, batch->bytes.size);

    if (size != (ssize_t)batch->bytes.size)
        return size < 0 ? -errno : -ENOSPC;
    /* Even before the sync, the file would survive a kill of the monitor. */
    set_unsaved(spool, batch, false);
    return sync_file(fd) || sync_file(spool->folder) ? -errno : 0;
}

/* Moves the batch from memory to its file. On success `error` is emptied. */
static int write_file(struct spool *spool, struct batch *batch, error_text *error)
{
    const struct file_name name = file_name_of(batch);
    int fd = openat(spool->folder, name.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    int result = fd < 0 ? -errno : write_and_sync(spool, batch, fd);

    if (fd >= 0 && close(fd))
        result = -errno;
    if (result) {
        if (fd >= 0)
            unlinkat(spool->folder, name.text, 0);
        set_unsaved(spool, batch, true);
        errno = -result;
        return fail_errno(error, "cannot write to the spool %s", spool->path);
    }
    batch->disk_bytes = disk_usage(batch->bytes.size);
    buffer_free(&batch->bytes);
    error->text[0] = '\0';
    return 0;
}

static void store_batch(struct spool *spool, struct batch *batch)
{
    struct buffer packed = {0};
    error_text error;
    bool ok = gzip_pack(&packed, &batch->bytes);

    /* The bytes are copied, since both buffers have several times the capacity that they need. */
    batch->raw_size = (uint32_t)batch->bytes.size;
    buffer_free(&batch->bytes);
    ok = ok && buffer_append(&batch->bytes, packed.data, packed.size);
    buffer_free(&packed);
    if (!ok) {
        drop_incoming(spool, batch, "out of memory");
        return;
    }
    batch->serial = ++spool->last_serial;
    make_room(spool, disk_usage(batch->bytes.size));
    /* A batch that cannot be written stays in memory, for which older ones may have to go. */
    for (;;) {
        int result = write_file(spool, batch, &error);
        /* Deleting files helps only if the disk is full. */
        bool spares_files = result != -ENOSPC && result != -EDQUOT;

        if (!result || !drop_oldest(spool, &spool->memory_bytes, batch->bytes.size,
                                    MAX_MEMORY_BYTES, spares_files, error.text))
            break;
    }
    enqueue(spool, batch, &error);
}

/* Syncs the parent folder, so that a newly made spool folder survives a crash. */
static void sync_parent(const struct spool *spool)
{
    int fd = openat(spool->folder, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (fd < 0)
        return;
    sync_file(fd);
    close(fd);
}

static void *run_spool_thread(void *context)
{
    struct spool *spool = context;

    pthread_setname_np(pthread_self(), "rankscope-spool");
    sync_parent(spool);
    pthread_mutex_lock(&spool->lock);
    while (spool->incoming || !spool->is_draining) {
        struct batch *batch = spool->incoming;

        if (!batch) {
            pthread_cond_wait(&spool->wake_thread, &spool->lock);
            continue;
        }
        DL_DELETE(spool->incoming, batch);
        spool->incoming_bytes -= batch->bytes.size;
        pthread_mutex_unlock(&spool->lock);
        store_batch(spool, batch);
        pthread_mutex_lock(&spool->lock);
    }
    pthread_mutex_unlock(&spool->lock);
    return NULL;
}

void spool_put(struct spool *spool, struct batch *batch)
{
    set_unsaved(spool, batch, true);
    pthread_mutex_lock(&spool->lock);
    bool ok = spool->incoming_bytes + batch->bytes.size <= MAX_INCOMING_BYTES;
    if (ok) {
        spool->incoming_bytes += batch->bytes.size;
        DL_APPEND(spool->incoming, batch);
        pthread_cond_signal(&spool->wake_thread);
    }
    pthread_mutex_unlock(&spool->lock);
    if (!ok)
        drop_incoming(spool, batch, "the spool's disk was too slow");
}

struct spool_counts spool_counts(struct spool *spool)
{
    pthread_mutex_lock(&spool->lock);
    struct spool_counts counts = spool->counts;
    pthread_mutex_unlock(&spool->lock);
    return counts;
}

struct batch *spool_take(struct spool *spool, unsigned queue, size_t max_bytes, bool *has_more)
{
    struct batch *list = NULL, *batch, *next;
    size_t bytes = 0;

    pthread_mutex_lock(&spool->lock);
    DL_FOREACH_SAFE(spool->queues[queue], batch, next) {
        bytes += batch->raw_size;
        if (list && bytes > max_bytes)
            break;
        DL_DELETE(spool->queues[queue], batch);
        DL_APPEND(list, batch);
    }
    *has_more = spool->queues[queue];
    pthread_mutex_unlock(&spool->lock);
    return list;
}

static int read_batch(struct spool *spool, const struct batch *batch, struct buffer *out)
{
    size_t max_size = MIN(batch->disk_bytes, 4 * BATCH_BYTES);
    struct buffer packed = {0};

    if (!batch->disk_bytes)
        return gzip_unpack(out, &batch->bytes, batch->raw_size);
    int fd = openat(spool->folder, file_name_of(batch).text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    if (fd < 0)
        return -errno;
    ssize_t size = buffer_grow(&packed, max_size) ? read(fd, packed.data, max_size) : -1;
    packed.size = (size_t)MAX(size, 0);
    int result = size < 0 ? -errno : gzip_unpack(out, &packed, batch->raw_size);
    close(fd);
    buffer_free(&packed);
    return result;
}

int spool_read(struct spool *spool, struct batch **list, struct buffer *out, error_text *error)
{
    struct batch *batch, *next;

    DL_FOREACH_SAFE(*list, batch, next) {
        int result = read_batch(spool, batch, out);

        if (!result)
            continue;
        error_format(error, "cannot read %s/%s: %s", spool->path, file_name_of(batch).text,
                     result == -EBADMSG ? "it is torn or damaged" : strerror(-result));
        if (result == -EMFILE || result == -ENFILE || result == -ENOMEM)
            return result;
        DL_DELETE(*list, batch);
        discard(spool, batch, error->text);
    }
    return 0;
}

void spool_release(struct spool *spool, struct batch *list, enum batch_outcome outcome,
                   bool was_posted)
{
    /* From the last to the first, since each goes back to the front of its queue. */
    for (struct batch *batch = list ? list->prev : NULL, *before; batch; batch = before) {
        before = batch == list ? NULL : batch->prev;
        if (outcome == BATCH_SENT) {
            discard(spool, batch, NULL);
            continue;
        }
        batch->may_be_stored |= was_posted;
        pthread_mutex_lock(&spool->lock);
        if (outcome == BATCH_REFUSED && !batch->is_refused) {
            batch->is_refused = true;
            spool->counts.refused += batch->rows;
        }
        if (batch->is_refused)
            DL_APPEND(spool->queues[REFUSED_QUEUE], batch);
        else
            DL_PREPEND(spool->queues[batch->table], batch);
        pthread_mutex_unlock(&spool->lock);
    }
}

static int queue_existing_files(struct spool *spool, error_text *error)
{
    struct dirent **entries = NULL;
    int count = scandirat(spool->folder, ".", &entries, NULL, alphasort);
    int result = count < 0 ? fail_errno(error, "cannot list the spool %s", spool->path) : 0;

    for (int i = 0; i < count; i++) {
        struct batch *batch = malloc(sizeof(*batch));
        struct stat status;

        if (batch && is_batch_file(entries[i]->d_name, batch) &&
            !fstatat(spool->folder, entries[i]->d_name, &status, AT_SYMLINK_NOFOLLOW) &&
            S_ISREG(status.st_mode)) {
            batch->disk_bytes = disk_usage((uint64_t)status.st_size);
            spool->last_serial = MAX(spool->last_serial, batch->serial);
            enqueue(spool, batch, &(error_text){""});
        } else {
            result = batch ? result : fail_memory(error);
            free(batch);
        }
        free(entries[i]);
    }
    free(entries);
    make_room(spool, 0);
    return result;
}

int spool_open(struct spool **out, const char *path, uint64_t limit_bytes, int saved_fd,
               error_text *error)
{
    struct spool *spool = *out = malloc(sizeof(*spool));

    if (!spool)
        return fail_memory(error);
    *spool = (struct spool){.folder = folder_open_own(path, 0700, error),
                            .saved_fd = saved_fd,
                            .path = strdup(path),
                            .limit_bytes = limit_bytes,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .wake_thread = PTHREAD_COND_INITIALIZER};
    if (!spool->path)
        return fail_memory(error);
    if (spool->folder < 0)
        return spool->folder;
    if (flock(spool->folder, LOCK_EX | LOCK_NB))
        return errno == EWOULDBLOCK ? fail(error, -EBUSY, "another monitor uses the spool %s", path)
                                    : fail_errno(error, "cannot lock the spool %s", path);
    int result = queue_existing_files(spool, error);
    if (result)
        return result;
    result = thread_start(&spool->thread, run_spool_thread, spool);
    if (result)
        return fail(error, result, "cannot start the spool's thread: %s", strerror(-result));
    spool->has_thread = true;
    return 0;
}

void spool_drain(struct spool *spool)
{
    pthread_mutex_lock(&spool->lock);
    spool->is_draining = true;
    pthread_cond_signal(&spool->wake_thread);
    pthread_mutex_unlock(&spool->lock);
    if (spool->has_thread)
        pthread_join(spool->thread, NULL);
    spool->has_thread = false;
}

void spool_free(struct spool *spool, struct spool_counts *counts)
{
    struct batch *batch, *next;
    error_text error;

    if (!spool)
        return;
    spool_drain(spool);
    for (int i = 0; i <= REFUSED_QUEUE; i++)
        DL_FOREACH_SAFE(spool->queues[i], batch, next) {
            if (batch->disk_bytes || !write_file(spool, batch, &error))
                batch_free(batch);
            else
                discard(spool, batch, error.text);
        }
    *counts = spool->counts;
    close_if_open(spool->folder);
    free(spool->path);
    free(spool);
}
