/* Parses and validates a config, because Kineto silently drops one with a bad line or value. */
#include "plugin/frontends/dynolog/kineto/config.h"

#include "proto/util/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Kineto checks a new config's start time about a second after it receives the config. */
#define NOTICE_NS (1100 * MS_NS)
#define MAX_LINES 256
#define MAX_PATH_BYTES 1024
#define MAX_UNIX_MS (INT64_MAX / MS_NS / 2)

#define STORED(member, unit) offsetof(struct kineto_options, member), unit

/* The keys that are known to be harmless in another user's trainer. */
static const struct key {
    const char *name;
    enum {
        KEY_NUMBER,
        KEY_UNIX_MS,
        KEY_SWITCH,
        KEY_PATH,
        KEY_TEXT
    } type;
    size_t offset; /* of the int64_t in kineto_options that is set to the value times `unit` */
    int64_t unit;  /* 0 if the value is not stored */
} keys[] = {
    {"ACTIVITIES_DURATION_MSECS", KEY_NUMBER, STORED(duration_ns, MS_NS)},
    {"ACTIVITIES_DURATION_SECS", KEY_NUMBER, STORED(duration_ns, SECOND_NS)},
    {"ACTIVITIES_ITERATIONS", KEY_NUMBER, STORED(iterations, 1)},
    {"ACTIVITIES_WARMUP_PERIOD_SECS", KEY_NUMBER, STORED(warmup_ns, SECOND_NS)},
    {"PROFILE_START_TIME", KEY_UNIX_MS, STORED(start_unix_ns, MS_NS)},
    {"ACTIVITIES_WARMUP_ITERATIONS", .type = KEY_NUMBER},
    {"PROFILE_START_ITERATION", .type = KEY_NUMBER},
    {"PROFILE_START_ITERATION_ROUNDUP", .type = KEY_NUMBER},
    {"PROFILE_MEMORY_DURATION_MSECS", .type = KEY_NUMBER},
    {"ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB", .type = KEY_NUMBER},
    {"PROFILE_REPORT_INPUT_SHAPES", .type = KEY_SWITCH},
    {"PROFILE_WITH_STACK", .type = KEY_SWITCH},
    {"PROFILE_WITH_FLOPS", .type = KEY_SWITCH},
    {"PROFILE_WITH_MODULES", .type = KEY_SWITCH},
    {"PROFILE_PROFILE_MEMORY", .type = KEY_SWITCH},
    {"PROFILE_MEMORY", .type = KEY_SWITCH},
    {"ACTIVITIES_LOG_FILE", .type = KEY_PATH},
    {"ACTIVITY_TYPES", .type = KEY_TEXT},
    {"REQUEST_TRACE_ID", .type = KEY_TEXT},
    {"REQUEST_GROUP_TRACE_ID", .type = KEY_TEXT},
};

/* The values that ACTIVITY_TYPES may have in PyTorch 2.13 and earlier releases. */
static const char *const activity_types[] = {
    "cpu_op",
    "user_annotation",
    "gpu_user_annotation",
    "gpu_memcpy",
    "gpu_memset",
    "kernel",
    "external_correlation",
    "cuda_runtime",
    "cuda_driver",
    "cpu_instant_event",
    "python_function",
    "overhead",
    "mtia_runtime",
    "mtia_ccp_events",
    "mtia_insight",
    "mtia_counters",
    "mtia_workloadd",
    "cuda_sync",
    "cuda_event",
    "glow_runtime",
    "cuda_profiler_range",
    "hpu_op",
    "xpu_runtime",
    "xpu_driver",
    "xpu_scope_profiler",
    "collective_comm",
    "privateuse1_runtime",
    "privateuse1_driver",
};

static const struct key *find_key(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (!strcmp(keys[i].name, name))
            return &keys[i];
    return NULL;
}

static char *trim(char *text)
{
    char *end = text + strlen(text);

    while (end > text && strchr(" \t", end[-1]))
        *--end = '\0';
    return text + strspn(text, " \t");
}

static struct kineto_line *find(const struct kineto_config *config, const char *key)
{
    BUFFER_EACH(struct kineto_line, line, &config->lines)
        if (!strcmp(line->key, key))
            return line;
    return NULL;
}

static int add_line(struct kineto_config *config, char *text, error_text *error)
{
    *strchrnul(text, '#') = '\0';
    text = trim(text);
    if (!*text)
        return 0;
    char *equals = strchr(text, '=');
    if (!equals || strchr(equals + 1, '='))
        return fail(error, -EINVAL, "Kineto needs exactly one = in a line, unlike \"%.100s\"",
                    text);
    *equals = '\0';
    struct kineto_line line = {trim(text), trim(equals + 1)};
    struct kineto_line *earlier = find(config, line.key);
    if (earlier) {
        config->lines.size -= sizeof(line);
        memmove(earlier, earlier + 1,
                config->lines.size - (size_t)((char *)earlier - (char *)config->lines.data));
    }
    if (BUFFER_COUNT(&config->lines, struct kineto_line) >= MAX_LINES)
        return fail(error, -E2BIG, "the config has more than %d keys", MAX_LINES);
    return buffer_append(&config->lines, &line, sizeof(line)) ? 0 : fail_memory(error);
}

int kineto_config_parse(struct kineto_config *config, const char *text, size_t size,
                        error_text *error)
{
    int result = 0;

    *config = (struct kineto_config){0};
    if (size > KINETO_MAX_CONFIG_BYTES)
        return fail(error, -E2BIG, "the config is longer than 8 KiB");
    for (size_t i = 0; i < size; i++)
        if ((unsigned char)text[i] < ' ' && text[i] != '\n' && text[i] != '\t')
            return fail(error, -EINVAL, "the config has the control character 0x%02x", text[i]);
    config->text = strndup(text, size);
    if (!config->text)
        return fail_memory(error);
    for (char *rest = config->text; rest && !result;)
        result = add_line(config, strsep(&rest, "\n"), error);
    return result;
}

void kineto_config_free(struct kineto_config *config)
{
    free(config->text);
    buffer_free(&config->lines);
    config->text = NULL;
}

const char *kineto_config_get(const struct kineto_config *config, const char *key)
{
    const struct kineto_line *line = find(config, key);

    return line ? line->value : NULL;
}

int kineto_config_number(const struct kineto_config *config, const char *key, int64_t max,
                         int64_t *value, error_text *error)
{
    const char *text = kineto_config_get(config, key);
    uint64_t number;

    if (!text || !*text)
        return 0;
    if (!text_to_number(text, (uint64_t)max, &number))
        return fail(error, -EINVAL, "%s must be a whole number from 0 to %lld, not \"%.40s\"", key,
                    (long long)max, text);
    *value = (int64_t)number;
    return 0;
}

int kineto_config_switch(const struct kineto_config *config, const char *key, bool *value,
                         error_text *error)
{
    static const char *const words[] = {"false", "true", "no", "yes", "f", "t", "n", "y", "0", "1"};
    const char *text = kineto_config_get(config, key);

    if (!text || !*text)
        return 0;
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (!strcasecmp(text, words[i])) {
            *value = i % 2;
            return 0;
        }
    return fail(error, -EINVAL, "%s must be true or false, not \"%.40s\"", key, text);
}

const char *kineto_config_unknown_key(const struct kineto_config *config)
{
    BUFFER_EACH(const struct kineto_line, line, &config->lines)
        if (!find_key(line->key))
            return line->key;
    return NULL;
}

/* Lines take effect in their order, as two keys set the duration and two the file. */
static int read_line(struct kineto_options *options, const struct kineto_config *config,
                     const struct kineto_line *line, error_text *error)
{
    const struct key *key = find_key(line->key);
    int64_t number = 0;
    bool on = false;
    int result;

    if (!key || key->type == KEY_TEXT)
        return 0;
    if (!*line->value)
        return fail(error, -EINVAL, "%s has no value", key->name);
    if (key->type == KEY_PATH) {
        if (strlen(line->value) > MAX_PATH_BYTES)
            return fail(error, -ENAMETOOLONG, "%s is longer than %d bytes", key->name,
                        MAX_PATH_BYTES);
        options->log_file = line->value;
        return 0;
    }
    if (key->type == KEY_SWITCH)
        result = kineto_config_switch(config, key->name, &on, error);
    else
        result = kineto_config_number(
            config, key->name, key->type == KEY_UNIX_MS ? MAX_UNIX_MS : INT32_MAX, &number, error);
    if (key->unit)
        *(int64_t *)((char *)options + key->offset) = number * key->unit;
    if (on && !strcmp(key->name, "PROFILE_MEMORY")) {
        options->is_memory_snapshot = true;
        options->log_file = NULL;
    }
    return result;
}

static bool is_activity_type(const char *name, size_t length)
{
    for (size_t i = 0; i < COUNT_OF(activity_types); i++)
        if (strlen(activity_types[i]) == length && !strncasecmp(name, activity_types[i], length))
            return true;
    return false;
}

int kineto_config_check_effect(const struct kineto_config *config, error_text *warning,
                               error_text *error)
{
    const char *name = kineto_config_get(config, "ACTIVITY_TYPES");
    bool is_enabled = true;
    int result = kineto_config_switch(config, "ACTIVITIES_ENABLED", &is_enabled, error);

    if (!is_enabled)
        return fail(error, -EINVAL, "with ACTIVITIES_ENABLED off, Kineto writes no trace");
    while (name) {
        name += strspn(name, ", \t");
        if (!*name)
            break;
        size_t length = strcspn(name, ",");
        while (strchr(" \t", name[length - 1]))
            length--;
        if (!is_activity_type(name, length))
            error_format(warning,
                         "ACTIVITY_TYPES has \"%.*s\", which PyTorch 2.13 lacks; a Kineto without "
                         "that type may write no file",
                         (int)MIN(length, 64), name);
        name += length;
    }
    return result;
}

int kineto_options_read(struct kineto_options *options, const struct kineto_config *config,
                        error_text *error)
{
    int result = 0;

    *options = (struct kineto_options){.duration_ns = 500 * MS_NS, .warmup_ns = 5 * SECOND_NS};
    BUFFER_EACH(const struct kineto_line, line, &config->lines)
        if (!result)
            result = read_line(options, config, line, error);
    /* Without a step to start at, Kineto goes by time. */
    if (!kineto_config_get(config, "PROFILE_START_ITERATION"))
        options->iterations = 0;
    return result;
}

bool kineto_options_are_late(const struct kineto_options *options, int64_t unix_ns)
{
    return options->start_unix_ns && !options->iterations && !options->is_memory_snapshot &&
           options->start_unix_ns < unix_ns + NOTICE_NS + options->warmup_ns;
}

void kineto_options_file(const struct kineto_options *options, pid_t own_pid, char path[PATH_MAX])
{
    const char *name = options->log_file;

    if (!name) {
        snprintf(path, PATH_MAX,
                 options->is_memory_snapshot ? "/tmp/memory_snapshot_%d.pickle"
                                             : "/tmp/libkineto_activities_%d.json",
                 own_pid);
        return;
    }
    const char *suffix = strstr(name, ".pt.trace.json");
    if (!suffix)
        suffix = strstr(name, ".json");
    if (suffix)
        snprintf(path, PATH_MAX, "%.*s_%d%s", (int)(suffix - name), name, own_pid, suffix);
    else
        snprintf(path, PATH_MAX, "%s", name);
}
