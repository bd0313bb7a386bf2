/* Parses the options that fill the client library's structs. */
#include "plugin/cli/common/client_options.h"

#include "plugin/private_monitor.h"

#include <string.h>

void client_options_set_timeout(struct rankscope_client_options *client, int64_t timeout_ns)
{
    client->timeout_ms = (int)MIN(INT32_MAX, MAX(1, timeout_ns / MS_NS));
}

void client_options_parse(void *client_options, int key, char *value)
{
    struct rankscope_client_options *client = client_options;

    if (key == OPTION_HOSTS && client->hosts)
        cli_die("--hosts is given twice; join the lists with a comma");
    if (key == OPTION_HOSTS)
        client->hosts = value;
    else if (key == OPTION_HOST_TIMEOUT)
        client_options_set_timeout(client, cli_duration("a host's time-out", value));
}

void client_options_finish(struct rankscope_client_options *client, const struct command_line *line)
{
    client->socket = line->values[OPTION_SOCKET];
    client->tls_cert = line->values[OPTION_TLS_CERT];
    client->tls_key = line->values[OPTION_TLS_KEY];
    client->tls_ca = line->values[OPTION_TLS_CA];
    client->tls_name = line->values[OPTION_TLS_NAME];
    if (client->hosts && client->socket)
        cli_die("give either --hosts or --socket");
    if (client->hosts)
        raise_descriptor_limit();
    else if (client->tls_cert || client->tls_key || client->tls_ca || client->tls_name)
        cli_die("the --tls options go only with --hosts");
}

void trace_options_parse(void *trace_request, int key, char *value)
{
    struct rankscope_trace_request *request = trace_request;

    if (key == OPTION_DETAIL && strcmp(value, "full") != 0 && strcmp(value, "normal") != 0)
        cli_die("--detail takes normal or full, not \"%s\"", value);
    if (key == OPTION_DETAIL)
        request->full_detail = !strcmp(value, "full");
    else if (key == OPTION_STACKS)
        request->stacks = true;
    else if (key == OPTION_DEVICE)
        request->device = value ?: "auto";
}
