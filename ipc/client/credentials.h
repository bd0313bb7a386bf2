/* What a client needs to reach other hosts, and why a handshake with one has failed. */
#pragma once

#include "ipc/transport/tls.h"

#include <rankscope/client.h>

struct credentials {
    struct tls_files pem;
    char name[MAX_HOST_NAME_BYTES + 1]; /* that every monitor's certificate has; "": its host's */
    uint16_t port;
};

/* From the options, else the environment, else the default folder. Unload `pem` even on failure. */
int credentials_load(struct credentials *credentials,
                     const struct rankscope_client_options *options, error_text *error);

static inline const char *credentials_server_name(const struct credentials *credentials,
                                                  const struct listed_host *host)
{
    return *credentials->name ? credentials->name : host->name;
}

/* Connects once more, to look at the host's certificate, and says what is wrong. It blocks. */
const char *credentials_diagnose(const struct credentials *credentials,
                                 const struct listed_host *host, int64_t timeout_ns);
