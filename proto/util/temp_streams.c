/* Each stream is a linked list of blocks in the file. Writers share only the file's size. */
#include "proto/util/temp_streams.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

struct block_head {
    uint64_t next, size;
};

int temp_streams_open(struct temp_streams *file, error_text *error)
{
    const char *folder = secure_getenv("TMPDIR");
    char path[PATH_MAX];

    *file = (struct temp_streams){.size = 1, .folder = folder && *folder ? folder : "/tmp"};
    snprintf(path, sizeof(path), "%s/rankscope-XXXXXX", file->folder);
    file->fd = mkostemp(path, O_CLOEXEC);
    if (file->fd < 0)
        file->failure = errno;
    else
        unlink(path);
    return temp_streams_check(file, error);
}

void temp_streams_close(struct temp_streams *file)
{
    close_if_open(file->fd);
}

int temp_streams_check(const struct temp_streams *file, error_text *error)
{
    int failure = __atomic_load_n(&file->failure, __ATOMIC_RELAXED);

    if (!failure)
        return 0;
    return fail(error, -failure,
                "cannot use a temporary file in %s: %s; set TMPDIR to another folder", file->folder,
                strerror(failure));
}

/* stdio cannot carry the error to the caller, so it is also kept for temp_streams_check(). */
static int check_transfer(struct temp_streams *file, ssize_t done, size_t size)
{
    int failure = done < 0 ? errno : ENOSPC;

    if (done == (ssize_t)size)
        return 0;
    __atomic_store_n(&file->failure, failure, __ATOMIC_RELAXED);
    return -failure;
}

static int write_at(struct temp_streams *file, const void *data, size_t size, uint64_t at)
{
    return check_transfer(file, pwrite(file->fd, data, size, (off_t)at), size);
}

static int read_at(struct temp_streams *file, void *data, size_t size, uint64_t at)
{
    return check_transfer(file, pread(file->fd, data, size, (off_t)at), size);
}

static ssize_t write_block(void *cookie, const char *data, size_t size)
{
    struct temp_stream *chain = cookie;
    struct temp_streams *file = chain->temp_streams;
    const struct block_head head = {.size = size};
    uint64_t at = __atomic_fetch_add(&file->size, sizeof(head) + size, __ATOMIC_RELAXED);

    if (write_at(file, &head, sizeof(head), at) || write_at(file, data, size, at + sizeof(head)))
        return 0;
    if (chain->last && write_at(file, &at, sizeof(at), chain->last))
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
        if (read_at(chain->temp_streams, &head, sizeof(head), chain->read_next))
            return -1;
        chain->read_at = chain->read_next + sizeof(head);
        chain->read_left = head.size;
        chain->read_next = head.next;
    }
    size = MIN(size, chain->read_left);
    if (read_at(chain->temp_streams, data, size, chain->read_at))
        return -1;
    chain->read_at += size;
    chain->read_left -= size;
    return (ssize_t)size;
}

FILE *temp_stream_writer(struct temp_streams *file, struct temp_stream *chain)
{
    chain->temp_streams = file;
    return fopencookie(chain, "w", (cookie_io_functions_t){.write = write_block});
}

static void rewind_chain(struct temp_streams *file, struct temp_stream *chain)
{
    chain->temp_streams = file;
    chain->read_left = 0;
    chain->read_next = chain->first;
}

FILE *temp_stream_reader(struct temp_streams *file, struct temp_stream *chain)
{
    rewind_chain(file, chain);
    return fopencookie(chain, "r", (cookie_io_functions_t){.read = read_block});
}

void temp_stream_copy(struct temp_streams *file, struct temp_stream *chain, FILE *out)
{
    char bytes[BUFSIZ];
    ssize_t size;

    rewind_chain(file, chain);
    while (!ferror(out) && (size = read_block(chain, bytes, sizeof(bytes))) > 0)
        fwrite(bytes, 1, (size_t)size, out);
}
