/* The control socket: translates protobuf requests to the service. */
#pragma once

#include "plugin/frontends/dynolog/dynolog.h"

struct nng_frontend;

/* Listens on `path`, which the caller has claimed, and with TLS on the address in the setting
 * `listen`, if there is one. Free `*frontend` even on failure. */
int nng_frontend_new(struct nng_frontend **frontend, struct service *service,
                     struct dynolog *dynolog, const char *path, error_text *error);
void nng_frontend_free(struct nng_frontend *frontend);
