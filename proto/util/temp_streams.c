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

int temp_streams_open(struct temp_streams *temp_streams, error_text *error)
{
    const char *folder = secure_getenv("TMPDIR");
    char path[PATH_MAX];

    *temp_streams = (struct temp_streams){.size = 1, .folder = folder && *folder ? folder : "/tmp"};
    snprintf(path, sizeof(path), "%s/rankscope-XXXXXX", temp_streams->folder);
    temp_streams->fd = mkostemp(path, O_CLOEXEC);
    if (temp_streams->fd < 0)
        temp_streams->failure = errno;
    else
        unlink(path);
    return temp_streams_check(temp_streams, error);
}

void temp_streams_close(struct temp_streams *temp_streams)
{
    if (temp_streams->fd >= 0)
        close(temp_streams->fd);
}

int temp_streams_check(const struct temp_streams *temp_streams, error_text *error)
{
    int failure = __atomic_load_n(&temp_streams->failure, __ATOMIC_RELAXED);

    if (!failure)
        return 0;
    return fail(error, -failure,
                "cannot use a temporary file in %s: %s; set TMPDIR to another folder",
                temp_streams->folder, strerror(failure));
}

static bool is_whole(struct temp_streams *temp_streams, ssize_t done, size_t size)
{
    if (done != (ssize_t)size)
        __atomic_store_n(&temp_streams->failure, done < 0 ? errno : ENOSPC, __ATOMIC_RELAXED);
    return done == (ssize_t)size;
}

static bool put(struct temp_streams *temp_streams, const void *data, size_t size, uint64_t at)
{
    return is_whole(temp_streams, pwrite(temp_streams->fd, data, size, (off_t)at), size);
}

static bool get(struct temp_streams *temp_streams, void *data, size_t size, uint64_t at)
{
    return is_whole(temp_streams, pread(temp_streams->fd, data, size, (off_t)at), size);
}

static ssize_t write_block(void *cookie, const char *data, size_t size)
{
    struct temp_stream *chain = cookie;
    struct temp_streams *temp_streams = chain->temp_streams;
    const struct block_head head = {.size = size};
    uint64_t at = __atomic_fetch_add(&temp_streams->size, sizeof(head) + size, __ATOMIC_RELAXED);

    if (!put(temp_streams, &head, sizeof(head), at) ||
        !put(temp_streams, data, size, at + sizeof(head)) ||
        (chain->last && !put(temp_streams, &at, sizeof(at), chain->last)))
        return 0;
    chain->first = chain->first ? chain->first : at;
    chain->last = at;
    return (ssize_t)size;
}

static ssize_t read_block(void *cookie, char *data, size_t size)
{
    struct temp_stream *chain = cookie;
    struct block_head head;

    while (!chain->read_left) {
        if (!chain->read_next)
            return 0;
        if (!get(chain->temp_streams, &head, sizeof(head), chain->read_next))
            return -1;
        chain->read_at = chain->read_next + sizeof(head);
        chain->read_left = head.size;
        chain->read_next = head.next;
    }
    size = MIN(size, chain->read_left);
    if (!get(chain->temp_streams, data, size, chain->read_at))
        return -1;
    chain->read_at += size;
    chain->read_left -= size;
    return (ssize_t)size;
}

FILE *temp_stream_writer(struct temp_streams *temp_streams, struct temp_stream *chain)
{
    chain->temp_streams = temp_streams;
    return fopencookie(chain, "w", (cookie_io_functions_t){.write = write_block});
}

static void rewind_chain(struct temp_streams *temp_streams, struct temp_stream *chain)
{
    chain->temp_streams = temp_streams;
    chain->read_left = 0;
    chain->read_next = chain->first;
}

FILE *temp_stream_reader(struct temp_streams *temp_streams, struct temp_stream *chain)
{
    rewind_chain(temp_streams, chain);
    return fopencookie(chain, "r", (cookie_io_functions_t){.read = read_block});
}

void temp_stream_copy(struct temp_streams *temp_streams, struct temp_stream *chain, FILE *out)
{
    char bytes[BUFSIZ];
    ssize_t size;

    rewind_chain(temp_streams, chain);
    while (!ferror(out) && (size = read_block(chain, bytes, sizeof(bytes))) > 0)
        fwrite(bytes, 1, (size_t)size, out);
}
