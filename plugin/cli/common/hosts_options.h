/* The options that make a command ask other hosts' monitors. */
#pragma once

#include "plugin/cli/common/cli.h"

#include <rankscope/client.h>

enum {
    REACH_HOSTS = 900,
    REACH_TIMEOUT,
    REACH_CERT,
    REACH_KEY,
    REACH_CA,
    REACH_NAME,
};

/* clang-format off */
#define REACH_OPTIONS \
    {"hosts", REACH_HOSTS, "LIST", 0, "Ask these hosts' monitors, such as node[01-16]", 9}, \
    {"host-timeout", REACH_TIMEOUT, "TIME", 0, "How long a host may be silent (10s)", 9}, \
    {"tls-cert", REACH_CERT, "FILE", 0, \
     "Default: client.crt in $RANKSCOPE_TLS_DIR, or in ~/.config/rankscope", 9}, \
    {"tls-key", REACH_KEY, "FILE", 0, "Default: client.key in the same folder", 9}, \
    {"tls-ca", REACH_CA, "FILE", 0, \
     "The CA of the monitors. Default: ca.crt in $RANKSCOPE_TLS_DIR, or in ~/.config/rankscope", 9}, \
    {"tls-name", REACH_NAME, "NAME", 0, "The name in their certificates, if not each host's", 9}
/* For a command that has no other --timeout. */
#define REACH_TIMEOUT_OPTION {"timeout", REACH_TIMEOUT, "TIME", 0, "The same as --host-timeout", 9}
/* clang-format on */

/* Returns whether the option is one of those. */
bool reach_take(struct rankscope_client_options *client, int key, const char *value);
void reach_set_timeout(struct rankscope_client_options *client, int64_t timeout_ns);
/* After the last option. Exits if they do not go together. */
void reach_complete(const struct rankscope_client_options *client);
