/* Parses and checks the value of each setting. */
#include "plugin/core/settings.h"

#include "bpf/shared.h"
#include "ipc/live.h"
#include "ipc/transport/sp.h"
#include "proto/util/host_list.h"
#include "proto/util/text.h"

#include <arpa/inet.h>
#include <grp.h>
#include <pwd.h>
#include <rankscope/monitor.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#define DYNOLOG_PORT 1778
#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

static bool one_of(const char *text, const char *const *words, int *index)
{
    for (*index = 0; words[*index]; ++*index)
        if (!strcasecmp(text, words[*index]))
            return true;
    return false;
}

static bool parse_switch(const char *text, bool *value)
{
    int index;
    bool known = one_of(text, WORDS("false", "true", "off", "on"), &index);

    *value = index % 2;
    return known;
}

static bool set_socket(struct config *config, const char *text)
{
    return *text && snprintf(config->socket, sizeof(config->socket), "%s", text) <
                        (int)sizeof(config->socket);
}

static bool set_group(struct config *config, const char *text)
{
    size_t size = MIB; /* for the members' names */
    char *members = malloc(size);
    struct group entry, *found = NULL;
    uint64_t number;

    if (members)
        getgrnam_r(text, &entry, members, size, &found);
    free(members);
    if (found)
        number = entry.gr_gid;
    else if (!text_to_number(text, NO_GROUP - 1, &number))
        return false;
    config->group = (gid_t)number;
    return true;
}

static bool set_store_size(struct config *config, const char *text)
{
    return text_to_size(text, &config->store_bytes) && config->store_bytes >= MIB &&
           config->store_bytes <= MIB * MIB;
}

static bool set_ring_size(struct config *config, const char *text)
{
    return text_to_size(text, &config->ring_bytes) && config->ring_bytes >= 64 * KIB &&
           config->ring_bytes <= 256 * MIB && powerof2(config->ring_bytes);
}

static bool set_max_trainers(struct config *config, const char *text)
{
    char digits[16];
    size_t length = strcspn(text, ".");

    /* Programs that write JSON often give 512 as 512.0. */
    snprintf(digits, sizeof(digits), "%.*s", (int)length, text);
    return (!text[length] || !strcmp(text + length, ".0")) &&
           text_to_number(digits, PROBE_LEASES, &config->max_trainers) && config->max_trainers;
}

static bool set_sum_below(struct config *config, const char *text)
{
    return text_to_duration(text, &config->sum_below_ns) && config->sum_below_ns <= 100 * MS_NS;
}

static bool set_keep_exited(struct config *config, const char *text)
{
    return text_to_duration(text, &config->keep_exited_ns);
}

static bool set_scheduler(struct config *config, const char *text)
{
    return parse_switch(text, &config->scheduler);
}

static bool set_memory(struct config *config, const char *text)
{
    return parse_switch(text, &config->memory);
}

static bool set_private(struct config *config, const char *text)
{
    return parse_switch(text, &config->is_private);
}

static bool set_bpf(struct config *config, const char *text)
{
    return one_of(text, WORDS("auto", "required", "off"), &config->bpf);
}

static bool set_device(struct config *config, const char *text)
{
    bool on;

    if (!parse_switch(text, &on))
        return one_of(text, WORDS(LIVE_SOURCE_WORDS), &config->device);
    config->device = on ? LIVE_AUTO : LIVE_NONE;
    return true;
}

static bool set_triggers(struct config *config, const char *text)
{
    bool on;

    if (!parse_switch(text, &on))
        return one_of(text, WORDS("all", "hangs"), &config->triggers);
    config->triggers = on ? TRIGGERS_ALL : TRIGGERS_OFF;
    return true;
}

static bool parse_directory(const char *text, char *out, size_t size)
{
    return *text == '/' && snprintf(out, size, "%s", text) < (int)size;
}

static bool set_incident_dir(struct config *config, const char *text)
{
    return parse_directory(text, config->incident_dir, sizeof(config->incident_dir));
}

static bool set_dynolog_dir(struct config *config, const char *text)
{
    return !strstr(text, "/..") &&
           parse_directory(text, config->dynolog_dir, sizeof(config->dynolog_dir));
}

static bool set_incident_quota(struct config *config, const char *text)
{
    return text_to_size(text, &config->incident_bytes);
}

static bool set_incident_interval(struct config *config, const char *text)
{
    return text_to_duration(text, &config->incident_interval_ns);
}

static bool set_dynolog(struct config *config, const char *text)
{
    uint64_t port = DYNOLOG_PORT;
    bool is_switch = parse_switch(text, &config->dynolog);

    if (!is_switch && !text_to_number(text, UINT16_MAX, &port))
        return false;
    config->dynolog |= !is_switch;
    config->dynolog_port = (uint16_t)port;
    return true;
}

static bool set_dynolog_address(struct config *config, const char *text)
{
    struct in6_addr address;

    snprintf(config->dynolog_address, sizeof(config->dynolog_address), "%s", text);
    return inet_pton(AF_INET, text, &address) == 1 || inet_pton(AF_INET6, text, &address) == 1;
}

static bool set_dynolog_sockets(struct config *config, const char *text)
{
    return *text == '/' && snprintf(config->dynolog_sockets, sizeof(config->dynolog_sockets), "%s",
                                    text) < (int)sizeof(config->dynolog_sockets);
}

static bool set_metrics(struct config *config, const char *text)
{
    const char *colon = strrchr(text, ':');
    bool is_bracketed = colon && *text == '[' && colon[-1] == ']';
    uint64_t port;

    if (!colon || !text_to_number(colon + 1, UINT16_MAX, &port))
        return parse_switch(text, &config->metrics) && !config->metrics;
    config->metrics = true;
    config->metrics_port = (uint16_t)port;
    return snprintf(config->metrics_host, sizeof(config->metrics_host), "%.*s",
                    (int)(colon - text) - 2 * is_bracketed,
                    text + is_bracketed) < (int)sizeof(config->metrics_host) &&
           (is_bracketed ? *config->metrics_host : !strpbrk(config->metrics_host, ":[]/"));
}

static bool set_interval(struct config *config, const char *text)
{
    return text_to_duration(text, &config->interval_ns) && config->interval_ns >= 100 * MS_NS &&
           config->interval_ns <= 600 * SECOND_NS;
}

static bool set_dynolog_user(struct config *config, const char *text)
{
    char strings[16 * KIB];
    struct passwd entry, *found = NULL;
    uint64_t number;

    getpwnam_r(text, &entry, strings, sizeof(strings), &found);
    if (found)
        number = entry.pw_uid;
    else if (!text_to_number(text, (uid_t)-2, &number))
        return false;
    config->dynolog_user = (uid_t)number;
    return true;
}

static bool set_listen(struct config *config, const char *text)
{
    struct table hosts = {0};
    bool on = true, is_good;
    char everywhere[32];
    uint64_t port;

    if (text_to_number(text, UINT64_MAX, &port)) {
        snprintf(everywhere, sizeof(everywhere), "0.0.0.0:%.20s", text);
        text = everywhere;
    } else if (parse_switch(text, &on)) {
        text = "0.0.0.0";
    } else {
        on = true;
    }
    is_good = !on || (!host_list_parse(&hosts, text, NULL) && table_count(&hosts) == 1);
    snprintf(config->listen, sizeof(config->listen), "%s",
             on && is_good ? (const char *)table_key(table_oldest(&hosts)) : "");
    table_clear(&hosts);
    return is_good;
}

static bool parse_path(const char *text, char *out, size_t size)
{
    return *text && snprintf(out, size, "%s", text) < (int)size;
}

static bool set_metrics_token_file(struct config *config, const char *text)
{
    return parse_path(text, config->metrics_token_file, sizeof(config->metrics_token_file));
}

static bool set_metrics_public(struct config *config, const char *text)
{
    return parse_switch(text, &config->metrics_public);
}

static bool set_tls_cert(struct config *config, const char *text)
{
    return parse_path(text, config->tls_cert, sizeof(config->tls_cert));
}

static bool set_tls_key(struct config *config, const char *text)
{
    return parse_path(text, config->tls_key, sizeof(config->tls_key));
}

static bool set_tls_ca(struct config *config, const char *text)
{
    return parse_path(text, config->tls_ca, sizeof(config->tls_ca));
}

static bool set_tls_crl(struct config *config, const char *text)
{
    return parse_path(text, config->tls_crl, sizeof(config->tls_crl));
}

static bool set_clickhouse(struct config *config, const char *text)
{
    bool on;

    *config->clickhouse = '\0';
    return parse_switch(text, &on)
               ? !on
               : parse_path(text, config->clickhouse, sizeof(config->clickhouse));
}

static bool set_clickhouse_database(struct config *config, const char *text)
{
    return !strchr(text, ' ') &&
           parse_path(text, config->clickhouse_database, sizeof(config->clickhouse_database));
}

static bool set_clickhouse_credentials(struct config *config, const char *text)
{
    return (*text == '/' || !strchr(text, ':')) &&
           parse_path(text, config->clickhouse_credentials, sizeof(config->clickhouse_credentials));
}

static bool set_clickhouse_ca(struct config *config, const char *text)
{
    return parse_path(text, config->clickhouse_ca, sizeof(config->clickhouse_ca));
}

static bool set_clickhouse_flush(struct config *config, const char *text)
{
    return text_to_duration(text, &config->clickhouse_flush_ns) &&
           config->clickhouse_flush_ns >= 100 * MS_NS &&
           config->clickhouse_flush_ns <= 3600 * SECOND_NS;
}

static bool set_clickhouse_spool(struct config *config, const char *text)
{
    return parse_directory(text, config->clickhouse_spool, sizeof(config->clickhouse_spool));
}

static bool set_clickhouse_spool_size(struct config *config, const char *text)
{
    return text_to_size(text, &config->clickhouse_spool_bytes) &&
           config->clickhouse_spool_bytes >= MIB && config->clickhouse_spool_bytes <= 4096 * MIB;
}

static bool set_log_level(struct config *config, const char *text)
{
    return one_of(text, WORDS("error", "warning", "info", "debug"), &config->log_level);
}

static const struct config_key keys[] = {
    {"socket", set_socket, "a path", true},
    {"group", set_group, "the name or number of a group", false},
    {"store_size", set_store_size, "a size from 1MiB to 1024GiB, such as 48MiB", false},
    {"ring_size", set_ring_size, "a power of two from 64KiB to 256MiB, such as 2MiB", false},
    {"max_trainers", set_max_trainers, "a whole number from 1 to 1024", false},
    {"sum_below", set_sum_below, "a time with its unit, up to 100ms, such as 100us", false},
    {"keep_exited", set_keep_exited, "a time with its unit, such as 1h", false},
    {"scheduler", set_scheduler, "true or false", false},
    {"memory", set_memory, "true or false", false},
    {"private", set_private, "true or false", false},
    {"bpf", set_bpf, "auto, required or off", false},
    {"device", set_device, LIVE_SOURCE_CHOICES, false},
    {"triggers", set_triggers, "all, hangs or off", false},
    {"incident_dir", set_incident_dir, "a path that begins with /", true},
    {"incident_quota", set_incident_quota, "a size, such as 256MiB, or 0", false},
    {"incident_interval", set_incident_interval, "a time with its unit, such as 5m", false},
    {"dynolog", set_dynolog, "true, false or a port", false},
    {"dynolog_address", set_dynolog_address, "a numeric address, such as 10.0.0.5 or ::", true},
    {"dynolog_sockets", set_dynolog_sockets, "a path that begins with /, under 100 bytes", true},
    {"dynolog_dir", set_dynolog_dir, "a path that begins with / and has no ..", true},
    {"metrics", set_metrics, "ADDRESS:PORT, such as :9778, 10.0.0.5:9778 or [::1]:9778, or off",
     false},
    {"metrics_token_file", set_metrics_token_file, "the path of a file with the token", true},
    {"metrics_public", set_metrics_public, "true or false", false},
    {"interval", set_interval, "a time from 100ms to 10m", false},
    {"dynolog_user", set_dynolog_user, "the name or number of a user", false},
    {"listen", set_listen, "true, false, a port or an address, such as 10.0.0.5 or [::]:9743",
     false},
    {"tls_cert", set_tls_cert, "a path", true},
    {"tls_key", set_tls_key, "a path", true},
    {"tls_ca", set_tls_ca, "a path", true},
    {"tls_crl", set_tls_crl, "a path", true},
    {"clickhouse", set_clickhouse, "a URL, such as https://HOST:8443, or off", false},
    {"clickhouse_database", set_clickhouse_database, "the name of a database", true},
    {"clickhouse_credentials", set_clickhouse_credentials, "the path of a file with USER:PASSWORD",
     true},
    {"clickhouse_ca", set_clickhouse_ca, "the path of a PEM file", true},
    {"clickhouse_flush", set_clickhouse_flush, "a time from 100ms to 1h", false},
    {"clickhouse_spool", set_clickhouse_spool, "a path that begins with /", true},
    {"clickhouse_spool_size", set_clickhouse_spool_size, "a size from 1MiB to 4GiB", false},
    {"log_level", set_log_level, "error, warning, info or debug", false},
};

const struct config_key *config_key_find(const char *name, size_t length, const char *where,
                                         error_text *error)
{
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (strlen(keys[i].name) == length && !memcmp(keys[i].name, name, length))
            return &keys[i];
    error_format(error,
                 "%s: unknown key \"%.*s\"; the keys are the flags of `rankscope serve --help`, "
                 "with _ for -",
                 where, (int)MIN(length, 64), name);
    return NULL;
}

int config_key_refuse(const struct config_key *key, const char *shown, const char *where,
                      error_text *error)
{
    /* The mistake may be a password. */
    if (key->set == set_clickhouse || key->set == set_clickhouse_credentials)
        return fail(error, -EINVAL, "%s: \"%s\" must be %s", where, key->name, key->expected);
    return fail(error, -EINVAL, "%s: \"%s\" must be %s, not %.100s", where, key->name,
                key->expected, shown);
}
