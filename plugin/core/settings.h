/* The settings by name. A flag and a key of the file go through the same code. */
#pragma once

#include "plugin/core/config.h"

struct config_key {
    const char *name;
    bool (*set)(struct config *config, const char *text);
    const char *expected;
    bool only_text; /* a JSON number is a mistake, although it could be read as one */
};

/* `where` begins the message. NULL if there is no such key. */
const struct config_key *config_key_find(const char *name, size_t length, const char *where,
                                         error_text *error);
/* Says what the key takes in place of `shown`, and returns -EINVAL. */
int config_key_refuse(const struct config_key *key, const char *shown, const char *where,
                      error_text *error);
