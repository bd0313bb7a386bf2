/* A file of one line, USER:PASSWORD, that only its owner and its group may read. */
#pragma once

#include "proto/util/base.h"

struct credentials {
    char user[256], password[1024];
};

/* No error shows what the file holds. */
int credentials_read(struct credentials *credentials, const char *path, error_text *error);
