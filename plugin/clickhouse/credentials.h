/* A file of one line, USER:PASSWORD, that only its owner and its group may read. */
#pragma once

#include "proto/util/base.h"

struct credentials {
    char user[256], password[1024];
};

/* On failure `credentials` is unchanged. No error message shows the file's content. */
int credentials_read(struct credentials *credentials, const char *path, error_text *error);
