/* Finds a client's TLS files, and asks Mbed TLS why a handshake failed, which nng does not say. */
#include "ipc/client/credentials.h"

#include "proto/util/text.h"

#include <mbedtls/ssl.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_DIAGNOSIS_NS (5 * SECOND_NS)

static const char *setting(const char *given, const char *variable)
{
    const char *value = given ?: secure_getenv(variable);

    return value && *value ? value : NULL;
}

static const char *find_file(char out[PATH_MAX], const char *given, const char *variable,
                             const char *name)
{
    const char *folder = setting(NULL, "RANKSCOPE_TLS_DIR"), *home = setting(NULL, "HOME");

    given = setting(given, variable);
    if (given)
        return given;
    if (folder)
        snprintf(out, PATH_MAX, "%s/%s", folder, name);
    else
        snprintf(out, PATH_MAX, "%s/.config/rankscope/%s", home ?: "", name);
    return out;
}

int credentials_load(struct credentials *credentials,
                     const struct rankscope_client_options *options, error_text *error)
{
    const char *name = setting(options->tls_name, "RANKSCOPE_TLS_NAME");
    const char *port = setting(NULL, "RANKSCOPE_PORT");
    char cert[PATH_MAX], key[PATH_MAX], ca[PATH_MAX];
    const struct tls_files paths = {
        .cert = find_file(cert, options->tls_cert, "RANKSCOPE_TLS_CERT", "client.crt"),
        .key = find_file(key, options->tls_key, "RANKSCOPE_TLS_KEY", "client.key"),
        .ca = find_file(ca, options->tls_ca, "RANKSCOPE_TLS_CA", "ca.crt"),
    };
    uint64_t number = DEFAULT_TLS_PORT;
    error_text cause;

    if (port && (!text_to_number(port, UINT16_MAX, &number) || !number))
        return fail(error, -EINVAL, "RANKSCOPE_PORT must be from 1 to 65535, not \"%s\"", port);
    if (name && strlen(name) > MAX_HOST_NAME_BYTES)
        return fail(error, -EINVAL, "the TLS name is too long for a host name");
    credentials->port = (uint16_t)number;
    snprintf(credentials->name, sizeof(credentials->name), "%s", name ?: "");
    int result = tls_load(&credentials->pem, &paths, &cause);
    if (result == -ENOENT)
        return fail(error, result,
                    "%s; set RANKSCOPE_TLS_DIR to the folder of client.crt, client.key and ca.crt",
                    cause.text);
    return result ? fail(error, result, "%s", cause.text) : 0;
}

struct diagnosis {
    nng_stream *stream;
    nng_aio *aio;
    int64_t until_ns;
    bool saw_certificate;
    uint32_t verify_flags;
};

static nng_aio *timed_aio(const struct diagnosis *diagnosis)
{
    nng_aio_set_timeout(diagnosis->aio,
                        (int)MAX(1, (diagnosis->until_ns - monotonic_ns()) / MS_NS));
    return diagnosis->aio;
}

static int transfer(struct diagnosis *diagnosis, void (*start)(nng_stream *, nng_aio *),
                    nng_iov iov)
{
    nng_aio_set_iov(diagnosis->aio, 1, &iov);
    start(diagnosis->stream, timed_aio(diagnosis));
    nng_aio_wait(diagnosis->aio);
    return nng_aio_result(diagnosis->aio) ? MBEDTLS_ERR_SSL_CONN_EOF
                                          : (int)nng_aio_count(diagnosis->aio);
}

static int send_bytes(void *diagnosis, const unsigned char *data, size_t size)
{
    return transfer(diagnosis, nng_stream_send, (nng_iov){(void *)data, size});
}

static int receive_bytes(void *diagnosis, unsigned char *data, size_t size)
{
    return transfer(diagnosis, nng_stream_recv, (nng_iov){data, size});
}

static int on_certificate(void *context, mbedtls_x509_crt *certificate, int depth,
                          uint32_t *verify_flags)
{
    ((struct diagnosis *)context)->saw_certificate = true;
    return 0;
}

/* The handshake fails, as we send no certificate, but records what is wrong with the server's. */
static void try_handshake(struct diagnosis *diagnosis, const char *ca_pem, const char *name)
{
    mbedtls_ssl_config config;
    mbedtls_ssl_context ssl;
    mbedtls_x509_crt ca;

    mbedtls_ssl_config_init(&config);
    mbedtls_ssl_init(&ssl);
    mbedtls_x509_crt_init(&ca);
    if (!mbedtls_x509_crt_parse(&ca, (const uint8_t *)ca_pem, strlen(ca_pem) + 1) &&
        !mbedtls_ssl_config_defaults(&config, MBEDTLS_SSL_IS_CLIENT, MBEDTLS_SSL_TRANSPORT_STREAM,
                                     MBEDTLS_SSL_PRESET_DEFAULT)) {
        mbedtls_ssl_conf_ca_chain(&config, &ca, NULL);
        mbedtls_ssl_conf_rng(&config, tls_random, NULL);
        mbedtls_ssl_conf_verify(&config, on_certificate, diagnosis);
        mbedtls_ssl_set_bio(&ssl, diagnosis, send_bytes, receive_bytes, NULL);
        if (!mbedtls_ssl_setup(&ssl, &config) && !mbedtls_ssl_set_hostname(&ssl, name) &&
            mbedtls_ssl_handshake(&ssl))
            diagnosis->verify_flags = mbedtls_ssl_get_verify_result(&ssl);
    }
    mbedtls_ssl_free(&ssl);
    mbedtls_ssl_config_free(&config);
    mbedtls_x509_crt_free(&ca);
}

static const char *explain(const struct diagnosis *diagnosis)
{
    if (!diagnosis->saw_certificate)
        return "it hung up or does not speak TLS; is that the monitor's port?";
    if (diagnosis->verify_flags & MBEDTLS_X509_BADCERT_NOT_TRUSTED)
        return "its certificate is not from the CA that this client trusts; see --tls-ca";
    if (diagnosis->verify_flags & MBEDTLS_X509_BADCERT_EXPIRED)
        return "its certificate has expired; renew it and restart its monitor";
    if (diagnosis->verify_flags & MBEDTLS_X509_BADCERT_FUTURE)
        return "its certificate is not valid yet; check the clocks";
    if (diagnosis->verify_flags & MBEDTLS_X509_BADCERT_CN_MISMATCH)
        return "its certificate is for another host name; use one of its DNS names, or --tls-name";
    if (diagnosis->verify_flags)
        return "its certificate is not for a server, or is too weak";
    return "it refuses this client's certificate, which must be from its tls_ca, for clientAuth, "
           "valid by its clock and not revoked";
}

const char *credentials_diagnose(const struct credentials *credentials,
                                 const struct listed_host *host, int64_t timeout_ns)
{
    struct diagnosis diagnosis = {.until_ns = monotonic_ns() + MIN(timeout_ns, MAX_DIAGNOSIS_NS)};
    nng_stream_dialer *dialer = NULL;
    char url[TLS_URL_BYTES];

    tls_url(url, host, credentials->port);
    if (!nng_stream_dialer_alloc(&dialer, url + strlen("tls+")) &&
        !nng_aio_alloc(&diagnosis.aio, NULL, NULL)) {
        nng_stream_dialer_dial(dialer, timed_aio(&diagnosis));
        nng_aio_wait(diagnosis.aio);
        if (!nng_aio_result(diagnosis.aio))
            diagnosis.stream = nng_aio_get_output(diagnosis.aio, 0);
    }
    if (diagnosis.stream) {
        try_handshake(&diagnosis, credentials->pem.ca, credentials_server_name(credentials, host));
        nng_stream_free(diagnosis.stream);
    }
    if (diagnosis.aio)
        nng_aio_free(diagnosis.aio);
    nng_stream_dialer_free(dialer);
    return explain(&diagnosis);
}
