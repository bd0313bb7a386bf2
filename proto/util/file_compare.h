/* Compares files, by identity or by content. */
#pragma once

#include <stdbool.h>
#include <sys/stat.h>

bool files_are_same(const struct stat *a, const struct stat *b);
/* Reads both regular files from their offsets to their ends. False if either cannot be read. */
bool files_have_same_bytes(int a, int b);
