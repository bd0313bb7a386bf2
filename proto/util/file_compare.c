/* Compares two files by device and inode, or byte by byte. */
#include "proto/util/file_compare.h"

#include <string.h>
#include <unistd.h>

bool files_are_same(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

bool files_have_same_bytes(int a, int b)
{
    char a_bytes[16384], b_bytes[sizeof(a_bytes)];
    ssize_t size;

    do {
        size = read(a, a_bytes, sizeof(a_bytes));
        if (size < 0 || read(b, b_bytes, sizeof(b_bytes)) != size)
            return false;
        if (memcmp(a_bytes, b_bytes, (size_t)size) != 0)
            return false;
    } while (size);
    return true;
}
