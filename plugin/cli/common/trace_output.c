/* Creates or replaces a private trace file, and writes it. */
#include "plugin/cli/common/trace_output.h"

#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/inputs.h"
#include "proto/util/disk_room.h"

#include <fcntl.h>
#include <string.h>

#define PRIVATE_MODE 0600
/* The disk space that stays reserved for the trace's ending. */
#define END_BYTES (4 * KIB)

struct trace_output {
    const char *path;
    int fd;
    int open_result; /* not 0 if the file could not be created; every write then fails */
    uint64_t size;   /* what has been written */
    uint64_t start;  /* the size of a file that standard output appends to */
    bool is_regular; /* not a pipe or a device */
    bool is_stdout;  /* standard output, whose mode is never changed */
    bool is_new;     /* we have created the file */
    bool has_old;    /* the file existed, and is still untouched */
};

static bool is_out_of_room(int number)
{
    return number == ENOSPC || number == EDQUOT;
}

struct trace_output *trace_output_open(const char *path)
{
    struct trace_output *output = cli_calloc(1, sizeof(*output));
    struct stat status;
    bool exists = !stat(path, &status);

    output->path = path;
    output->is_stdout = !strcmp(path, "-") || (exists && file_is_standard_output(&status));
    if (output->is_stdout) {
        output->fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    } else {
        output->fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, PRIVATE_MODE);
        output->is_new = output->fd >= 0;
        if (!output->is_new && errno == EEXIST)
            output->fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, PRIVATE_MODE);
    }
    if (output->fd < 0 && is_out_of_room(errno)) {
        output->open_result = -errno;
        return output;
    }
    if (output->fd < 0 || fstat(output->fd, &status))
        cli_die("cannot write %s: %s; choose another file with -o", path, strerror(errno));
    if (isatty(output->fd))
        cli_die("a trace is not text, and %s is a terminal; name a file with -o", path);
    output->is_regular = S_ISREG(status.st_mode);
    if (output->is_stdout)
        output->start = (uint64_t)status.st_size;
    else
        output->has_old = output->is_regular && !output->is_new;
    return output;
}

/*
 * Unlinks the open file and creates an empty one in its place, so a symbolic link to it still
 * works. Uses the folder's descriptor, since anyone who may write to a parent folder could swap a
 * link into the path. If the old file cannot be unlinked, this fails and leaves it open.
 */
static int recreate(struct trace_output *output, const struct stat *old)
{
    char *target = realpath(output->path, NULL);
    int result = -EPERM;
    struct stat named;

    if (!target)
        return -errno;
    char *name = strrchr(target, '/');
    *name++ = '\0';
    int folder = open(*target ? target : "/", O_PATH | O_DIRECTORY | O_CLOEXEC);
    bool is_old = folder >= 0 && !fstatat(folder, name, &named, AT_SYMLINK_NOFOLLOW) &&
                  files_are_same(&named, old);
    if (is_old && !unlinkat(folder, name, 0)) {
        close(output->fd);
        output->fd = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, PRIVATE_MODE);
        output->open_result = output->fd < 0 ? -errno : 0;
        result = 0;
    }
    close_if_open(folder);
    free(target);
    return result;
}

/* A file that others could read is replaced and not reused, since they may have it open. */
static int replace_old(struct trace_output *output, error_text *error)
{
    struct stat old;

    if (fstat(output->fd, &old))
        return fail_errno(error, "cannot write %s", output->path);
    bool is_own = old.st_uid == geteuid();
    bool is_private = is_own && !(old.st_mode & (S_IRWXG | S_IRWXO));
    if (!is_private && !recreate(output, &old))
        return 0;
    if (!is_own)
        return fail(error, -EPERM, "cannot replace %s, which another user owns and could read",
                    output->path);
    if (!is_private && fchmod(output->fd, PRIVATE_MODE))
        return fail_errno(error, "cannot make %s private", output->path);
    /* An empty file is not truncated, since ext4 flushes a truncated file when it is closed. */
    if (old.st_size && ftruncate(output->fd, 0))
        return fail_errno(error, "cannot write %s", output->path);
    return 0;
}

static int prepare(struct trace_output *output, error_text *error)
{
    int result = output->has_old ? replace_old(output, error) : 0;

    if (result)
        return result;
    output->has_old = false;
    if (output->open_result)
        return fail(error, output->open_result, "cannot write %s: %s", output->path,
                    strerror(-output->open_result));
    return 0;
}

int trace_output_truncate(struct trace_output *output, uint64_t size)
{
    off_t offset = (off_t)(output->start + size);

    if (!output->is_regular)
        return -ESPIPE;
    if (size >= output->size)
        return 0;
    if (ftruncate(output->fd, offset))
        return -errno;
    output->size = size;
    return lseek(output->fd, offset, SEEK_SET) < 0 ? -errno : 0;
}

int trace_output_write(struct trace_output *output, const void *data, size_t size,
                       error_text *error)
{
    uint64_t size_before = output->size;
    int result = prepare(output, error);

    for (size_t done = 0; !result && done < size;) {
        ssize_t count = write(output->fd, (const char *)data + done, size - done);

        if (count < 0 && errno != EINTR)
            result = fail_errno(error, "cannot write %s", output->path);
        done += (size_t)MAX(count, 0);
        output->size += (size_t)MAX(count, 0);
    }
    if (result)
        trace_output_truncate(output, size_before);
    return result;
}

int trace_output_write_if_room(struct trace_output *output, const void *data, size_t size,
                               error_text *error)
{
    off_t end = (off_t)(output->start + output->size);
    int result = prepare(output, error);

    if (result || !size)
        return result;
    result = disk_room_check(output->fd, size + END_BYTES, error);
    if (result)
        return result;
    if (output->is_regular)
        result = fallocate(output->fd, FALLOC_FL_KEEP_SIZE, end, (off_t)(size + END_BYTES));
    /* Where fallocate() is not supported, the write itself finds out. */
    if (result && is_out_of_room(errno))
        return fail_errno(error, "cannot write %s", output->path);
    return trace_output_write(output, data, size, error);
}

uint64_t trace_output_size(const struct trace_output *output)
{
    return output->size;
}

bool trace_output_is_named_file(const struct trace_output *output)
{
    return output->is_regular && !output->is_stdout;
}

/* Truncating a file to its own size frees the blocks that fallocate() has reserved. */
static void release_reserved_blocks(const struct trace_output *output)
{
    struct stat status;

    if (!output->is_regular || !output->size || fstat(output->fd, &status))
        return;
    if ((uint64_t)status.st_size == output->start + output->size &&
        !ftruncate(output->fd, status.st_size))
        lseek(output->fd, status.st_size, SEEK_SET);
}

int trace_output_close(struct trace_output *output, error_text *error)
{
    int result = 0;

    release_reserved_blocks(output);
    if (output->fd >= 0 && close(output->fd))
        result = fail_errno(error, "cannot write %s", output->path);
    if (output->is_new && !output->size)
        unlink(output->path);
    free(output);
    return result;
}
