/* Fills struct config from the defaults, a JSON file and "key=value" pairs, in that order. */
#include "plugin/core/config.h"

#include "ipc/transport/sp.h"
#include "plugin/core/settings.h"
#include "proto/util/small_file.h"
#include "proto/util/text.h"

#include <json-c/json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#define MAX_FILE_BYTES (16 * KIB)
#define MAX_HOME_BYTES 700

static int refuse_unknown_key(const char *name, size_t length, const char *source,
                              error_text *error)
{
    return fail(error, -EINVAL,
                "%s: unknown key \"%.*s\"; the keys are the flags of `rankscope serve --help`, "
                "with _ for -",
                source, (int)MIN(length, 64), name);
}

/* json-c keeps only the last of two equal keys, so rename each occurrence and parse again. */
static bool is_repeated(char *text, const char *name)
{
    bool repeated = false;

    for (char *at = strstr(text, name); at && !repeated; at = strstr(at + 1, name)) {
        char renamed[32];

        *at = '#';
        snprintf(renamed, sizeof(renamed), "#%s", name + 1);
        json_object *root = json_tokener_parse(text);
        repeated = json_object_object_get_ex(root, name, NULL) &&
                   json_object_object_get_ex(root, renamed, NULL);
        json_object_put(root);
        *at = name[0];
    }
    return repeated;
}

static int apply_value(struct config *config, const struct setting *setting, json_object *value)
{
    bool is_string = json_object_is_type(value, json_type_string);
    const char *text = json_object_get_string(value);

    if (!value)
        return -EINVAL;
    if (!is_string && setting_needs_string(setting))
        return -EINVAL;
    if (is_string && strlen(text) != (size_t)json_object_get_string_len(value))
        return -EINVAL; /* it holds a NUL */
    return setting_parse(setting, text, config);
}

static int apply_object(struct config *config, json_object *root, char *text, const char *path,
                        error_text *error)
{
    if (!json_object_is_type(root, json_type_object))
        return fail(error, -EINVAL, "%s: the configuration must be one JSON object", path);
    json_object_object_foreach(root, name, value) {
        const struct setting *setting = setting_find(name, strlen(name));

        if (!setting)
            return refuse_unknown_key(name, strlen(name), path, error);
        if (is_repeated(text, name))
            return fail(error, -EINVAL, "%s: \"%s\" is given twice; keep one", path, name);
        if (apply_value(config, setting, value))
            return setting_refuse(
                setting, json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE),
                path, error);
    }
    return 0;
}

static int apply_text(struct config *config, char *text, const char *path, error_text *error)
{
    json_tokener *tokener = json_tokener_new();
    size_t size = strlen(text), line = 1;
    int result;

    if (!tokener)
        return fail_memory(error);
    json_object *root = json_tokener_parse_ex(tokener, text, (int)size + 1);
    enum json_tokener_error status = json_tokener_get_error(tokener);
    size_t end = MIN(json_tokener_get_parse_end(tokener), size);
    json_tokener_free(tokener);
    for (size_t i = 0; i < end; i++)
        line += text[i] == '\n';
    if (status != json_tokener_success || end < size)
        result = fail(error, -EINVAL, "%s: line %zu is not valid JSON: %s", path, line,
                      status ? json_tokener_error_desc(status) : "text follows the object");
    else
        result = apply_object(config, root, text, path, error);
    json_object_put(root);
    return result;
}

static int apply_file(struct config *config, const char *path, error_text *error)
{
    char text[MAX_FILE_BYTES + 2];
    int size = small_file_read("", path, text, sizeof(text), NULL, error);

    if (size < 0)
        return size;
    if ((size_t)size > MAX_FILE_BYTES)
        return fail(error, -EFBIG, "%s is larger than a configuration may be, 16 KiB", path);
    if (memchr(text, '\0', (size_t)size))
        return fail(error, -EINVAL, "%s is not UTF-8 text; save it as UTF-8", path);
    bool has_mark = !strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK));
    return apply_text(config, has_mark ? text + strlen(BYTE_ORDER_MARK) : text, path, error);
}

static int apply_pair(struct config *config, const char *pair, error_text *error)
{
    size_t length = strcspn(pair, "=");
    const struct setting *setting = setting_find(pair, length);
    const char *value = pair[length] ? pair + length + 1 : "";

    if (!setting)
        return refuse_unknown_key(pair, length, "settings", error);
    if (setting_parse(setting, value, config))
        return setting_refuse(setting, *value ? value : "empty", "settings", error);
    return 0;
}

static int apply_defaults(struct config *config, error_text *error)
{
    *config = (struct config){.group = NO_GROUP};
    snprintf(config->socket, sizeof(config->socket), "%s", socket_path(NULL));
    for (size_t i = 0; i < setting_count; i++) {
        const struct setting *setting = &setting_table[i];

        if (setting->default_text && setting_parse(setting, setting->default_text, config))
            return setting_refuse(setting, setting->default_text, "defaults", error);
    }
    return 0;
}

static bool is_own_folder(const char *path)
{
    struct stat status;

    return !stat(path, &status) && status.st_uid == geteuid() && !access(path, W_OK);
}

/* NULL unless the variable has an absolute path that is short enough. */
static const char *folder_from_environment(const char *variable)
{
    const char *path = secure_getenv(variable);

    return path && *path == '/' && strlen(path) < MAX_HOME_BYTES ? path : NULL;
}

static void choose_state_root(struct config *config, bool has_default_socket)
{
    const char *state_home = folder_from_environment("XDG_STATE_HOME"),
               *home = folder_from_environment("HOME");
    bool can_use_system = is_own_folder(access(STATE_FOLDER, F_OK) ? "/var/lib" : STATE_FOLDER);
    size_t size = sizeof(config->state_root);

    if (can_use_system && (has_default_socket || !state_home))
        snprintf(config->state_root, size, STATE_FOLDER);
    else if (state_home)
        snprintf(config->state_root, size, "%s/rankscope", state_home);
    else if (home && is_own_folder(home))
        snprintf(config->state_root, size, "%s/.local/state/rankscope", home);
    else
        snprintf(config->state_root, size, "/var/tmp/rankscope-%u", geteuid());
}

/* Distinguishes sockets that have the same file name, and hosts that share a home folder. */
static uint32_t hash_socket(const char *socket, bool with_host)
{
    char host[HOST_NAME_MAX + 1] = "", folder[PATH_MAX] = "";

    if (with_host)
        gethostname(host, sizeof(host) - 1);
    if (*socket != '/' && !getcwd(folder, sizeof(folder)))
        *folder = '\0';
    uLong hash = crc32(0, (const Bytef *)host, (uInt)strlen(host));
    hash = crc32(hash, (const Bytef *)folder, (uInt)strlen(folder));
    return (uint32_t)crc32(hash, (const Bytef *)socket, (uInt)strlen(socket));
}

/* State is never kept beside the socket: containers mount that folder, and a reboot clears /run. */
static void choose_state_folders(struct config *config)
{
    bool has_default_socket = !strcmp(config->socket, RANKSCOPE_DEFAULT_SOCKET);

    choose_state_root(config, has_default_socket);
    bool is_system = !strcmp(config->state_root, STATE_FOLDER);
    if (is_system && has_default_socket)
        snprintf(config->state_dir, sizeof(config->state_dir), STATE_FOLDER);
    else
        snprintf(config->state_dir, sizeof(config->state_dir), "%s/%.102s-%08x", config->state_root,
                 basename(config->socket), hash_socket(config->socket, !is_system));
    config->incident_dir_is_default = !*config->incident_dir;
    if (config->incident_dir_is_default)
        snprintf(config->incident_dir, sizeof(config->incident_dir), "%s/incidents",
                 config->state_dir);
    config->spool_is_default = !*config->clickhouse_spool;
    if (config->spool_is_default)
        snprintf(config->clickhouse_spool, sizeof(config->clickhouse_spool), "%s/spool",
                 config->state_dir);
}

int config_load(struct config *config, const char *path, const char *const *pairs,
                error_text *error)
{
    int result = apply_defaults(config, error);

    if (!result && path)
        result = apply_file(config, path, error);
    for (; !result && pairs && *pairs; pairs++)
        result = apply_pair(config, *pairs, error);
    choose_state_folders(config);
    return result;
}
