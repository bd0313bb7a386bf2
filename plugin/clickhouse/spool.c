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
/* Of packed parcels that the disk would not take. */
#define MAX_HELD_BYTES (16 * MIB)
#define BLOCK_BYTES (4 * KIB)
#define REFUSED PARCEL_TABLES

struct outbox {
    int folder, saved_fd;
    char *path;
    uint64_t limit_bytes, last_serial;
    pthread_t writer;
    bool is_writing;

    pthread_mutex_t lock; /* guards the rest, and is never held over a call to the disk */
    pthread_cond_t has_news;
    bool is_draining;
    struct parcel *incoming, *queues[PARCEL_TABLES + 1];
    uint64_t incoming_bytes, disk_bytes, held_bytes;
    struct outbox_counts counts;
};

struct file_name {
    char text[80];
};

static struct file_name name_of(const struct parcel *parcel)
{
    struct file_name name;

    snprintf(name.text, sizeof(name.text), "%016" PRIu64 "-%u-%u-%u.rows", parcel->serial,
             (unsigned)parcel->table, parcel->rows, parcel->raw_size);
    return name;
}

static bool parse_name(const char *name, struct parcel *parcel)
{
    uint64_t numbers[4];
    char *at = (char *)name;

    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        numbers[i] = strtoull(at + (i && *at), &at, 10);
    *parcel = (struct parcel){.serial = numbers[0],
                              .table = (enum parcel_table)(numbers[1] % PARCEL_TABLES),
                              .rows = (uint32_t)numbers[2],
                              .raw_size = (uint32_t)MIN(numbers[3], 2 * PARCEL_BYTES),
                              .is_doubtful = true};
    return strcmp(name_of(parcel).text, name) == 0;
}

static uint64_t in_blocks(uint64_t bytes)
{
    return roundup(MAX(bytes, 1), BLOCK_BYTES);
}

void outbox_count_dropped(struct outbox *outbox, uint64_t rows, const char *why)
{
    pthread_mutex_lock(&outbox->lock);
    outbox->counts.dropped += rows;
    error_format(&outbox->counts.why_dropped, "%s", why);
    pthread_mutex_unlock(&outbox->lock);
}

static void set_unsaved(struct outbox *outbox, struct parcel *parcel, bool is_unsaved)
{
    if (parcel->table != PARCEL_STEPS || parcel->is_unsaved == is_unsaved)
        return;
    parcel->is_unsaved = is_unsaved;
    pthread_mutex_lock(&outbox->lock);
    if (is_unsaved)
        outbox->counts.unsaved_steps += parcel->rows;
    else
        outbox->counts.unsaved_steps -= parcel->rows;
    if (!outbox->counts.unsaved_steps)
        eventfd_write(outbox->saved_fd, 1);
    pthread_mutex_unlock(&outbox->lock);
}

int outbox_saved_fd(const struct outbox *outbox)
{
    return outbox->saved_fd;
}

/* Of a parcel that is in no queue. Without a reason to drop it, it has been sent. */
static void discard(struct outbox *outbox, struct parcel *parcel, const char *why_dropped)
{
    set_unsaved(outbox, parcel, false);
    if (parcel->disk_bytes)
        unlinkat(outbox->folder, name_of(parcel).text, 0);
    pthread_mutex_lock(&outbox->lock);
    outbox->disk_bytes -= parcel->disk_bytes;
    outbox->held_bytes -= parcel->bytes.size;
    outbox->counts.spooled -= parcel->rows;
    outbox->counts.refused -= parcel->is_refused ? parcel->rows : 0;
    *(why_dropped ? &outbox->counts.dropped : &outbox->counts.sent) += parcel->rows;
    if (why_dropped)
        error_format(&outbox->counts.why_dropped, "%s", why_dropped);
    pthread_mutex_unlock(&outbox->lock);
    parcel_free(parcel);
}

/* False if `used` is within the limit, or nothing is left to drop. */
static bool drop_oldest(struct outbox *outbox, const uint64_t *used, uint64_t more, uint64_t limit,
                        const char *why)
{
    struct parcel **queue = NULL, *oldest = NULL;

    pthread_mutex_lock(&outbox->lock);
    for (int i = 0; i <= REFUSED && *used + more > limit; i++)
        if (outbox->queues[i] && (!oldest || outbox->queues[i]->serial < oldest->serial)) {
            queue = &outbox->queues[i];
            oldest = *queue;
        }
    if (oldest)
        DL_DELETE(*queue, oldest);
    pthread_mutex_unlock(&outbox->lock);
    if (!oldest)
        return false;
    discard(outbox, oldest, why);
    return true;
}

static void make_room(struct outbox *outbox, uint64_t bytes)
{
    while (drop_oldest(outbox, &outbox->disk_bytes, bytes, outbox->limit_bytes,
                       "the spool was full; raise clickhouse_spool_size"))
        continue;
}

static void enqueue(struct outbox *outbox, struct parcel *parcel, const error_text *disk_trouble)
{
    pthread_mutex_lock(&outbox->lock);
    DL_APPEND(outbox->queues[parcel->table], parcel);
    outbox->disk_bytes += parcel->disk_bytes;
    outbox->held_bytes += parcel->bytes.size;
    outbox->counts.spooled += parcel->rows;
    outbox->counts.disk_trouble = *disk_trouble;
    pthread_mutex_unlock(&outbox->lock);
}

/* EINVAL is from a file system that has nothing to sync. */
static bool sync_file(int fd)
{
    return !fsync(fd) || errno == EINVAL;
}

/* On failure errno says why. */
static bool write_and_sync(struct outbox *outbox, struct parcel *parcel, int fd)
{
    errno = ENOSPC; /* which a short write does not say */
    if (write(fd, parcel->bytes.data, parcel->bytes.size) != (ssize_t)parcel->bytes.size)
        return false;
    /* The next monitor would find it even now. */
    set_unsaved(outbox, parcel, false);
    return sync_file(fd) && sync_file(outbox->folder);
}

static bool write_file(struct outbox *outbox, struct parcel *parcel, error_text *error)
{
    const struct file_name name = name_of(parcel);
    int fd = openat(outbox->folder, name.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    bool is_whole = fd >= 0 && write_and_sync(outbox, parcel, fd);

    if ((fd >= 0 && close(fd)) || !is_whole) {
        fail_errno(error, "cannot write to the spool %s", outbox->path);
        if (fd >= 0)
            unlinkat(outbox->folder, name.text, 0);
        set_unsaved(outbox, parcel, true);
        return false;
    }
    parcel->disk_bytes = in_blocks(parcel->bytes.size);
    buffer_free(&parcel->bytes);
    error->text[0] = '\0';
    return true;
}

static void store(struct outbox *outbox, struct parcel *parcel)
{
    struct buffer packed = {0};
    error_text trouble;
    bool fits = gzip_pack(&packed, &parcel->bytes);

    /* A copy, since both have room for several times as much. */
    parcel->raw_size = (uint32_t)parcel->bytes.size;
    buffer_free(&parcel->bytes);
    fits = fits && buffer_append(&parcel->bytes, packed.data, packed.size);
    buffer_free(&packed);
    if (!fits) {
        outbox_count_dropped(outbox, parcel->rows, "out of memory");
        set_unsaved(outbox, parcel, false);
        parcel_free(parcel);
        return;
    }
    parcel->serial = ++outbox->last_serial;
    make_room(outbox, in_blocks(parcel->bytes.size));
    while (
        !write_file(outbox, parcel, &trouble) &&
        drop_oldest(outbox, &outbox->held_bytes, parcel->bytes.size, MAX_HELD_BYTES, trouble.text))
        continue;
    enqueue(outbox, parcel, &trouble);
}

/* The spool's folder may have just been made. */
static void sync_parent(const struct outbox *outbox)
{
    int fd = openat(outbox->folder, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (fd < 0)
        return;
    sync_file(fd);
    close(fd);
}

static void *write_all(void *context)
{
    struct outbox *outbox = context;

    pthread_setname_np(pthread_self(), "rankscope-spool");
    sync_parent(outbox);
    pthread_mutex_lock(&outbox->lock);
    while (outbox->incoming || !outbox->is_draining) {
        struct parcel *parcel = outbox->incoming;

        if (!parcel) {
            pthread_cond_wait(&outbox->has_news, &outbox->lock);
            continue;
        }
        DL_DELETE(outbox->incoming, parcel);
        outbox->incoming_bytes -= parcel->bytes.size;
        pthread_mutex_unlock(&outbox->lock);
        store(outbox, parcel);
        pthread_mutex_lock(&outbox->lock);
    }
    pthread_mutex_unlock(&outbox->lock);
    return NULL;
}

void outbox_put(struct outbox *outbox, struct parcel *parcel)
{
    bool fits;

    set_unsaved(outbox, parcel, true);
    pthread_mutex_lock(&outbox->lock);
    fits = outbox->incoming_bytes + parcel->bytes.size <= MAX_INCOMING_BYTES;
    if (fits) {
        outbox->incoming_bytes += parcel->bytes.size;
        DL_APPEND(outbox->incoming, parcel);
        pthread_cond_signal(&outbox->has_news);
    }
    pthread_mutex_unlock(&outbox->lock);
    if (!fits) {
        outbox_count_dropped(outbox, parcel->rows, "the spool's disk was too slow");
        set_unsaved(outbox, parcel, false);
        parcel_free(parcel);
    }
}

struct outbox_counts outbox_counts(struct outbox *outbox)
{
    struct outbox_counts counts;

    pthread_mutex_lock(&outbox->lock);
    counts = outbox->counts;
    pthread_mutex_unlock(&outbox->lock);
    return counts;
}

static struct parcel *take(struct outbox *outbox, struct parcel **queue, size_t max_bytes)
{
    struct parcel *list = NULL, *parcel;
    size_t bytes = 0;

    pthread_mutex_lock(&outbox->lock);
    while ((parcel = *queue) && (!list || bytes + parcel->raw_size <= max_bytes)) {
        bytes += parcel->raw_size;
        DL_DELETE(*queue, parcel);
        DL_APPEND(list, parcel);
    }
    pthread_mutex_unlock(&outbox->lock);
    return list;
}

struct parcel *outbox_take(struct outbox *outbox, enum parcel_table table, size_t max_bytes)
{
    return take(outbox, &outbox->queues[table], max_bytes);
}

bool outbox_has(struct outbox *outbox, enum parcel_table table)
{
    bool has;

    pthread_mutex_lock(&outbox->lock);
    has = outbox->queues[table];
    pthread_mutex_unlock(&outbox->lock);
    return has;
}

struct parcel *outbox_take_refused(struct outbox *outbox)
{
    return take(outbox, &outbox->queues[REFUSED], 0);
}

static int read_parcel(struct outbox *outbox, const struct parcel *parcel, struct buffer *out)
{
    struct buffer packed = {0};
    size_t room = MIN(parcel->disk_bytes, 4 * PARCEL_BYTES);
    int fd = -1, result = 0;

    if (parcel->disk_bytes) {
        ssize_t size = -1;

        fd = openat(outbox->folder, name_of(parcel).text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
        if (fd >= 0 && buffer_grow(&packed, room))
            size = read(fd, packed.data, room);
        result = size < 0 ? -errno : 0;
        packed.size = (size_t)MAX(size, 0);
    }
    if (!result &&
        !gzip_unpack(out, parcel->disk_bytes ? &packed : &parcel->bytes, parcel->raw_size))
        result = -EBADMSG;
    if (fd >= 0)
        close(fd);
    buffer_free(&packed);
    return result;
}

int outbox_read(struct outbox *outbox, struct parcel **list, struct buffer *out, error_text *error)
{
    struct parcel *parcel, *next;

    DL_FOREACH_SAFE(*list, parcel, next) {
        int result = read_parcel(outbox, parcel, out);

        if (!result)
            continue;
        error_format(error, "cannot read %s/%s: %s", outbox->path, name_of(parcel).text,
                     result == -EBADMSG ? "it is torn or damaged" : strerror(-result));
        if (result == -EMFILE || result == -ENFILE || result == -ENOMEM)
            return result;
        DL_DELETE(*list, parcel);
        discard(outbox, parcel, error->text);
    }
    return 0;
}

void outbox_settle(struct outbox *outbox, struct parcel *list, enum parcel_fate fate)
{
    /* From the last to the first, since each goes back to the front of its queue. */
    for (struct parcel *parcel = list ? list->prev : NULL, *before; parcel; parcel = before) {
        before = parcel == list ? NULL : parcel->prev;
        if (fate == FATE_SENT) {
            discard(outbox, parcel, NULL);
            continue;
        }
        pthread_mutex_lock(&outbox->lock);
        if (fate == FATE_REFUSED && !parcel->is_refused) {
            parcel->is_refused = true;
            outbox->counts.refused += parcel->rows;
        }
        if (parcel->is_refused)
            DL_APPEND(outbox->queues[REFUSED], parcel);
        else
            DL_PREPEND(outbox->queues[parcel->table], parcel);
        pthread_mutex_unlock(&outbox->lock);
    }
}

static int find_files(struct outbox *outbox, error_text *error)
{
    struct dirent **entries = NULL;
    int count = scandirat(outbox->folder, ".", &entries, NULL, alphasort);
    int result = count < 0 ? fail_errno(error, "cannot list the spool %s", outbox->path) : 0;

    for (int i = 0; i < count; i++) {
        struct parcel *parcel = malloc(sizeof(*parcel));
        struct stat status;

        if (parcel && parse_name(entries[i]->d_name, parcel) &&
            !fstatat(outbox->folder, entries[i]->d_name, &status, AT_SYMLINK_NOFOLLOW) &&
            S_ISREG(status.st_mode)) {
            parcel->disk_bytes = in_blocks((uint64_t)status.st_size);
            outbox->last_serial = MAX(outbox->last_serial, parcel->serial);
            enqueue(outbox, parcel, &(error_text){""});
        } else {
            result = parcel ? result : fail_memory(error);
            free(parcel);
        }
        free(entries[i]);
    }
    free(entries);
    make_room(outbox, 0);
    return result;
}

int outbox_open(struct outbox **out, const char *path, uint64_t limit_bytes, error_text *error)
{
    struct outbox *outbox = *out = malloc(sizeof(*outbox));
    sigset_t signals;
    int result;

    if (!outbox)
        return fail_memory(error);
    *outbox = (struct outbox){.folder = folder_open_own(path, 0700, error),
                              .saved_fd = -1,
                              .path = strdup(path),
                              .limit_bytes = limit_bytes,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .has_news = PTHREAD_COND_INITIALIZER};
    if (outbox->folder < 0 || !outbox->path)
        return outbox->path ? outbox->folder : fail_memory(error);
    if (flock(outbox->folder, LOCK_EX | LOCK_NB))
        return errno == EWOULDBLOCK ? fail(error, -EBUSY, "another monitor uses the spool %s", path)
                                    : fail_errno(error, "cannot lock the spool %s", path);
    outbox->saved_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (outbox->saved_fd < 0)
        return fail_errno(error, "cannot make an eventfd");
    if ((result = find_files(outbox, error)))
        return result;
    signals_block(&signals);
    result = pthread_create(&outbox->writer, NULL, write_all, outbox);
    signals_restore(&signals);
    outbox->is_writing = !result;
    return result ? fail(error, -result, "cannot start the spool's thread: %s", strerror(result))
                  : 0;
}

void outbox_drain(struct outbox *outbox)
{
    pthread_mutex_lock(&outbox->lock);
    outbox->is_draining = true;
    pthread_cond_signal(&outbox->has_news);
    pthread_mutex_unlock(&outbox->lock);
    if (outbox->is_writing)
        pthread_join(outbox->writer, NULL);
    outbox->is_writing = false;
}

void outbox_free(struct outbox *outbox, struct outbox_counts *last)
{
    struct parcel *parcel, *next;
    error_text trouble;

    if (!outbox)
        return;
    outbox_drain(outbox);
    for (int i = 0; i <= REFUSED; i++)
        DL_FOREACH_SAFE(outbox->queues[i], parcel, next) {
            if (parcel->disk_bytes || write_file(outbox, parcel, &trouble))
                parcel_free(parcel);
            else
                discard(outbox, parcel, trouble.text);
        }
    if (last)
        *last = outbox->counts;
    if (outbox->folder >= 0)
        close(outbox->folder);
    if (outbox->saved_fd >= 0)
        close(outbox->saved_fd);
    free(outbox->path);
    free(outbox);
}
