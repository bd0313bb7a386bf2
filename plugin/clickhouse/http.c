/* Queries ClickHouse through libcurl, which is loaded on demand: it pulls in thirty libraries. */
#include "plugin/clickhouse/http.h"

#include "plugin/clickhouse/credentials.h"
#include "proto/util/text.h"

#define CURL_DISABLE_TYPECHECK
#include <arpa/inet.h>
#include <curl/curl.h>
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define CONNECT_TIMEOUT_MS 10000L
#define MAX_ERROR_BODY_BYTES (16 * KIB)
/* ClickHouse's error codes. */
#define UNKNOWN_SETTING 115
#define AUTHENTICATION_FAILED 516

/* clang-format off */
#define EACH_FUNCTION(X) \
    X(easy_init) X(easy_setopt) X(easy_perform) X(easy_getinfo) X(easy_cleanup) X(easy_strerror) \
    X(url) X(url_set) X(url_get) X(url_dup) X(url_cleanup) X(free)
/* clang-format on */
#define DECLARE(name) typeof(curl_##name) *(name);
#define LOAD(name) found &= (server->curl.name = dlsym(library, "curl_" #name)) != NULL;
#define SET(server, option, value)                                                                 \
    (server)->curl.easy_setopt((server)->easy, CURLOPT_##option, value)

struct clickhouse {
    struct {
        EACH_FUNCTION(DECLARE)
    } curl;
    CURL *easy;
    CURLU *url;
    char name[160]; /* the URL, for messages */
    char *credentials_path;
    struct credentials credentials;
    const _Atomic int64_t *deadline_ns;
    bool has_async_insert; /* the server is known to have this setting */

    /* The state of the current query. */
    struct buffer *reply;
    struct buffer head; /* the body's start, whatever the status: for error messages */
    bool is_from_clickhouse;
    long exception_code; /* from the header; else 0 */
    size_t max_bytes;
    int64_t timeout_ns;
    char curl_error[CURL_ERROR_SIZE];
};

static bool append_text(struct buffer *buffer, const void *data, size_t size)
{
    if (!buffer_append(buffer, data, size) || !buffer_append(buffer, "", 1))
        return false;
    buffer->size--;
    return true;
}

bool sql_printf(struct buffer *sql, const char *format, ...)
{
    va_list arguments;
    char *text;

    va_start(arguments, format);
    bool ok = vasprintf(&text, format, arguments) >= 0;
    va_end(arguments);
    if (!ok)
        return false;
    ok = append_text(sql, text, strlen(text));
    free(text);
    return ok;
}

bool sql_quote(struct buffer *sql, const char *text)
{
    bool ok = append_text(sql, "'", 1);

    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        bool needs_escape = *at < ' ' || *at > '~' || *at == '\'' || *at == '\\';

        ok &= needs_escape ? sql_printf(sql, "\\x%02x", *at) : append_text(sql, at, 1);
    }
    return ok && append_text(sql, "'", 1);
}

static long http_status(struct clickhouse *server)
{
    long status = 0;

    server->curl.easy_getinfo(server->easy, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t on_body(char *data, size_t item_size, size_t size, void *context)
{
    struct clickhouse *server = context;

    if (!append_text(&server->head, data, MIN(size, MAX_ERROR_BODY_BYTES - server->head.size)))
        return 0;
    if (!server->reply || !server->is_from_clickhouse || http_status(server) != 200)
        return size;
    if (size > server->max_bytes - server->reply->size)
        return 0;
    return append_text(server->reply, data, size) ? size : 0;
}

/* Returns what follows the prefix, ignoring case, or NULL. */
static const char *after_prefix(const char *text, const char *prefix)
{
    return strncasecmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

/* Every version of ClickHouse adds at least one X-ClickHouse header to its reply. */
static size_t on_header(char *data, size_t item_size, size_t size, void *context)
{
    struct clickhouse *server = context;
    char line[64];

    snprintf(line, sizeof(line), "%.*s", (int)MIN(size, sizeof(line) - 1), data);
    if (after_prefix(line, "X-ClickHouse-"))
        server->is_from_clickhouse = true;
    const char *code = after_prefix(line, "X-ClickHouse-Exception-Code:");
    if (code)
        server->exception_code = strtol(code, NULL, 10);
    return size;
}

static int on_progress(void *context, curl_off_t to_get, curl_off_t got, curl_off_t to_send,
                       curl_off_t sent)
{
    const struct clickhouse *server = context;
    int64_t deadline_ns = server->deadline_ns ? *server->deadline_ns : 0;

    return deadline_ns && monotonic_ns() > deadline_ns;
}

static int load_libcurl(struct clickhouse *server, error_text *error)
{
    void *library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_NODELETE);
    bool found = true;

    if (!library)
        return fail(error, -ELIBACC, "%s; install libcurl to use ClickHouse", dlerror());
    EACH_FUNCTION(LOAD)
    if (!found)
        return fail(error, -ELIBBAD, "libcurl is too old for ClickHouse; install 7.62 or later");
    server->easy = server->curl.easy_init();
    server->url = server->curl.url();
    return server->easy && server->url ? 0 : fail_memory(error);
}

static bool add_parameter(struct clickhouse *server, CURLU *url, const char *name,
                          const char *value)
{
    struct buffer pair = {0};
    bool ok =
        sql_printf(&pair, "%s=%s", name, value) &&
        !server->curl.url_set(url, CURLUPART_QUERY, pair.data, CURLU_APPENDQUERY | CURLU_URLENCODE);

    buffer_free(&pair);
    return ok;
}

static bool is_loopback(const char *host)
{
    struct in_addr address;

    return strcasecmp(host, "localhost") == 0 || strcmp(host, "[::1]") == 0 ||
           (inet_aton(host, &address) && ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET);
}

/* An invalid URL may hold a password, so no message shows it. */
static int set_url(struct clickhouse *server, const char *url, error_text *error)
{
    bool is_http = after_prefix(url, "http://") || after_prefix(url, "https://");
    char *host;

    if (strpbrk(url, "@?#"))
        return fail(error, -EINVAL,
                    "ClickHouse's URL takes no user, password or parameters; put USER:PASSWORD in "
                    "a credentials file");
    if (!is_http || server->curl.url_set(server->url, CURLUPART_URL, url, 0) ||
        server->curl.url_get(server->url, CURLUPART_HOST, &host, 0))
        return fail(error, -EINVAL,
                    "ClickHouse's URL must be like http://HOST:8123 or https://HOST:8443");
    if (is_loopback(host))
        SET(server, PROXY, "");
    server->curl.free(host);
    text_printable(server->name, sizeof(server->name), url);
    return 0;
}

static int set_files(struct clickhouse *server, const struct clickhouse_options *options,
                     error_text *error)
{
    if (options->ca_path && *options->ca_path) {
        if (!after_prefix(options->url, "https://"))
            return fail(error, -EINVAL, "a CA file is given, but %s is not encrypted; use https://",
                        server->name);
        if (eaccess(options->ca_path, R_OK))
            return fail_errno(error, "cannot read the CA file %s", options->ca_path);
        SET(server, CAINFO, options->ca_path);
        SET(server, CAPATH, NULL);
    }
    if (!options->credentials_path || !*options->credentials_path)
        return 0;
    server->credentials_path = strdup(options->credentials_path);
    if (!server->credentials_path)
        return fail_memory(error);
    return credentials_read(&server->credentials, server->credentials_path, error);
}

int clickhouse_open(struct clickhouse **out, const struct clickhouse_options *options,
                    error_text *error)
{
    struct clickhouse *server = *out = calloc(1, sizeof(*server));
    int result = server ? load_libcurl(server, error) : fail_memory(error);

    if (!result)
        result = set_url(server, options->url, error);
    if (!result)
        result = set_files(server, options, error);
    if (result)
        return result;
    server->deadline_ns = options->deadline_ns;
    SET(server, NOSIGNAL, 1L);
    /* When a reused connection breaks, libcurl silently sends the request again. */
    SET(server, FORBID_REUSE, 1L);
    SET(server, HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    SET(server, CONNECTTIMEOUT_MS, CONNECT_TIMEOUT_MS);
    SET(server, USERAGENT, "rankscope/" RANKSCOPE_VERSION);
    SET(server, ERRORBUFFER, server->curl_error);
    SET(server, WRITEFUNCTION, on_body);
    SET(server, WRITEDATA, server);
    SET(server, HEADERFUNCTION, on_header);
    SET(server, HEADERDATA, server);
    SET(server, XFERINFOFUNCTION, on_progress);
    SET(server, XFERINFODATA, server);
    SET(server, NOPROGRESS, 0L);
#if LIBCURL_VERSION_NUM >= 0x075700
    SET(server, QUICK_EXIT, 1L); /* a time-out does not wait for a name server */
#endif
    const char *database =
        options->database && *options->database ? options->database : "rankscope";
    if (!add_parameter(server, server->url, "database", database))
        return fail_memory(error);
    /* Without this, a late error is appended to a reply whose status is 200. */
    return add_parameter(server, server->url, "wait_end_of_query", "1") ? 0 : fail_memory(error);
}

void clickhouse_close(struct clickhouse *server)
{
    if (!server)
        return;
    if (server->easy)
        server->curl.easy_cleanup(server->easy);
    if (server->url)
        server->curl.url_cleanup(server->url);
    buffer_free(&server->head);
    free(server->credentials_path);
    explicit_bzero(&server->credentials, sizeof(server->credentials));
    free(server);
}

static int explain_transfer_error(struct clickhouse *server, CURLcode code, error_text *error)
{
    const char *cause = *server->curl_error ? server->curl_error : server->curl.easy_strerror(code);
    long sent = 0;

    server->curl.easy_getinfo(server->easy, CURLINFO_REQUEST_SIZE, &sent);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return fail(error, -ENOTCONN,
                    "cannot trust the certificate of ClickHouse at %s (%s); give the PEM file of "
                    "its CA, and the host name that it is made out to",
                    server->name, cause);
    if (code == CURLE_SSL_CONNECT_ERROR)
        return fail(error, -ENOTCONN,
                    "no TLS with ClickHouse at %s (%s); check that this is its https_port",
                    server->name, cause);
    if (code == CURLE_COULDNT_CONNECT)
        return fail(
            error, -ENOTCONN,
            "ClickHouse at %s refuses connections or is out of reach; start it, or correct the URL",
            server->name);
    if (code == CURLE_ABORTED_BY_CALLBACK)
        return fail(error, -ETIMEDOUT, "ClickHouse at %s had not answered when time was up",
                    server->name);
    if (!sent)
        return fail(error, -ENOTCONN,
                    "cannot reach ClickHouse at %s (%s); check the URL and the network",
                    server->name, cause);
    if (code == CURLE_WRITE_ERROR)
        return fail(error, -EMSGSIZE, "the reply of ClickHouse at %s is over %s; ask for less",
                    server->name, text_of_size(server->max_bytes).text);
    if (code == CURLE_OPERATION_TIMEDOUT)
        return fail(error, -ETIMEDOUT,
                    "ClickHouse at %s did not answer in time (at most %s); check its load",
                    server->name, text_of_duration(server->timeout_ns).text);
    return fail(error, -EIO,
                "no whole reply from ClickHouse at %s (%s); check that it runs, and the URL's "
                "scheme and port",
                server->name, cause);
}

/* Maps ClickHouse's error codes to an errno and a remedy. Each list of codes ends with 0. */
static const struct {
    int result;
    const char *remedy;
    short codes[20];
} known_errors[] = {
    {-EACCES,
     "check USER:PASSWORD in the credentials file, and that user's rights",
     {164, 192, 193, 194, 195, 291, 497, 516}},
    {-ENOENT, "load this version's schema.sql, or name the database that has it", {60, 81}},
    {-ENOENT, "its tables are of an earlier version of rankscope, so load upgrade.sql", {16, 47}},
    {-EINVAL,
     "compare its tables with schema.sql",
     {6, 26, 27, 33, 41, 43, 53, 62, 70, 117, 128, 131, 190, 354, 395, 469}},
    {-EACCES, "let that user set async_insert, wait_for_async_insert and the like", {452}},
    {-EBUSY, "wait for that query", {216}},
    /* The server is short of time, memory, disk or merges, or of replicas, shards or ZooKeeper. */
    {-EBUSY,
     "check its load and its health",
     {159, 201, 202, 203, 209, 210, 225, 241, 242, 243, 252, 279, 285, 286, 319, 439, 745, 999}},
    /* The server was downgraded. The next insert checks its settings again. */
    {-EBUSY, "try again", {UNKNOWN_SETTING}},
};

/* ClickHouse's code for the error, or 0. After a status of 200, it may be only in the body. */
static long error_code(const struct clickhouse *server)
{
    if (server->exception_code || !server->head.size)
        return server->exception_code;
    const char *code = after_prefix(server->head.data, "Code: ");
    return code ? strtol(code, NULL, 10) : 0;
}

/* The errno for a reply without a ClickHouse error code. Only -EIO can be the rows' fault. */
static int result_of_status(long status)
{
    if (status == 429 || (status >= 502 && status <= 504))
        return -EBUSY;
    if (status < 400 || status == 404 || status == 405 || status == 407)
        return -EPROTO;
    return -EIO;
}

static int explain_error_reply(struct clickhouse *server, error_text *error)
{
    char *message = server->head.size ? server->head.data : (char[]){""};
    char *at, line[240];
    const char *password = server->credentials.password, *remedy = "see its log";
    long status = http_status(server), code = error_code(server);
    int result = -EIO;

    if (!code && (status == 401 || status == 403))
        code = AUTHENTICATION_FAILED;
    if (!code) {
        result = result_of_status(status);
        remedy = "that is not its own reply; check that the URL is that of its HTTP interface, "
                 "with no redirect or sign-in, and that a proxy passes on the X-ClickHouse headers";
    }
    for (size_t i = 0; i < COUNT_OF(known_errors); i++)
        for (const short *known = known_errors[i].codes; *known; known++)
            if (*known == code) {
                result = known_errors[i].result;
                remedy = known_errors[i].remedy;
            }
    for (at = message; *password && (at = strstr(at, password)); at += strlen(password))
        memset(at, '*', strlen(password));
    at = strstr(message, "DB::Exception: ");
    if (at)
        message = at + strlen("DB::Exception: ");
    at = strstr(message, ", e.what()");
    if (at)
        *at = '\0';
    message[strcspn(message, "\r\n")] = '\0';
    return fail(error, result, "ClickHouse at %s answers %ld (%s); %s", server->name, status,
                text_printable(line, sizeof(line), message), remedy);
}

/* Overrides the user's profile, so that the rows are stored or lost by the time an insert ends. */
static bool add_settings(struct clickhouse *server, CURLU *url,
                         const struct clickhouse_query *query)
{
    bool ok = true;

    if (query->id) {
        ok &= add_parameter(server, url, "query_id", query->id);
        ok &= add_parameter(server, url, "replace_running_query", "0");
    }
    if (query->body) {
        ok &= add_parameter(server, url, "query", query->sql);
        ok &= add_parameter(server, url, "insert_distributed_sync", "1");
    }
    if (query->body && server->has_async_insert) {
        ok &= add_parameter(server, url, "async_insert", "0");
        ok &= add_parameter(server, url, "wait_for_async_insert", "1");
    }
    return ok;
}

static CURLcode post(struct clickhouse *server, const struct clickhouse_query *query)
{
    struct curl_slist gzip = {"Content-Encoding: gzip", NULL};
    struct curl_slist type = {"Content-Type: application/octet-stream", query->body ? &gzip : NULL};
    struct curl_slist headers = {"Expect:", &type};
    size_t size = query->body ? query->body->size : strlen(query->sql);
    CURLU *url = server->curl.url_dup(server->url);
    CURLcode code = CURLE_OUT_OF_MEMORY;

    if (url && add_settings(server, url, query)) {
        SET(server, CURLU, url);
        SET(server, HTTPHEADER, &headers);
        SET(server, TIMEOUT_MS, (long)MAX(server->timeout_ns / MS_NS, 1));
        SET(server, POSTFIELDSIZE_LARGE, (curl_off_t)size);
        SET(server, POSTFIELDS, query->body && size ? query->body->data : query->sql);
        code = server->curl.easy_perform(server->easy);
    }
    server->curl.url_cleanup(url);
    return code;
}

static int send_query(struct clickhouse *server, const struct clickhouse_query *query,
                      struct buffer *reply, error_text *error)
{
    /* The password may have changed. If the file cannot be read, the last one is used. */
    if (server->credentials_path) {
        credentials_read(&server->credentials, server->credentials_path, NULL);
        SET(server, USERNAME, server->credentials.user);
        SET(server, PASSWORD, server->credentials.password);
    }
    server->reply = reply;
    server->max_bytes = query->max_bytes ? query->max_bytes : MIB;
    server->timeout_ns = query->timeout_ns ? query->timeout_ns : 60 * SECOND_NS;
    server->head.size = 0;
    server->is_from_clickhouse = false;
    server->exception_code = 0;
    if (reply)
        reply->size = 0;
    if (reply && !append_text(reply, "", 0))
        return fail_memory(error);
    CURLcode code = post(server, query);
    if (code == CURLE_OUT_OF_MEMORY)
        return fail_memory(error);
    if (code)
        return explain_transfer_error(server, code, error);
    if (error_code(server) == UNKNOWN_SETTING)
        server->has_async_insert = false;
    if (http_status(server) != 200 || !server->is_from_clickhouse || error_code(server))
        return explain_error_reply(server, error);
    /* The reply to a successful insert is empty. */
    return query->body && server->head.size ? explain_error_reply(server, error) : 0;
}

int clickhouse_query(struct clickhouse *server, const struct clickhouse_query *query,
                     struct buffer *reply, error_text *error)
{
    const struct clickhouse_query probe = {
        .sql = "SELECT name FROM system.settings WHERE name = 'async_insert' FORMAT TabSeparated",
        .timeout_ns = query->timeout_ns};

    /*
     * A server refuses a setting that it lacks, so check first whether it has async_insert. A
     * missing setting is checked again at each insert, since the server may have been upgraded.
     */
    if (query->body && !server->has_async_insert) {
        int result = send_query(server, &probe, NULL, error);

        if (result)
            return result;
        server->has_async_insert = server->head.size;
    }
    return send_query(server, query, reply, error);
}
