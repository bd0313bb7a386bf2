/* Chains of blocks behind stdio streams. Writers share only the file's size. */
#include "proto/util/temp_streams.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct block_head {
    uint64_t next, size;
};

int spool_open(struct spool *spool, error_text *error)
{
    const char *folder = secure_getenv("TMPDIR");
    char path[PATH_MAX];

    *spool = (struct spool){.size = 1, .folder = folder && *folder ? folder : "/tmp"};
    snprintf(path, sizeof(path), "%s/rankscope-XXXXXX", spool->folder);
    spool->fd = mkostemp(path, O_CLOEXEC);
    if (spool->fd < 0)
        spool->failure = errno;
    else
        unlink(path);
    return spool_check(spool, error);
}

void spool_close(struct spool *spool)
{
    if (spool->fd >= 0)
        close(spool->fd);
}

int spool_check(const struct spool *spool, error_text *error)
{
    int failure = __atomic_load_n(&spool->failure, __ATOMIC_RELAXED);

    if (!failure)
        return 0;
    return fail(error, -failure,
                "cannot use a temporary file in %s: %s; set TMPDIR to another folder",
                spool->folder, strerror(failure));
}

static bool is_whole(struct spool *spool, ssize_t done, size_t size)
{
    if (done != (ssize_t)size)
        __atomic_store_n(&spool->failure, done < 0 ? errno : ENOSPC, __ATOMIC_RELAXED);
    return done == (ssize_t)size;
}

static bool put(struct spool *spool, const void *data, size_t size, uint64_t at)
{
    return is_whole(spool, pwrite(spool->fd, data, size, (off_t)at), size);
}

static bool get(struct spool *spool, void *data, size_t size, uint64_t at)
{
    return is_whole(spool, pread(spool->fd, data, size, (off_t)at), size);
}

static ssize_t write_block(void *cookie, const char *data, size_t size)
{
    struct spool_chain *chain = cookie;
    struct spool *spool = chain->spool;
    const struct block_head head = {.size = size};
    uint64_t at = __atomic_fetch_add(&spool->size, sizeof(head) + size, __ATOMIC_RELAXED);

    if (!put(spool, &head, sizeof(head), at) || !put(spool, data, size, at + sizeof(head)) ||
        (chain->last && !put(spool, &at, sizeof(at), chain->last)))
        return 0;
    chain->first = chain->first ? chain->first : at;
    chain->last = at;
    return (ssize_t)size;
}

static ssize_t read_block(void *cookie, char *data, size_t size)
{
    struct spool_chain *chain = cookie;
    struct block_head head;

    while (!chain->read_left) {
        if (!chain->read_next)
            return 0;
        if (!get(chain->spool, &head, sizeof(head), chain->read_next))
            return -1;
        chain->read_at = chain->read_next + sizeof(head);
        chain->read_left = head.size;
        chain->read_next = head.next;
    }
    size = MIN(size, chain->read_left);
    if (!get(chain->spool, data, size, chain->read_at))
        return -1;
    chain->read_at += size;
    chain->read_left -= size;
    return (ssize_t)size;
}

FILE *spool_writer(struct spool *spool, struct spool_chain *chain)
{
    chain->spool = spool;
    return fopencookie(chain, "w", (cookie_io_functions_t){.write = write_block});
}

static void rewind_chain(struct spool *spool, struct spool_chain *chain)
{
    chain->spool = spool;
    chain->read_left = 0;
    chain->read_next = chain->first;
}

FILE *spool_reader(struct spool *spool, struct spool_chain *chain)
{
    rewind_chain(spool, chain);
    return fopencookie(chain, "r", (cookie_io_functions_t){.read = read_block});
}

void spool_copy(struct spool *spool, struct spool_chain *chain, FILE *out)
{
    char bytes[BUFSIZ];
    ssize_t size;

    rewind_chain(spool, chain);
    while (!ferror(out) && (size = read_block(chain, bytes, sizeof(bytes))) > 0)
        fwrite(bytes, 1, (size_t)size, out);
}
