/* The options that make a command ask other hosts' monitors. */
#pragma once

#include "plugin/cli/common/cli.h"

#include <rankscope/client.h>

enum {
    HOSTS_OPTIONS_HOSTS = 900,
    HOSTS_OPTIONS_TIMEOUT,
    HOSTS_OPTIONS_CERT,
    HOSTS_OPTIONS_KEY,
    HOSTS_OPTIONS_CA,
    HOSTS_OPTIONS_NAME,
};

/* clang-format off */
#define HOSTS_OPTIONS_OPTIONS \
    {"hosts", HOSTS_OPTIONS_HOSTS, "LIST", 0, "Ask these hosts' monitors, such as node[01-16]", 9}, \
    {"host-timeout", HOSTS_OPTIONS_TIMEOUT, "TIME", 0, "How long a host may be silent (10s)", 9}, \
    {"tls-cert", HOSTS_OPTIONS_CERT, "FILE", 0, \
     "Default: client.crt in $RANKSCOPE_TLS_DIR, or in ~/.config/rankscope", 9}, \
    {"tls-key", HOSTS_OPTIONS_KEY, "FILE", 0, "Default: client.key in the same folder", 9}, \
    {"tls-ca", HOSTS_OPTIONS_CA, "FILE", 0, \
     "The CA of the monitors. Default: ca.crt in $RANKSCOPE_TLS_DIR, or in ~/.config/rankscope", 9}, \
    {"tls-name", HOSTS_OPTIONS_NAME, "NAME", 0, "The name in their certificates, if not each host's", 9}
/* For a command that has no other --timeout. */
#define HOSTS_OPTIONS_TIMEOUT_OPTION {"timeout", HOSTS_OPTIONS_TIMEOUT, "TIME", 0, "The same as --host-timeout", 9}
/* clang-format on */

/* Returns whether the option is one of those. */
bool hosts_options_take(struct rankscope_client_options *client, int key, const char *value);
void hosts_options_set_timeout(struct rankscope_client_options *client, int64_t timeout_ns);
/* After the last option. Exits if they do not go together. */
void hosts_options_complete(const struct rankscope_client_options *client);
