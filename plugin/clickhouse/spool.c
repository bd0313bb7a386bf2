/* A file's name says how many rows it has, so that even one that is torn can be counted. */
#include "plugin/clickhouse/spool.h"

#include "plugin/core/folder.h"
#include "proto/util/signals.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utlist.h>

#define MAX_INCOMING_BYTES (64 * MIB)
/* Of packed batches that the disk would not take. */
#define MAX_HELD_BYTES (16 * MIB)
#define BLOCK_BYTES (4 * KIB)
#define REFUSED BATCH_TABLES

struct spool {
    int folder, saved_fd;
    char *path;
    uint64_t limit_bytes, last_serial;
    pthread_t writer;
    bool is_writing;

    pthread_mutex_t lock; /* guards the rest, and is never held over a call to the disk */
    pthread_cond_t has_news;
    bool is_draining;
    struct batch *incoming, *queues[BATCH_TABLES + 1];
    uint64_t incoming_bytes, disk_bytes, held_bytes;
    struct spool_counts counts;
};

struct file_name {
    char text[80];
};

static struct file_name name_of(const struct batch *batch)
{
    struct file_name name;

    snprintf(name.text, sizeof(name.text), "%016" PRIu64 "-%u-%u-%u.rows", batch->serial,
             (unsigned)batch->table, batch->rows, batch->raw_size);
    return name;
}

static bool parse_name(const char *name, struct batch *batch)
{
    uint64_t numbers[4];
    char *at = (char *)name;

    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        numbers[i] = strtoull(at + (i && *at), &at, 10);
    *batch = (struct batch){.serial = numbers[0],
                            .table = (enum batch_table)(numbers[1] % BATCH_TABLES),
                            .rows = (uint32_t)numbers[2],
                            .raw_size = (uint32_t)MIN(numbers[3], 2 * BATCH_BYTES),
                            .is_doubtful = true};
    return strcmp(name_of(batch).text, name) == 0;
}

static uint64_t in_blocks(uint64_t bytes)
{
    return roundup(MAX(bytes, 1), BLOCK_BYTES);
}

void spool_count_dropped(struct spool *spool, uint64_t rows, const char *why)
{
    pthread_mutex_lock(&spool->lock);
    spool->counts.dropped += rows;
    error_format(&spool->counts.why_dropped, "%s", why);
    pthread_mutex_unlock(&spool->lock);
}

static void set_unsaved(struct spool *spool, struct batch *batch, bool is_unsaved)
{
    if (batch->table != BATCH_STEPS || batch->is_unsaved == is_unsaved)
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

int spool_saved_fd(const struct spool *spool)
{
    return spool->saved_fd;
}

/* Of a batch that is in no queue. Without a reason to drop it, it has been sent. */
static void discard(struct spool *spool, struct batch *batch, const char *why_dropped)
{
    set_unsaved(spool, batch, false);
    if (batch->disk_bytes)
        unlinkat(spool->folder, name_of(batch).text, 0);
    pthread_mutex_lock(&spool->lock);
    spool->disk_bytes -= batch->disk_bytes;
    spool->held_bytes -= batch->bytes.size;
    spool->counts.spooled -= batch->rows;
    spool->counts.refused -= batch->is_refused ? batch->rows : 0;
    *(why_dropped ? &spool->counts.dropped : &spool->counts.sent) += batch->rows;
    if (why_dropped)
        error_format(&spool->counts.why_dropped, "%s", why_dropped);
    pthread_mutex_unlock(&spool->lock);
    batch_free(batch);
}

/* False if `used` is within the limit, or nothing is left to drop. */
static bool drop_oldest(struct spool *spool, const uint64_t *used, uint64_t more, uint64_t limit,
                        const char *why)
{
    struct batch **queue = NULL, *oldest = NULL;

    pthread_mutex_lock(&spool->lock);
    for (int i = 0; i <= REFUSED && *used + more > limit; i++)
        if (spool->queues[i] && (!oldest || spool->queues[i]->serial < oldest->serial)) {
            queue = &spool->queues[i];
            oldest = *queue;
        }
    if (oldest)
        DL_DELETE(*queue, oldest);
    pthread_mutex_unlock(&spool->lock);
    if (!oldest)
        return false;
    discard(spool, oldest, why);
    return true;
}

static void make_room(struct spool *spool, uint64_t bytes)
{
    while (drop_oldest(spool, &spool->disk_bytes, bytes, spool->limit_bytes,
                       "the spool was full; raise clickhouse_spool_size"))
        continue;
}

static void enqueue(struct spool *spool, struct batch *batch, const error_text *disk_trouble)
{
    pthread_mutex_lock(&spool->lock);
    DL_APPEND(spool->queues[batch->table], batch);
    spool->disk_bytes += batch->disk_bytes;
    spool->held_bytes += batch->bytes.size;
    spool->counts.spooled += batch->rows;
    spool->counts.disk_trouble = *disk_trouble;
    pthread_mutex_unlock(&spool->lock);
}

/* EINVAL is from a file system that has nothing to sync. */
static bool sync_file(int fd)
{
    return !fsync(fd) || errno == EINVAL;
}

/* On failure errno says why. */
static bool write_and_sync(struct spool *spool, struct batch *batch, int fd)
{
    errno = ENOSPC; /* which a short write does not say */
    if (write(fd, batch->bytes.data, batch->bytes.size) != (ssize_t)batch->bytes.size)
        return false;
    /* The next monitor would find it even now. */
    set_unsaved(spool, batch, false);
    return sync_file(fd) && sync_file(spool->folder);
}

static bool write_file(struct spool *spool, struct batch *batch, error_text *error)
{
    const struct file_name name = name_of(batch);
    int fd = openat(spool->folder, name.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    bool is_whole = fd >= 0 && write_and_sync(spool, batch, fd);

    if ((fd >= 0 && close(fd)) || !is_whole) {
        fail_errno(error, "cannot write to the spool %s", spool->path);
        if (fd >= 0)
            unlinkat(spool->folder, name.text, 0);
        set_unsaved(spool, batch, true);
        return false;
    }
    batch->disk_bytes = in_blocks(batch->bytes.size);
    buffer_free(&batch->bytes);
    error->text[0] = '\0';
    return true;
}

static void store(struct spool *spool, struct batch *batch)
{
    struct buffer packed = {0};
    error_text trouble;
    bool ok = gzip_pack(&packed, &batch->bytes);

    /* A copy, since both have room for several times as much. */
    batch->raw_size = (uint32_t)batch->bytes.size;
    buffer_free(&batch->bytes);
    ok = ok && buffer_append(&batch->bytes, packed.data, packed.size);
    buffer_free(&packed);
    if (!ok) {
        spool_count_dropped(spool, batch->rows, "out of memory");
        set_unsaved(spool, batch, false);
        batch_free(batch);
        return;
    }
    batch->serial = ++spool->last_serial;
    make_room(spool, in_blocks(batch->bytes.size));
    while (!write_file(spool, batch, &trouble) &&
           drop_oldest(spool, &spool->held_bytes, batch->bytes.size, MAX_HELD_BYTES, trouble.text))
        continue;
    enqueue(spool, batch, &trouble);
}

/* The spool's folder may have just been made. */
static void sync_parent(const struct spool *spool)
{
    int fd = openat(spool->folder, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (fd < 0)
        return;
    sync_file(fd);
    close(fd);
}

static void *write_all(void *context)
{
    struct spool *spool = context;

    pthread_setname_np(pthread_self(), "rankscope-spool");
    sync_parent(spool);
    pthread_mutex_lock(&spool->lock);
    while (spool->incoming || !spool->is_draining) {
        struct batch *batch = spool->incoming;

        if (!batch) {
            pthread_cond_wait(&spool->has_news, &spool->lock);
            continue;
        }
        DL_DELETE(spool->incoming, batch);
        spool->incoming_bytes -= batch->bytes.size;
        pthread_mutex_unlock(&spool->lock);
        store(spool, batch);
        pthread_mutex_lock(&spool->lock);
    }
    pthread_mutex_unlock(&spool->lock);
    return NULL;
}

void spool_put(struct spool *spool, struct batch *batch)
{
    bool ok;

    set_unsaved(spool, batch, true);
    pthread_mutex_lock(&spool->lock);
    ok = spool->incoming_bytes + batch->bytes.size <= MAX_INCOMING_BYTES;
    if (ok) {
        spool->incoming_bytes += batch->bytes.size;
        DL_APPEND(spool->incoming, batch);
        pthread_cond_signal(&spool->has_news);
    }
    pthread_mutex_unlock(&spool->lock);
    if (!ok) {
        spool_count_dropped(spool, batch->rows, "the spool's disk was too slow");
        set_unsaved(spool, batch, false);
        batch_free(batch);
    }
}

struct spool_counts spool_counts(struct spool *spool)
{
    struct spool_counts counts;

    pthread_mutex_lock(&spool->lock);
    counts = spool->counts;
    pthread_mutex_unlock(&spool->lock);
    return counts;
}

static struct batch *take(struct spool *spool, struct batch **queue, size_t max_bytes)
{
    struct batch *list = NULL, *batch;
    size_t bytes = 0;

    pthread_mutex_lock(&spool->lock);
    while ((batch = *queue) && (!list || bytes + batch->raw_size <= max_bytes)) {
        bytes += batch->raw_size;
        DL_DELETE(*queue, batch);
        DL_APPEND(list, batch);
    }
    pthread_mutex_unlock(&spool->lock);
    return list;
}

struct batch *spool_take(struct spool *spool, enum batch_table table, size_t max_bytes)
{
    return take(spool, &spool->queues[table], max_bytes);
}

bool spool_has(struct spool *spool, enum batch_table table)
{
    bool has;

    pthread_mutex_lock(&spool->lock);
    has = spool->queues[table];
    pthread_mutex_unlock(&spool->lock);
    return has;
}

struct batch *spool_take_refused(struct spool *spool)
{
    return take(spool, &spool->queues[REFUSED], 0);
}

static int read_batch(struct spool *spool, const struct batch *batch, struct buffer *out)
{
    struct buffer packed = {0};
    size_t room = MIN(batch->disk_bytes, 4 * BATCH_BYTES);
    int fd = -1, result = 0;

    if (batch->disk_bytes) {
        ssize_t size = -1;

        fd = openat(spool->folder, name_of(batch).text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
        if (fd >= 0 && buffer_grow(&packed, room))
            size = read(fd, packed.data, room);
        result = size < 0 ? -errno : 0;
        packed.size = (size_t)MAX(size, 0);
    }
    if (!result && !gzip_unpack(out, batch->disk_bytes ? &packed : &batch->bytes, batch->raw_size))
        result = -EBADMSG;
    if (fd >= 0)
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
        error_format(error, "cannot read %s/%s: %s", spool->path, name_of(batch).text,
                     result == -EBADMSG ? "it is torn or damaged" : strerror(-result));
        if (result == -EMFILE || result == -ENFILE || result == -ENOMEM)
            return result;
        DL_DELETE(*list, batch);
        discard(spool, batch, error->text);
    }
    return 0;
}

void spool_settle(struct spool *spool, struct batch *list, enum batch_fate fate)
{
    /* From the last to the first, since each goes back to the front of its queue. */
    for (struct batch *batch = list ? list->prev : NULL, *before; batch; batch = before) {
        before = batch == list ? NULL : batch->prev;
        if (fate == FATE_SENT) {
            discard(spool, batch, NULL);
            continue;
        }
        pthread_mutex_lock(&spool->lock);
        if (fate == FATE_REFUSED && !batch->is_refused) {
            batch->is_refused = true;
            spool->counts.refused += batch->rows;
        }
        if (batch->is_refused)
            DL_APPEND(spool->queues[REFUSED], batch);
        else
            DL_PREPEND(spool->queues[batch->table], batch);
        pthread_mutex_unlock(&spool->lock);
    }
}

static int find_files(struct spool *spool, error_text *error)
{
    struct dirent **entries = NULL;
    int count = scandirat(spool->folder, ".", &entries, NULL, alphasort);
    int result = count < 0 ? fail_errno(error, "cannot list the spool %s", spool->path) : 0;

    for (int i = 0; i < count; i++) {
        struct batch *batch = malloc(sizeof(*batch));
        struct stat status;

        if (batch && parse_name(entries[i]->d_name, batch) &&
            !fstatat(spool->folder, entries[i]->d_name, &status, AT_SYMLINK_NOFOLLOW) &&
            S_ISREG(status.st_mode)) {
            batch->disk_bytes = in_blocks((uint64_t)status.st_size);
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

int spool_open(struct spool **out, const char *path, uint64_t limit_bytes, error_text *error)
{
    struct spool *spool = *out = malloc(sizeof(*spool));
    sigset_t signals;
    int result;

    if (!spool)
        return fail_memory(error);
    *spool = (struct spool){.folder = folder_open_own(path, 0700, error),
                            .saved_fd = -1,
                            .path = strdup(path),
                            .limit_bytes = limit_bytes,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .has_news = PTHREAD_COND_INITIALIZER};
    if (spool->folder < 0 || !spool->path)
        return spool->path ? spool->folder : fail_memory(error);
    if (flock(spool->folder, LOCK_EX | LOCK_NB))
        return errno == EWOULDBLOCK ? fail(error, -EBUSY, "another monitor uses the spool %s", path)
                                    : fail_errno(error, "cannot lock the spool %s", path);
    spool->saved_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (spool->saved_fd < 0)
        return fail_errno(error, "cannot make an eventfd");
    if ((result = find_files(spool, error)))
        return result;
    signals_block(&signals);
    result = pthread_create(&spool->writer, NULL, write_all, spool);
    signals_restore(&signals);
    spool->is_writing = !result;
    return result ? fail(error, -result, "cannot start the spool's thread: %s", strerror(result))
                  : 0;
}

void spool_drain(struct spool *spool)
{
    pthread_mutex_lock(&spool->lock);
    spool->is_draining = true;
    pthread_cond_signal(&spool->has_news);
    pthread_mutex_unlock(&spool->lock);
    if (spool->is_writing)
        pthread_join(spool->writer, NULL);
    spool->is_writing = false;
}

void spool_free(struct spool *spool, struct spool_counts *last)
{
    struct batch *batch, *next;
    error_text trouble;

    if (!spool)
        return;
    spool_drain(spool);
    for (int i = 0; i <= REFUSED; i++)
        DL_FOREACH_SAFE(spool->queues[i], batch, next) {
            if (batch->disk_bytes || write_file(spool, batch, &trouble))
                batch_free(batch);
            else
                discard(spool, batch, trouble.text);
        }
    if (last)
        *last = spool->counts;
    if (spool->folder >= 0)
        close(spool->folder);
    if (spool->saved_fd >= 0)
        close(spool->saved_fd);
    free(spool->path);
    free(spool);
}
