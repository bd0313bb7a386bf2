/* Unbuffered writing of a trace file. */
#include "plugin/cli/output.h"

#include "plugin/cli/cli.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

void output_open(struct output *output, const char *path)
{
    bool is_file = strcmp(path, "-") != 0;
    struct stat status;

    *output = (struct output){.path = path, .is_new = is_file && lstat(path, &status)};
    output->fd = is_file ? open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666)
                         : fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    if (output->fd < 0)
        cli_die("cannot write %s: %s; choose another file with -o", path, strerror(errno));
    if (isatty(output->fd))
        cli_die("a trace is not text, and %s is a terminal; name a file with -o", path);
    /* Not a file that is empty already: ext4 writes a truncated one out when it is closed. */
    output->must_empty =
        is_file && !fstat(output->fd, &status) && S_ISREG(status.st_mode) && status.st_size;
}

void output_abandon(struct output *output)
{
    if (output->is_new && !output->size)
        unlink(output->path);
}

int output_write(struct output *output, const void *data, size_t size, error_text *error)
{
    if (output->must_empty && ftruncate(output->fd, 0))
        return fail_errno(error, "cannot write %s", output->path);
    output->must_empty = false;
    for (size_t done = 0; done < size;) {
        ssize_t count = write(output->fd, (const char *)data + done, size - done);

        if (count < 0 && errno != EINTR)
            return fail_errno(error, "cannot write %s", output->path);
        done += (size_t)MAX(count, 0);
        output->size += (size_t)MAX(count, 0);
    }
    return 0;
}

int output_close(struct output *output, error_text *error)
{
    return close(output->fd) ? fail_errno(error, "cannot write %s", output->path) : 0;
}
