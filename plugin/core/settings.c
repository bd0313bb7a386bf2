/*
 * The parsers of the settings' types, then those of the few settings with a syntax of their own,
 * then the table. To add a setting, add a member to struct config and a row to the table.
 */
#include "plugin/core/settings.h"

#include "bpf/shared.h"
#include "ipc/device_sources.h"
#include "proto/util/host_list.h"
#include "proto/util/text.h"

#include <arpa/inet.h>
#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define DYNOLOG_PORT 1778
#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define QUOTE(number) #number
#define TEXT_OF(macro) QUOTE(macro)

/* The index of the word, ignoring case, or -EINVAL. */
static int find_word(const char *text, const char *const *words)
{
    for (int i = 0; words[i]; i++)
        if (!strcasecmp(text, words[i]))
            return i;
    return -EINVAL;
}

static bool is_on(const char *text)
{
    return find_word(text, WORDS("on", "true")) >= 0;
}

static bool is_off(const char *text)
{
    return find_word(text, WORDS("off", "false")) >= 0;
}

static int to_quantity(enum setting_type type, const char *text, uint64_t *value)
{
    size_t length = strlen(text);
    char digits[24];

    if (type == SETTING_DURATION)
        return text_to_duration(text, (int64_t *)value) ? 0 : -EINVAL;
    if (type == SETTING_SIZE)
        return text_to_size(text, value) ? 0 : -EINVAL;
    if (length >= sizeof(digits))
        return -EINVAL;
    /* Programs that write JSON often give 512 as 512.0. */
    if (length > 2 && !strcmp(text + length - 2, ".0"))
        length -= 2;
    snprintf(digits, sizeof(digits), "%.*s", (int)length, text);
    return text_to_number(digits, UINT64_MAX, value) ? 0 : -EINVAL;
}

static int parse_quantity(const struct setting *setting, const char *text, uint64_t *value)
{
    uint64_t min = 0, max = UINT64_MAX;

    if (setting->min && to_quantity(setting->type, setting->min, &min))
        return -EINVAL;
    if (setting->max && to_quantity(setting->type, setting->max, &max))
        return -EINVAL;
    if (to_quantity(setting->type, text, value))
        return -EINVAL;
    return *value >= min && *value <= max ? 0 : -EINVAL;
}

static int parse_text(const char *text, char *out, size_t size)
{
    return *text && snprintf(out, size, "%s", text) < (int)size ? 0 : -EINVAL;
}

static int parse_choice(const struct setting *setting, const char *text, int *index)
{
    if (setting->on_choice && is_on(text))
        text = setting->on_choice;
    else if (setting->on_choice && is_off(text))
        text = "off";
    *index = find_word(text, setting->choices);
    return *index < 0 ? -EINVAL : 0;
}

static int parse_group(const char *text, struct config *config)
{
    size_t size = MIB; /* for the names of the group's users */
    char *strings = malloc(size);
    struct group entry, *found = NULL;
    uint64_t number;

    if (strings)
        getgrnam_r(text, &entry, strings, size, &found);
    free(strings);
    if (found)
        number = entry.gr_gid;
    else if (!text_to_number(text, NO_GROUP - 1, &number))
        return -EINVAL;
    config->group = (gid_t)number;
    return 0;
}

static int parse_dynolog_user(const char *text, struct config *config)
{
    char strings[16 * KIB];
    struct passwd entry, *found = NULL;
    uint64_t number;

    getpwnam_r(text, &entry, strings, sizeof(strings), &found);
    if (found)
        number = entry.pw_uid;
    else if (!text_to_number(text, (uid_t)-2, &number))
        return -EINVAL;
    config->dynolog_user = (uid_t)number;
    return 0;
}

static int parse_dynolog(const char *text, struct config *config)
{
    bool is_switch = is_on(text) || is_off(text);
    uint64_t port = DYNOLOG_PORT;

    if (!is_switch && !text_to_number(text, UINT16_MAX, &port))
        return -EINVAL;
    config->dynolog = !is_off(text);
    config->dynolog_port = (uint16_t)port;
    return 0;
}

static int parse_metrics(const char *text, struct config *config)
{
    const char *colon = strrchr(text, ':');
    uint64_t port;

    config->metrics = !is_off(text);
    if (!config->metrics)
        return 0;
    if (!colon || !text_to_number(colon + 1, UINT16_MAX, &port))
        return -EINVAL;
    config->metrics_port = (uint16_t)port;

    bool is_bracketed = *text == '[' && colon[-1] == ']';
    int length = (int)(colon - text) - 2 * is_bracketed;
    if (length >= (int)sizeof(config->metrics_host))
        return -EINVAL;
    snprintf(config->metrics_host, sizeof(config->metrics_host), "%.*s", length,
             text + is_bracketed);
    if (is_bracketed)
        return length ? 0 : -EINVAL;
    return strpbrk(config->metrics_host, ":[]/") ? -EINVAL : 0;
}

static int parse_listen(const char *text, struct config *config)
{
    struct table hosts = {0};
    char any_address[32];
    uint64_t port;

    *config->listen = '\0';
    if (is_off(text))
        return 0;
    if (is_on(text)) {
        text = "0.0.0.0";
    } else if (text_to_number(text, UINT64_MAX, &port)) {
        snprintf(any_address, sizeof(any_address), "0.0.0.0:%.20s", text);
        text = any_address;
    }
    int result = host_list_parse(&hosts, text, NULL);
    if (result || table_count(&hosts) != 1)
        result = -EINVAL;
    else
        snprintf(config->listen, sizeof(config->listen), "%s",
                 (const char *)table_key(table_oldest(&hosts)));
    table_clear(&hosts);
    return result;
}

static int parse_clickhouse(const char *text, struct config *config)
{
    *config->clickhouse = '\0';
    if (is_off(text))
        return 0;
    return is_on(text) ? -EINVAL : parse_text(text, config->clickhouse, sizeof(config->clickhouse));
}

static bool is_power_of_two_size(const char *text)
{
    uint64_t bytes;

    return text_to_size(text, &bytes) && powerof2(bytes);
}

static bool is_numeric_address(const char *text)
{
    struct in6_addr address;

    return inet_pton(AF_INET, text, &address) == 1 || inet_pton(AF_INET6, text, &address) == 1;
}

/* Catches USER:PASSWORD given in place of the file that holds it. */
static bool looks_like_path(const char *text)
{
    return *text == '/' || !strchr(text, ':');
}

/* A row's type and member. It does not compile if the member has another C type. */
/* clang-format off */
#define MEMBER(row_type, c_type, member) /* NOLINTNEXTLINE(bugprone-macro-parentheses) */ \
    .offset = _Generic(((struct config *)0)->member, c_type: offsetof(struct config, member)), \
    .size = sizeof(((struct config *)0)->member), .type = (row_type)
/* clang-format on */
#define SWITCH(member) MEMBER(SETTING_SWITCH, bool, member), .noun = "true or false"
#define NUMBER(member) MEMBER(SETTING_NUMBER, uint64_t, member), .noun = "a whole number"
#define DURATION(member) MEMBER(SETTING_DURATION, int64_t, member), .noun = "a time"
#define SIZE(member) MEMBER(SETTING_SIZE, uint64_t, member), .noun = "a size"
#define TEXT(member) MEMBER(SETTING_TEXT, char *, member), .noun = "text"
#define PATH(member) MEMBER(SETTING_PATH, char *, member), .noun = "a path"
#define ABSOLUTE_PATH(member)                                                                      \
    MEMBER(SETTING_ABSOLUTE_PATH, char *, member), .noun = "a path that begins with /"
#define CHOICE(member, ...) MEMBER(SETTING_CHOICE, int, member), .choices = WORDS(__VA_ARGS__)
#define CUSTOM(function, text) .type = SETTING_CUSTOM, .parse = (function), .expected = (text)

/* Name, argument, default, help, type and member, then what is optional. */
const struct setting setting_table[] = {
    {"socket", "PATH", NULL, "Default: $RANKSCOPE_SOCKET, or " RANKSCOPE_DEFAULT_SOCKET,
     PATH(socket)},
    {"group", "GROUP", NULL, "Its members may see every user's trainers",
     CUSTOM(parse_group, "the name or number of a group")},
    {"store_size", "SIZE", "48MiB", "Of the flight recorder", SIZE(store_bytes), .min = "1MiB",
     .max = "1024GiB", .expected = "a size from 1MiB to 1024GiB, such as 48MiB"},
    {"step_table_size", "SIZE", "256MiB", "The most that the step table's rows may take",
     SIZE(step_table_bytes), .min = "1MiB", .max = "1024GiB",
     .expected = "a size from 1MiB to 1024GiB, such as 256MiB"},
    {"ring_size", "SIZE", "2MiB", "Of each of the 16 kernel rings", SIZE(ring_bytes),
     .min = "64KiB", .max = "256MiB", .is_valid = is_power_of_two_size,
     .expected = "a power of two from 64KiB to 256MiB, such as 2MiB"},
    {"max_trainers", "N", TEXT_OF(PROBE_LEASES), "Running at once", NUMBER(max_trainers),
     .min = "1", .max = TEXT_OF(PROBE_LEASES)},
    {"sum_below", "TIME", "100us", "Shorter kernel events become Sum records",
     DURATION(sum_below_ns), .max = "100ms",
     .expected = "a time with its unit, up to 100ms, such as 100us"},
    {"keep_exited", "TIME", "1h", "How long an exited trainer's records stay",
     DURATION(keep_exited_ns)},
    {"sample_period", "TIME", "400ms",
     "How often to read a trainer's Python stack; 0s: only when a trace asks",
     DURATION(sample_period_ns), .max = "1h"},
    {"scheduler", "on|off", "on", "Record off-CPU spans and interrupts when no trace asks",
     SWITCH(scheduler)},
    {"memory", "on|off", "on", "Record faults, swap, reclaim and compaction when no trace asks",
     SWITCH(memory)},
    {"private", "on|off", "off", "Other users may register only the monitor's descendants",
     SWITCH(is_private)},
    {"bpf", "MODE", "auto", "auto, required or off", CHOICE(bpf, "auto", "required", "off")},
    {"device", "SOURCE", "off",
     "Keep a live device source on when no trace asks: " LIVE_SOURCE_CHOICES,
     CHOICE(device, LIVE_SOURCE_WORDS), .on_choice = "auto"},

    {"triggers", "WHICH", "all", "Log a verdict by itself on all faults, only on hangs, or off",
     CHOICE(triggers, "all", "hangs", "off"), .on_choice = "all"},
    {"incident_dir", "PATH", NULL,
     "Where the triggers save traces (" STATE_FOLDER "/incidents for the usual socket)",
     ABSOLUTE_PATH(incident_dir)},
    {"incident_quota", "SIZE", "256MiB", "For the triggers' traces together; 0 saves none",
     SIZE(incident_bytes), .expected = "a size, such as 256MiB, or 0"},
    {"incident_interval", "TIME", "5m", "The least time between two saved traces of a job",
     DURATION(incident_interval_ns)},

    {"dynolog", "PORT", "off",
     "Take dynolog's place for dyno and PyTorch, on port 1778 or as --dynolog=PORT",
     CUSTOM(parse_dynolog, "true, false or a port"), .argument_is_optional = true},
    {"dynolog_address", "ADDRESS", NULL, "Where dyno is answered; :: is everywhere (loopback)",
     TEXT(dynolog_address), .is_valid = is_numeric_address,
     .expected = "a numeric address, such as 10.0.0.5 or ::"},
    {"dynolog_sockets", "PATH", NULL,
     "The trainers' KINETO_IPC_SOCKET_DIR (the monitor's own, else the abstract name)",
     ABSOLUTE_PATH(dynolog_sockets), .expected = "a path that begins with /, under 100 bytes"},
    {"dynolog_dir", "PATH", "/tmp", "Files that dyno's requests name must be under it",
     ABSOLUTE_PATH(dynolog_dir), .forbidden = "/..",
     .expected = "a path that begins with / and has no .."},
    {"dynolog_user", "USER", NULL, "Runs a real dynolog, which may then speak for every trainer",
     CUSTOM(parse_dynolog_user, "the name or number of a user")},

    {"metrics", "ADDRESS:PORT", "off", "Serve metrics for Prometheus; :PORT is every address",
     CUSTOM(parse_metrics, "ADDRESS:PORT, such as :9778, 10.0.0.5:9778 or [::1]:9778, or off")},
    {"metrics_token_file", "FILE", NULL,
     "Has the bearer token that a scrape must send; needed off loopback (none)",
     PATH(metrics_token_file), .expected = "the path of a file with the token"},
    {"metrics_public", "on|off", "off",
     "With no token, show every user's jobs to whoever reaches the metrics",
     SWITCH(metrics_public)},
    {"interval", "TIME", "5s", "How often metrics are brought up to date", DURATION(interval_ns),
     .min = "100ms", .max = "10m"},

    {"listen", "ADDRESS", "off", "Answer --hosts there, over TLS, such as 0.0.0.0 or [::]:9743",
     CUSTOM(parse_listen, "true, false, a port or an address, such as 10.0.0.5 or [::]:9743")},
    {"tls_cert", "FILE", "/etc/rankscope/tls/node.crt", "This node's certificate", PATH(tls_cert)},
    {"tls_key", "FILE", "/etc/rankscope/tls/node.key", "This node's key", PATH(tls_key)},
    {"tls_ca", "FILE", "/etc/rankscope/tls/ca.crt", "Its clients may see every user's trainers",
     PATH(tls_ca)},
    {"tls_crl", "FILE", NULL, "The CA's list of revoked certificates", PATH(tls_crl)},

    {"clickhouse", "URL", "off", "Send each rank's steps, and findings, to this server",
     CUSTOM(parse_clickhouse, "a URL, such as https://HOST:8443, or off"), .is_secret = true},
    {"clickhouse_database", "NAME", "rankscope", "Where schema.sql's tables are",
     TEXT(clickhouse_database), .forbidden = " ", .expected = "the name of a database"},
    {"clickhouse_credentials", "FILE", NULL, "Has one line, USER:PASSWORD (none)",
     PATH(clickhouse_credentials), .is_valid = looks_like_path, .is_secret = true,
     .expected = "the path of a file with USER:PASSWORD"},
    {"clickhouse_ca", "FILE", NULL, "Who signed the server's certificate (the system's CAs)",
     PATH(clickhouse_ca), .expected = "the path of a PEM file"},
    {"clickhouse_flush", "TIME", "10s", "The average time between inserts",
     DURATION(clickhouse_flush_ns), .min = "100ms", .max = "1h"},
    {"clickhouse_spool", "PATH", NULL,
     "Where rows wait (" STATE_FOLDER "/spool for the usual socket)",
     ABSOLUTE_PATH(clickhouse_spool)},
    {"clickhouse_spool_size", "SIZE", "256MiB", "Past it, the oldest rows are dropped",
     SIZE(clickhouse_spool_bytes), .min = "1MiB", .max = "4GiB"},

    {"log_level", "LEVEL", "info", "error, warning, info or debug",
     CHOICE(log_level, "error", "warning", "info", "debug")},
};

const size_t setting_count = COUNT_OF(setting_table);

const struct setting *setting_find(const char *name, size_t length)
{
    for (size_t i = 0; i < setting_count; i++)
        if (strlen(setting_table[i].name) == length && !memcmp(setting_table[i].name, name, length))
            return &setting_table[i];
    return NULL;
}

bool setting_needs_string(const struct setting *setting)
{
    return setting->type == SETTING_TEXT || setting->type == SETTING_PATH ||
           setting->type == SETTING_ABSOLUTE_PATH;
}

int setting_parse(const struct setting *setting, const char *text, struct config *config)
{
    void *member = (char *)config + setting->offset;

    if (setting->forbidden && strstr(text, setting->forbidden))
        return -EINVAL;
    if (setting->is_valid && !setting->is_valid(text))
        return -EINVAL;
    switch (setting->type) {
    case SETTING_SWITCH:
        *(bool *)member = is_on(text);
        return is_on(text) || is_off(text) ? 0 : -EINVAL;
    case SETTING_NUMBER:
    case SETTING_DURATION:
    case SETTING_SIZE:
        return parse_quantity(setting, text, member);
    case SETTING_TEXT:
    case SETTING_PATH:
        return parse_text(text, member, setting->size);
    case SETTING_ABSOLUTE_PATH:
        return *text == '/' ? parse_text(text, member, setting->size) : -EINVAL;
    case SETTING_CHOICE:
        return parse_choice(setting, text, member);
    default:
        return setting->parse(text, config);
    }
}

/* As "a, b or c". */
static void list_choices(const char *const *choices, char *out, size_t size)
{
    snprintf(out, size, "%s", choices[0]);
    for (size_t i = 1; choices[i]; i++)
        snprintf(out + strlen(out), size - strlen(out), "%s%s", choices[i + 1] ? ", " : " or ",
                 choices[i]);
}

static void describe_values(const struct setting *setting, char *out, size_t size)
{
    const char *noun = setting->noun;

    if (setting->expected)
        snprintf(out, size, "%s", setting->expected);
    else if (setting->choices)
        list_choices(setting->choices, out, size);
    else if (setting->max)
        snprintf(out, size, "%s from %s to %s", noun, setting->min ?: "0", setting->max);
    else if (setting->min)
        snprintf(out, size, "%s of at least %s", noun, setting->min);
    else if (setting->type == SETTING_DURATION && setting->default_text)
        snprintf(out, size, "%s with its unit, such as %s", noun, setting->default_text);
    else
        snprintf(out, size, "%s", noun);
}

int setting_refuse(const struct setting *setting, const char *value, const char *source,
                   error_text *error)
{
    char expected[128];

    describe_values(setting, expected, sizeof(expected));
    if (setting->is_secret)
        return fail(error, -EINVAL, "%s: \"%s\" must be %s", source, setting->name, expected);
    return fail(error, -EINVAL, "%s: \"%s\" must be %s, not %.100s", source, setting->name,
                expected, value);
}
