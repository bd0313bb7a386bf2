/* A client's TLS settings for reaching other hosts, and the diagnosis of a failed handshake. */
#pragma once

#include "ipc/transport/tls.h"

#include <rankscope/client.h>

struct credentials {
    struct tls_files pem;
    char name[MAX_HOST_NAME_BYTES + 1]; /* expected in certificates; "": each host's own name */
    uint16_t port;
};

/* Tries the options, the environment, then the default folder. Unload `pem` even on failure. */
int credentials_load(struct credentials *credentials,
                     const struct rankscope_client_options *options, error_text *error);

static inline const char *credentials_server_name(const struct credentials *credentials,
                                                  const struct listed_host *host)
{
    return *credentials->name ? credentials->name : host->name;
}

/* Connects once more, to inspect the host's certificate, and says what is wrong. It blocks. */
const char *credentials_diagnose(const struct credentials *credentials,
                                 const struct listed_host *host, int64_t timeout_ns);
