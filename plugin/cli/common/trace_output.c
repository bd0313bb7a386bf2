/* Unbuffered writing of a trace file. */
#include "plugin/cli/common/trace_output.h"

#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/inputs.h"
#include "proto/util/disk_room.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PRIVATE_MODE 0600
#define END_BYTES (4 * KIB)

static bool is_out_of_room(int number)
{
    return number == ENOSPC || number == EDQUOT;
}

void output_open(struct output *output, const char *path)
{
    struct stat status;
    bool exists = !stat(path, &status);

    *output = (struct output){.path = path};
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
        output->open_errno = errno;
        return;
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
}

void output_abandon(struct output *output)
{
    if (output->is_new && !output->size)
        unlink(output->path);
}

/* Through the folder's descriptor, since whoever may write above it could swap a link in. */
static bool recreate_in(struct output *output, int folder, const char *name, const struct stat *old)
{
    struct stat named;

    if (fstatat(folder, name, &named, AT_SYMLINK_NOFOLLOW))
        return false;
    if (!files_are_same(&named, old) || unlinkat(folder, name, 0))
        return false;
    close(output->fd);
    output->fd = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, PRIVATE_MODE);
    output->open_errno = output->fd < 0 ? errno : 0;
    return true;
}

/* A link stays a link. False, with the old file still open, if its folder does not allow it. */
static bool recreate(struct output *output, const struct stat *old)
{
    char *target = realpath(output->path, NULL), *slash;
    bool is_removed;
    int folder;

    if (!target)
        return false;
    slash = strrchr(target, '/');
    *slash = '\0';
    folder = open(*target ? target : "/", O_PATH | O_DIRECTORY | O_CLOEXEC);
    is_removed = folder >= 0 && recreate_in(output, folder, slash + 1, old);
    if (folder >= 0)
        close(folder);
    free(target);
    return is_removed;
}

/* Others may have an older file open, so one that they could read makes way for a new one. */
static int replace_old(struct output *output, error_text *error)
{
    struct stat old;
    bool is_own, is_private;

    if (fstat(output->fd, &old))
        return fail_errno(error, "cannot write %s", output->path);
    is_own = old.st_uid == geteuid();
    is_private = is_own && !(old.st_mode & (S_IRWXG | S_IRWXO));
    if (!is_private && recreate(output, &old))
        return 0;
    if (!is_own)
        return fail(error, -EPERM, "cannot replace %s, which another user owns and could read",
                    output->path);
    if (!is_private && fchmod(output->fd, PRIVATE_MODE))
        return fail_errno(error, "cannot make %s private", output->path);
    /* Not a file that is empty already: ext4 writes a truncated one out when it is closed. */
    if (old.st_size && ftruncate(output->fd, 0))
        return fail_errno(error, "cannot write %s", output->path);
    return 0;
}

static int prepare(struct output *output, error_text *error)
{
    int result = output->has_old ? replace_old(output, error) : 0;

    if (result)
        return result;
    output->has_old = false;
    if (output->open_errno)
        return fail(error, -output->open_errno, "cannot write %s: %s", output->path,
                    strerror(output->open_errno));
    return 0;
}

bool output_truncate(struct output *output, uint64_t size)
{
    off_t offset = (off_t)(output->start + size);

    if (!output->is_regular || output->has_old)
        return false;
    if (ftruncate(output->fd, offset))
        return false;
    output->size = size;
    return lseek(output->fd, offset, SEEK_SET) == offset;
}

int output_write(struct output *output, const void *data, size_t size, error_text *error)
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
    if (result && output->size > size_before)
        output_truncate(output, size_before);
    return result;
}

/* Where fallocate() is not supported, the write itself finds out. */
static int allocate(struct output *output, size_t size, error_text *error)
{
    if (!output->is_regular)
        return 0;
    if (!fallocate(output->fd, FALLOC_FL_KEEP_SIZE, (off_t)(output->start + output->size),
                   (off_t)size))
        return 0;
    if (!is_out_of_room(errno))
        return 0;
    return fail_errno(error, "cannot write %s", output->path);
}

int output_write_if_room(struct output *output, const void *data, size_t size, error_text *error)
{
    int result = prepare(output, error);

    if (result || !size)
        return result;
    result = disk_room_check(output->fd, size + END_BYTES, error);
    if (!result)
        result = allocate(output, size + END_BYTES, error);
    if (!result)
        result = output_write(output, data, size, error);
    return result;
}

/* Truncating gives back what allocate() has set aside. */
static void release_spare_blocks(struct output *output)
{
    struct stat status;

    if (fstat(output->fd, &status))
        return;
    if (output->size && (uint64_t)status.st_size == output->start + output->size)
        output_truncate(output, output->size);
}

int output_close(struct output *output, error_text *error)
{
    if (output->fd < 0)
        return 0;
    release_spare_blocks(output);
    return close(output->fd) ? fail_errno(error, "cannot write %s", output->path) : 0;
}
