/* Checks each TLS file with Mbed TLS first, since nng would report only "cryptographic error". */
#include "ipc/transport/tls.h"

#include "proto/util/small_file.h"

#include <mbedtls/version.h>
#include <mbedtls/x509_crt.h>
#include <nng/supplemental/tls/tls.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

#define MAX_PEM_BYTES MIB
#define DATE "%04d-%02d-%02d %02d:%02d UTC"
#define DATE_OF(time) (time).year, (time).mon, (time).day, (time).hour, (time).min

#if MBEDTLS_VERSION_MAJOR < 3
#define AND_RANDOM
#else
#define AND_RANDOM , tls_random, NULL
#endif

int tls_random(void *unused, unsigned char *out, size_t size)
{
    return getrandom(out, size, 0) != (ssize_t)size;
}

static int read_pem(const char *path, const char *what, bool is_secret, const char **out,
                    error_text *error)
{
    char *text = malloc(MAX_PEM_BYTES + 2);
    struct stat status;

    *out = text;
    if (!text)
        return fail_memory(error);
    int size = small_file_read(what, path, text, MAX_PEM_BYTES + 2, &status, error);
    if (size < 0)
        return size;
    if (!S_ISREG(status.st_mode) || (size_t)size > MAX_PEM_BYTES)
        return fail(error, -EINVAL, "%s %s is not a file of at most 1 MiB", what, path);
    if (is_secret && status.st_mode & (S_IROTH | S_IWOTH))
        return fail(error, -EPERM, "%s %s is open to every user; run chmod 600 on it", what, path);
    /* Search as Mbed TLS does, so that a byte order mark and CRLF line ends are accepted. */
    if (strstr(text, "-----BEGIN "))
        return 0;
    explicit_bzero(text, (size_t)size);
    return fail(error, -EINVAL, "%s %s is not PEM text in ASCII or UTF-8", what, path);
}

/* With `accepts_any` one valid certificate is enough: a CA file may also hold expired ones. */
static int check_certificates(mbedtls_x509_crt *chain, const char *pem, const char *path,
                              bool accepts_any, error_text *error)
{
    if (mbedtls_x509_crt_parse(chain, (const uint8_t *)pem, strlen(pem) + 1))
        return fail(error, -EINVAL,
                    "%s has no certificate, or one that is damaged or neither ECDSA nor RSA", path);
    for (const mbedtls_x509_crt *one = chain; one; one = accepts_any ? one->next : NULL)
        if (!mbedtls_x509_time_is_past(&one->valid_to) &&
            !mbedtls_x509_time_is_future(&one->valid_from))
            return 0;
    if (mbedtls_x509_time_is_past(&chain->valid_to))
        return fail(error, -EKEYEXPIRED, "the certificate %s expired on " DATE "; renew it", path,
                    DATE_OF(chain->valid_to));
    return fail(error, -EKEYEXPIRED,
                "the certificate %s is not valid before " DATE "; check the clock", path,
                DATE_OF(chain->valid_from));
}

static int check_key(const mbedtls_x509_crt *cert, const char *pem, const struct tls_files *paths,
                     error_text *error)
{
    mbedtls_pk_context key;

    mbedtls_pk_init(&key);
    int result =
        mbedtls_pk_parse_key(&key, (const uint8_t *)pem, strlen(pem) + 1, NULL, 0 AND_RANDOM);
    if (result == MBEDTLS_ERR_PK_PASSWORD_REQUIRED || (result && strstr(pem, "ENCRYPTED")))
        result = fail(error, -EINVAL,
                      "the TLS key %s is encrypted; write it without a passphrase, with `openssl "
                      "pkey`",
                      paths->key);
    else if (result)
        result = fail(error, -EINVAL, "%s has no ECDSA or RSA private key", paths->key);
    else if (mbedtls_pk_check_pair(&cert->pk, &key AND_RANDOM))
        result = fail(error, -EINVAL, "the TLS key %s is not that of the certificate %s",
                      paths->key, paths->cert);
    mbedtls_pk_free(&key);
    return result;
}

static int check_revocations(const char *pem, const char *path, error_text *error)
{
    mbedtls_x509_crl list;
    int result = 0;

    mbedtls_x509_crl_init(&list);
    if (mbedtls_x509_crl_parse(&list, (const uint8_t *)pem, strlen(pem) + 1))
        result = fail(error, -EINVAL, "%s has no revocation list, or a damaged one", path);
    else if (mbedtls_x509_time_is_past(&list.next_update))
        result =
            fail(error, -EKEYEXPIRED,
                 "the revocation list %s expired on " DATE ", which bars every client; renew it",
                 path, DATE_OF(list.next_update));
    mbedtls_x509_crl_free(&list);
    return result;
}

int tls_load(struct tls_files *pem, const struct tls_files *paths, error_text *error)
{
    mbedtls_x509_crt cert, ca;

    *pem = (struct tls_files){0};
    mbedtls_x509_crt_init(&cert);
    mbedtls_x509_crt_init(&ca);
    int result = read_pem(paths->cert, "the TLS certificate", false, &pem->cert, error);
    if (!result)
        result = check_certificates(&cert, pem->cert, paths->cert, false, error);
    if (!result)
        result = read_pem(paths->key, "the TLS key", true, &pem->key, error);
    if (!result)
        result = check_key(&cert, pem->key, paths, error);
    if (!result)
        result = read_pem(paths->ca, "the TLS CA", false, &pem->ca, error);
    if (!result)
        result = check_certificates(&ca, pem->ca, paths->ca, true, error);
    if (!result && paths->crl)
        result = read_pem(paths->crl, "the TLS revocation list", false, &pem->crl, error);
    if (!result && pem->crl)
        result = check_revocations(pem->crl, paths->crl, error);
    mbedtls_x509_crt_free(&cert);
    mbedtls_x509_crt_free(&ca);
    return result;
}

void tls_unload(struct tls_files *pem)
{
    if (pem->key)
        explicit_bzero((char *)pem->key, strlen(pem->key));
    free((char *)pem->cert);
    free((char *)pem->key);
    free((char *)pem->ca);
    free((char *)pem->crl);
    *pem = (struct tls_files){0};
}

/* With a `server_name` the config is a client's, and without one a server's. */
static int config_new(nng_tls_config **config, const struct tls_files *pem, const char *server_name)
{
    int result =
        nng_tls_config_alloc(config, server_name ? NNG_TLS_MODE_CLIENT : NNG_TLS_MODE_SERVER);

    if (!result)
        result = nng_tls_config_auth_mode(*config, NNG_TLS_AUTH_MODE_REQUIRED);
    if (!result)
        result = nng_tls_config_ca_chain(*config, pem->ca, pem->crl);
    if (!result)
        result = nng_tls_config_own_cert(*config, pem->cert, pem->key, NULL);
    if (!result && server_name)
        result = nng_tls_config_server_name(*config, server_name);
    return result;
}

int tls_listener_new(nng_stream_listener **listener, const char *url, const struct tls_files *pem)
{
    nng_tls_config *config = NULL;
    int result = config_new(&config, pem, NULL);

    if (!result)
        result = nng_stream_listener_alloc(listener, url);
    if (!result)
        result = nng_stream_listener_set_ptr(*listener, NNG_OPT_TLS_CONFIG, config);
    if (!result)
        result = nng_stream_listener_set_bool(*listener, NNG_OPT_TCP_NODELAY, true);
    if (config)
        nng_tls_config_free(config);
    return result;
}

int tls_dialer_new(nng_stream_dialer **dialer, const char *url, const struct tls_files *pem,
                   const char *server_name)
{
    nng_tls_config *config = NULL;
    int result = config_new(&config, pem, server_name);

    if (!result)
        result = nng_stream_dialer_alloc(dialer, url);
    if (!result)
        result = nng_stream_dialer_set_ptr(*dialer, NNG_OPT_TLS_CONFIG, config);
    if (!result)
        result = nng_stream_dialer_set_bool(*dialer, NNG_OPT_TCP_NODELAY, true);
    if (config)
        nng_tls_config_free(config);
    return result;
}

void tls_url(char url[TLS_URL_BYTES], const struct listed_host *host, uint16_t default_port)
{
    snprintf(url, TLS_URL_BYTES, strchr(host->name, ':') ? "tls+tcp://[%s]:%u" : "tls+tcp://%s:%u",
             host->name, host->port ?: default_port);
}
