/*
 * The table of the monitor's settings. A row gives the key of the configuration file, the flag of
 * `rankscope serve` with its help, the default, and the values that are accepted.
 */
#pragma once

#include "plugin/core/config.h"

enum setting_type {
    SETTING_SWITCH,
    SETTING_NUMBER,
    SETTING_DURATION,
    SETTING_SIZE,
    SETTING_TEXT,
    SETTING_PATH,
    SETTING_ABSOLUTE_PATH,
    SETTING_CHOICE,
    SETTING_CUSTOM,
};

struct setting {
    const char *name;         /* the key; the flag has - for _ */
    const char *argument;     /* stands for the value in --help */
    const char *default_text; /* NULL: the member is zero, unless config_load() computes it */
    const char *help;         /* --help adds the default */
    size_t offset, size;      /* of the member of struct config */
    const char *noun;         /* what to call its values in an error message */
    enum setting_type type;

    /* The rest is optional. */
    bool is_secret;             /* a wrong value may be a password, and is not quoted */
    bool argument_is_optional;  /* the flag alone means "on" */
    const char *min, *max;      /* of a number, size or duration, written as a user would */
    const char *const *choices; /* in the order of the member's enum; ends with NULL */
    const char *on_choice;      /* if set, "on" and "true" select it; "false" means "off" */
    int (*parse)(const char *text, struct config *config); /* of SETTING_CUSTOM */
    const char *forbidden;              /* text that the value must not contain */
    bool (*is_valid)(const char *text); /* a check on top of the type's */
    const char *expected;               /* replaces the default words after "must be" */
};

extern const struct setting setting_table[];
extern const size_t setting_count;

/* NULL if there is no such key. */
const struct setting *setting_find(const char *name, size_t length);
/* Whether the setting takes only a JSON string, and refuses a number or a boolean as its text. */
bool setting_needs_string(const struct setting *setting);
/* Stores the value in `config`, or returns -EINVAL. */
int setting_parse(const struct setting *setting, const char *text, struct config *config);
/* Describes what the setting accepts in place of `value`, and returns -EINVAL. */
int setting_refuse(const struct setting *setting, const char *value, const char *source,
                   error_text *error);
