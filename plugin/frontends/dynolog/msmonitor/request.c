/* Parses the options. dyno always sends them all, so unsupported ones may have their default. */
#include "plugin/frontends/dynolog/msmonitor/request.h"

#include "proto/util/text.h"

#include <string.h>
#include <strings.h>

#define MAX_KEPT_FILES 100000
#define ON_DEVICE_KINDS                                                                            \
    (KIND_BIT(RANKSCOPE_KERNEL) | KIND_BIT(RANKSCOPE_DEVICE_TASK) |                                \
     KIND_BIT(RANKSCOPE_DEVICE_BLOCK))
#define NPU_KINDS                                                                                  \
    (ON_DEVICE_KINDS | KIND_BIT(RANKSCOPE_API) | KIND_BIT(RANKSCOPE_COMMUNICATION) |               \
     KIND_BIT(RANKSCOPE_MARKER))

struct key {
    const char *name;
    const char *flag, *only; /* for an unsupported option: dyno's flag, and the one value allowed */
};

static const struct key monitor_keys[] = {
    {.name = "NPU_MONITOR_START"},
    {.name = "NPU_MONITOR_STOP"},
    {.name = "REPORT_INTERVAL_S"},
    {.name = "DURATION"},
    {.name = "MSPTI_ACTIVITY_KIND"},
    {.name = "NPU_MONITOR_LOG_FILE"},
    {.name = "NPU_MONITOR_EXPORT_TYPE"},
    {.name = "JSONL_ROTATE_LOG_LINES"},
    {.name = "JSONL_ROTATE_LOG_FILES"},
    {.name = "NPU_MONITOR_FILTER"},
    {0},
};

static const struct key trace_keys[] = {
    {.name = "ACTIVITIES_LOG_FILE"},
    {.name = "ACTIVITIES_ITERATIONS"},
    {.name = "ACTIVITIES_DURATION_MSECS"},
    {.name = "PROFILE_START_TIME"},
    {.name = "PROFILE_START_ITERATION"},
    {.name = "PROFILE_START_STEP"},
    {.name = "PROFILE_ACTIVITIES"},
    {.name = "PROFILE_WITH_STACK"},
    {.name = "PROFILE_IS_RANK"},
    {.name = "PROFILE_RANK_LIST"},
    /* These three accept any value, because rankscope always writes in the background, leaves no
     * raw data, and records markers. */
    {.name = "PROFILE_ASYNC_MODE"},
    {.name = "PROFILE_DATA_SIMPLIFICATION"},
    {.name = "PROFILE_MSPROF_TX"},
    {"PROFILE_RECORD_SHAPES", "record-shapes", "false"},
    {"PROFILE_PROFILE_MEMORY", "profile-memory", "false"},
    {"PROFILE_WITH_FLOPS", "with-flops", "false"},
    {"PROFILE_WITH_MODULES", "with-modules", "false"},
    {"PROFILE_ANALYSE", "analyse", "false"},
    {"PROFILE_PROFILER_LEVEL", "profiler-level", "Level0"},
    {"PROFILE_AIC_METRICS", "aic-metrics", "AiCoreNone"},
    {"PROFILE_L2_CACHE", "l2-cache", "false"},
    {"PROFILE_OP_ATTR", "op-attr", "false"},
    {"PROFILE_GC_DETECT_THRESHOLD", "gc-detect-threshold", "None"},
    {"PROFILE_EXPORT_TYPE", "export-type", "Text"},
    {"PROFILE_HOST_SYS", "host-sys", "None"},
    {"PROFILE_SYS_IO", "sys-io", "false"},
    {"PROFILE_SYS_INTERCONNECTION", "sys-interconnection", "false"},
    {"PROFILE_MSTX_DOMAIN_INCLUDE", "mstx-domain-include", "None"},
    {"PROFILE_MSTX_DOMAIN_EXCLUDE", "mstx-domain-exclude", "None"},
    {0},
};

static bool is_monitor(const struct kineto_config *config)
{
    return kineto_config_get(config, "NPU_MONITOR_START") ||
           kineto_config_get(config, "NPU_MONITOR_STOP");
}

bool msmonitor_is_request(const struct kineto_config *config)
{
    return is_monitor(config) || kineto_config_get(config, "PROFILE_START_STEP") ||
           kineto_config_get(config, "PROFILE_ACTIVITIES");
}

static const char *text_or(const struct kineto_config *config, const char *key,
                           const char *otherwise)
{
    const char *text = kineto_config_get(config, key);

    return text && *text ? text : otherwise;
}

/* Reports all the unsupported flags at once, to spare the user a try for each. */
static int check_keys(const struct kineto_config *config, const struct key *keys, error_text *error)
{
    char refused[400] = "";
    size_t used = 0;

    BUFFER_EACH(const struct kineto_line, line, &config->lines) {
        const struct key *key = keys;

        while (key->name && strcmp(key->name, line->key) != 0)
            key++;
        if (!key->name)
            return fail(error, -ENOTSUP, "rankscope does not know the option %.100s", line->key);
        if (key->only && strcasecmp(key->only, line->value) != 0)
            used += (size_t)snprintf(refused + used, sizeof(refused) - used, "%s--%s",
                                     used ? ", " : "", key->flag);
    }
    return used ? fail(error, -ENOTSUP, "rankscope cannot honour %s; leave that out", refused) : 0;
}

static char *next_word(char **rest, const char *separator)
{
    char *word = strsep(rest, separator);

    if (!word)
        return NULL;
    for (char *end = word + strlen(word); end > word && end[-1] == ' ';)
        *--end = '\0';
    return word + strspn(word, " ");
}

static int read_kind(const char *flag, const char *name, uint32_t *kind, error_text *error)
{
    /* HCCL is Ascend's collective library, and its operations are our Communication records. */
    const char *wanted = strcmp(name, "Hccl") ? name : "Communication";

    for (*kind = 0; *kind < MSMONITOR_KIND_COUNT; ++*kind)
        if (!strcmp(msmonitor_kinds[*kind].name, wanted))
            return 0;
    return fail(error, -ENOTSUP,
                "%s: rankscope cannot record \"%.64s\"; it has Marker, Kernel, Communication, "
                "Hccl, API, AclAPI, NodeAPI and RuntimeAPI",
                flag, name);
}

static int read_filter(struct msmonitor_rule *rule, char *rest, error_text *error)
{
    for (char *words; (words = next_word(&rest, ";"));) {
        const char *name = next_word(&words, ":");
        uint32_t kind = 0, before = rule->word_count;

        if (!*name && !words)
            continue;
        if (words && read_kind("--filter", name, &kind, error))
            return -ENOTSUP;
        for (const char *word; (word = next_word(&words, ","));) {
            if (rule->word_count == MSMONITOR_MAX_WORDS ||
                strlen(word) >= sizeof(rule->words->text))
                return fail(error, -E2BIG, "--filter may have %d words of up to %zu bytes",
                            MSMONITOR_MAX_WORDS, sizeof(rule->words->text) - 1);
            rule->words[rule->word_count].kind = kind;
            memcpy(rule->words[rule->word_count].text, word, strlen(word) + 1);
            rule->word_count += *word != '\0';
        }
        if (rule->word_count == before)
            return fail(error, -EINVAL, "--filter must be Kind:word,word;Kind:word, not \"%.64s\"",
                        name);
    }
    return 0;
}

static int read_rule(struct msmonitor_rule *rule, const struct kineto_config *config,
                     error_text *error)
{
    char text[KINETO_MAX_CONFIG_BYTES + 1], *rest = text;
    int64_t interval_s = 0;
    uint32_t kind;

    if (kineto_config_number(config, "REPORT_INTERVAL_S", UINT32_MAX, &interval_s, error))
        return -EINVAL;
    rule->interval_s = (uint32_t)interval_s;
    snprintf(text, sizeof(text), "%s", text_or(config, "MSPTI_ACTIVITY_KIND", "Marker"));
    for (const char *name; (name = next_word(&rest, ",")); rule->kinds |= 1U << kind)
        if (read_kind("--mspti-activity-kind", name, &kind, error))
            return -ENOTSUP;
    snprintf(text, sizeof(text), "%s", text_or(config, "NPU_MONITOR_FILTER", ""));
    return read_filter(rule, text, error);
}

static int read_output(struct msmonitor_output *output, const struct kineto_config *config,
                       error_text *error)
{
    const char *type = text_or(config, "NPU_MONITOR_EXPORT_TYPE", "DB");
    const char *files = text_or(config, "JSONL_ROTATE_LOG_FILES", "-1");
    const char *lines = text_or(config, "JSONL_ROTATE_LOG_LINES", "");
    uint64_t number = 0;

    output->is_database = !strcasecmp(type, "DB");
    if (!output->is_database && strcasecmp(type, "Jsonl") != 0)
        return fail(error, -EINVAL, "--export-type must be DB or Jsonl, not \"%.40s\"", type);
    if (strcmp(files, "-1") != 0 && (!text_to_number(files, MAX_KEPT_FILES, &number) || number < 2))
        return fail(error, -EINVAL, "--json-rotate-log-files must be -1, or from 2 to %d",
                    MAX_KEPT_FILES);
    output->kept_files = (uint32_t)number;
    number = MSMONITOR_DEFAULT_LINES;
    if (*lines && (!text_to_number(lines, 500000, &number) || number < 100))
        return fail(error, -EINVAL, "--json-rotate-log-lines must be from 100 to 500000");
    output->lines_per_file = (uint32_t)number;
    return read_rule(&output->rule, config, error);
}

static int read_monitor(struct msmonitor_request *request, const struct kineto_config *config,
                        error_text *error)
{
    const char *duration = text_or(config, "DURATION", "0");
    bool starts = false, stops = false;
    char with_unit[64];

    if (kineto_config_switch(config, "NPU_MONITOR_START", &starts, error) ||
        kineto_config_switch(config, "NPU_MONITOR_STOP", &stops, error))
        return -EINVAL;
    request->verb = starts ? MSMONITOR_START : MSMONITOR_CHANGE;
    request->directory = text_or(config, "NPU_MONITOR_LOG_FILE", "");
    /* Skip the other options, so that a bad one cannot keep a recording from being stopped. */
    if (stops) {
        request->verb = MSMONITOR_STOP;
        return 0;
    }
    if (snprintf(with_unit, sizeof(with_unit), "%ss", duration) >= (int)sizeof(with_unit) ||
        !text_to_duration(with_unit, &request->duration_ns))
        return fail(error, -EINVAL, "--duration must be a number of seconds, not \"%.40s\"",
                    duration);
    if (check_keys(config, monitor_keys, error))
        return -ENOTSUP;
    return read_output(&request->output, config, error);
}

static int read_ranks(struct msmonitor_request *request, const char *list, error_text *error)
{
    char text[KINETO_MAX_CONFIG_BYTES + 1], *rest = text;
    uint64_t rank;

    snprintf(text, sizeof(text), "%s", list);
    for (const char *word; (word = next_word(&rest, ","));) {
        if (!text_to_number(word, UINT32_MAX, &rank))
            return fail(error, -EINVAL, "--rank-list: \"%.40s\" is no rank", word);
        if (!buffer_append(&request->ranks, &(uint32_t){(uint32_t)rank}, sizeof(uint32_t)))
            return fail_memory(error);
    }
    return 0;
}

static int read_trace(struct msmonitor_request *request, const struct kineto_config *config,
                      error_text *error)
{
    const char *activities = text_or(config, "PROFILE_ACTIVITIES", "CPU,NPU");
    const char *ranks = text_or(config, "PROFILE_RANK_LIST", "None");
    bool has_start_step = strcmp(text_or(config, "PROFILE_START_STEP", "-1"), "-1") != 0;
    struct kineto_options window;

    request->verb = MSMONITOR_TRACE;
    request->start_step = -1;
    if (check_keys(config, trace_keys, error) || kineto_options_read(&window, config, error) ||
        kineto_config_switch(config, "PROFILE_WITH_STACK", &request->with_stacks, error))
        return -EINVAL;
    if (has_start_step &&
        kineto_config_number(config, "PROFILE_START_STEP", INT64_MAX, &request->start_step, error))
        return -EINVAL;
    request->directory = window.log_file ?: "";
    request->iterations = window.iterations;
    request->start_unix_ns = window.iterations ? 0 : window.start_unix_ns;
    request->duration_ns = window.iterations ? 0 : window.duration_ns;
    if (!request->iterations && !request->duration_ns)
        return fail(error, -EINVAL, "the window is empty; give --iterations");
    request->with_device = strcmp(activities, "CPU") != 0;
    if (!request->with_device)
        request->kinds = ALL_KINDS & ~ON_DEVICE_KINDS;
    else if (!strcmp(activities, "NPU"))
        request->kinds = NPU_KINDS | KIND_BIT(RANKSCOPE_SAMPLE);
    else if (strcmp(activities, "CPU,NPU") != 0 && strcmp(activities, "NPU,CPU") != 0)
        return fail(error, -EINVAL, "--activities must be CPU, NPU or both, not \"%.40s\"",
                    activities);
    if (!request->with_stacks)
        request->kinds &= ~KIND_BIT(RANKSCOPE_SAMPLE);
    return strcmp(ranks, "None") ? read_ranks(request, ranks, error) : 0;
}

int msmonitor_request_read(struct msmonitor_request *request, const struct kineto_config *config,
                           error_text *error)
{
    *request = (struct msmonitor_request){0};
    return (is_monitor(config) ? read_monitor : read_trace)(request, config, error);
}
