/* Reads --hosts and the options that go with it. */
#include "plugin/cli/common/client_options.h"

#include "plugin/private_monitor.h"

void hosts_options_set_timeout(struct rankscope_client_options *client, int64_t timeout_ns)
{
    client->timeout_ms = (int)MIN(INT32_MAX, MAX(1, timeout_ns / MS_NS));
}

bool hosts_options_take(struct rankscope_client_options *client, int key, const char *value)
{
    if (key == HOSTS_OPTIONS_HOSTS && client->hosts)
        cli_die("--hosts is given twice; join the lists with a comma");
    if (key == HOSTS_OPTIONS_HOSTS)
        client->hosts = value;
    else if (key == HOSTS_OPTIONS_TIMEOUT)
        hosts_options_set_timeout(client, cli_duration("a host's time-out", value));
    else if (key == HOSTS_OPTIONS_CERT)
        client->tls_cert = value;
    else if (key == HOSTS_OPTIONS_KEY)
        client->tls_key = value;
    else if (key == HOSTS_OPTIONS_CA)
        client->tls_ca = value;
    else if (key == HOSTS_OPTIONS_NAME)
        client->tls_name = value;
    else
        return false;
    return true;
}

void hosts_options_complete(const struct rankscope_client_options *client)
{
    if (client->hosts && client->socket)
        cli_die("give either --hosts or --socket");
    if (client->hosts)
        raise_descriptor_limit();
    else if (client->tls_cert || client->tls_key || client->tls_ca || client->tls_name)
        cli_die("the --tls options go only with --hosts");
}
