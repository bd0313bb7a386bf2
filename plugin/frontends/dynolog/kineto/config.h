/* The KEY=VALUE text that dynolog carries to a trainer, read as Kineto reads it. */
#pragma once

#include "proto/util/base.h"
#include "proto/util/buffer.h"

#include <limits.h>
#include <sys/types.h>

#define KINETO_MAX_CONFIG_BYTES (8 * KIB)
/* Without a start time, Kineto begins this long after its warm-up. */
#define KINETO_SLACK_NS (2 * SECOND_NS)

struct kineto_line {
    const char *key, *value;
};

struct kineto_config {
    char *text;
    struct buffer lines; /* of struct kineto_line, in order; a repeated key keeps its last line */
};

/* Refuses control characters, and lines that Kineto cannot parse. Free `config` even on failure. */
int kineto_config_parse(struct kineto_config *config, const char *text, size_t size,
                        error_text *error);
void kineto_config_free(struct kineto_config *config);
/* NULL if the key is absent. */
const char *kineto_config_get(const struct kineto_config *config, const char *key);
/* These leave `*value` alone if the key is absent or empty, and name the key in their error. */
int kineto_config_number(const struct kineto_config *config, const char *key, int64_t max,
                         int64_t *value, error_text *error);
int kineto_config_switch(const struct kineto_config *config, const char *key, bool *value,
                         error_text *error);
/* The first key that is not known to be harmless in another user's trainer, or NULL. */
const char *kineto_config_unknown_key(const struct kineto_config *config);
/* Refuses a config that turns the trace off. An unknown activity type only sets `warning`. */
int kineto_config_check_effect(const struct kineto_config *config, error_text *warning,
                               error_text *error);

/* What a config asks of Kineto, with Kineto's defaults. */
struct kineto_options {
    const char *log_file;  /* borrowed from the config; NULL for Kineto's own choice */
    int64_t start_unix_ns; /* 0: as soon as Kineto has warmed up */
    int64_t duration_ns, warmup_ns;
    int64_t iterations; /* 0: the window is `duration_ns` long */
    bool is_memory_snapshot;
};

/* Refuses a value that Kineto would refuse. */
int kineto_options_read(struct kineto_options *options, const struct kineto_config *config,
                        error_text *error);
/* Whether Kineto would drop a config received at `unix_ns`, having too little time to warm up. */
bool kineto_options_are_late(const struct kineto_options *options, int64_t unix_ns);
/* The file that a process writes, given its pid in its own PID namespace. */
void kineto_options_file(const struct kineto_options *options, pid_t own_pid, char path[PATH_MAX]);
