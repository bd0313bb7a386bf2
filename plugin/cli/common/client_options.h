/* The options that several commands pass to the client library: whom to ask, and what to record. */
#pragma once

#include "ipc/device_sources.h"
#include "plugin/cli/common/cli.h"

#include <rankscope/client.h>

#define DEVICE_HELP "Start a live device source: " LIVE_SOURCE_CHOICES " (auto)"

/* clang-format off */
#define HOSTS_OPTIONS \
    {"hosts", OPTION_HOSTS, "LIST", 0, "Ask these hosts' monitors, such as node[01-16]", 9}, \
    {"host-timeout", OPTION_HOST_TIMEOUT, "TIME", 0, "How long a host may be silent (10s)", 9}, \
    {"tls-cert", OPTION_TLS_CERT, "FILE", 0, \
     "Default: client.crt in $RANKSCOPE_TLS_DIR, or in ~/.config/rankscope", 9}, \
    {"tls-key", OPTION_TLS_KEY, "FILE", 0, "Default: client.key in the same folder", 9}, \
    {"tls-ca", OPTION_TLS_CA, "FILE", 0, \
     "The CA of the monitors. Default: ca.crt in $RANKSCOPE_TLS_DIR, or in ~/.config/rankscope", 9}, \
    {"tls-name", OPTION_TLS_NAME, "NAME", 0, "The name in their certificates, if not each host's", 9}
/* For a command that has no other --timeout. */
#define TIMEOUT_ALIAS_OPTION {"timeout", OPTION_HOST_TIMEOUT, "TIME", 0, "The same as --host-timeout", 9}
/* clang-format on */

/* An option_fn for OPTION_HOSTS and OPTION_HOST_TIMEOUT. It ignores other keys. */
void client_options_parse(void *client_options, int key, char *value);
/* An option_fn for OPTION_DETAIL, OPTION_STACKS and OPTION_DEVICE. It ignores other keys. */
void trace_options_parse(void *trace_request, int key, char *value);

void client_options_set_timeout(struct rankscope_client_options *client, int64_t timeout_ns);
/* Sets the socket and TLS options, after cli_parse(). Exits if the options conflict. */
void client_options_finish(struct rankscope_client_options *client,
                           const struct command_line *line);
