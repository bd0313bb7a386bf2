/* The control socket: translates protobuf requests to the service. */
#pragma once

#include "plugin/frontends/dynolog/dynolog.h"

struct nng_frontend;

/* Listens on `path`, which the caller has claimed, and as `listen` says. Free it on failure too. */
int nng_frontend_new(struct nng_frontend **frontend, struct service *service,
                     struct dynolog *dynolog, const char *path, error_text *error);
void nng_frontend_free(struct nng_frontend *frontend);
