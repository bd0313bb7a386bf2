/* Reads without stdio, whose buffer would keep a copy of a secret. */
#include "proto/util/small_file.h"

#include <fcntl.h>

int small_file_read(const char *what, const char *path, char *text, size_t size,
                    struct stat *status, error_text *error)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | (status ? O_NONBLOCK : 0)), length = 0;
    bool has_failed = fd < 0 || (status && fstat(fd, status));

    while (!has_failed && (!status || S_ISREG(status->st_mode))) {
        ssize_t count = read(fd, text + length, size - 1 - (size_t)length);

        has_failed = count < 0;
        if (count <= 0)
            break;
        length += (int)count;
    }
    text[length] = '\0';
    if (has_failed)
        length = fail_errno(error, "cannot read %s%s%s", what, *what ? " " : "", path);
    close_if_open(fd);
    return length;
}
