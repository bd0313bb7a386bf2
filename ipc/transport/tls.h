/* Loads certificates and keys for nng's TLS transport, with a clear error for each mistake. */
#pragma once

#include "proto/util/host_list.h"

#include <nng/nng.h>

#define DEFAULT_TLS_PORT 9743
#define TLS_URL_BYTES (MAX_HOST_NAME_BYTES + sizeof("tls+tcp://[]:65535"))

/* Paths before tls_load(), and PEM text after it. */
struct tls_files {
    const char *cert, *key;
    const char *ca;  /* must have signed the other side's certificate */
    const char *crl; /* may be NULL */
};

/* Call tls_unload() even on failure. */
int tls_load(struct tls_files *pem, const struct tls_files *paths, error_text *error);
void tls_unload(struct tls_files *pem);

/*
 * The listener and the dialer both require the peer's certificate. These two functions return nng's
 * error code. Free the listener or dialer even on failure.
 */
int tls_listener_new(nng_stream_listener **listener, const char *url, const struct tls_files *pem);
int tls_dialer_new(nng_stream_dialer **dialer, const char *url, const struct tls_files *pem,
                   const char *server_name);

/* A random source with the signature that Mbed TLS wants. */
int tls_random(void *unused, unsigned char *out, size_t size);
void tls_url(char url[TLS_URL_BYTES], const struct listed_host *host, uint16_t default_port);
