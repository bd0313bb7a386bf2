/* Finds the captures at or below the path that a user gave. */
#include "plugin/import/ascend/private.h"
#include "proto/util/table.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <sys/stat.h>

#define MAX_DEPTH 8
#define MAX_FOLDERS 100000
#define MAX_CAPTURES 16384

struct search {
    struct capture_context context;
    const char *top;
    struct table visited; /* links may lead to a folder twice, or in a circle */
};

static bool is_host_or_device(const char *name)
{
    return !strcmp(name, "host") || !fnmatch("device_[0-9]*", name, 0);
}

static size_t capture_count(const struct search *search)
{
    return BUFFER_COUNT(&search->context.set->captures, struct capture);
}

/* Moves the capture into the set, or frees it if it has no files or `result` is an error. */
static int add_capture(struct search *search, struct capture *capture, const char *path, int result)
{
    if (!result && capture->files.size && capture_count(search) >= MAX_CAPTURES)
        result =
            fail(search->context.error, -E2BIG, "%s holds more than %d captures; name a part of it",
                 search->top, MAX_CAPTURES);
    if (!result && capture->files.size) {
        capture->path = strdup(path);
        if (capture->path &&
            buffer_append(&search->context.set->captures, capture, sizeof(*capture)))
            return 0;
        result = fail_memory(search->context.error);
    }
    capture_free(capture);
    return result;
}

/* Returns 1 for a folder that has not been visited before, 0 for anything else, or an error. */
static int mark_visited(struct search *search, const char *path)
{
    struct stat status;

    if (stat(path, &status) || !S_ISDIR(status.st_mode))
        return 0;
    const uint64_t key[] = {status.st_dev, status.st_ino};
    if (table_find(&search->visited, key, sizeof(key)))
        return 0;
    if (table_count(&search->visited) >= MAX_FOLDERS)
        return fail(search->context.error, -E2BIG,
                    "%s holds more than %d folders; name one that is nearer to the captures",
                    search->top, MAX_FOLDERS);
    if (!table_add(&search->visited, key, sizeof(key), sizeof(struct entry)))
        return fail_memory(search->context.error);
    return 1;
}

static int may_be_folder(const struct dirent *entry)
{
    return entry->d_name[0] != '.' && entry->d_type != DT_REG;
}

static int search_folder(struct search *search, const char *path, int depth);

/* NOLINTNEXTLINE(misc-no-recursion): MAX_DEPTH bounds it */
static int search_below(struct search *search, const char *folder, int depth, bool is_capture)
{
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, may_be_folder, alphasort), result = 0;

    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        bool is_own = is_capture && (is_host_or_device(name) || !strcmp(name, "data"));
        char path[PATH_MAX];
        int length = snprintf(path, sizeof(path), "%s/%s", folder, name);

        if (!result && !is_own && length < (int)sizeof(path))
            result = search_folder(search, path, depth + 1);
        free(entries[i]);
    }
    free((void *)entries);
    return result;
}

/* NOLINTNEXTLINE(misc-no-recursion): MAX_DEPTH bounds it */
static int search_folder(struct search *search, const char *path, int depth)
{
    struct capture capture = {.name = ""};
    size_t before = capture_count(search);
    int result = mark_visited(search, path);
    bool has_prof_name = !fnmatch("PROF_*", base_name(path), 0);

    if (result <= 0)
        return result;
    result = capture_add_files(&search->context, &capture, path, LEVEL_CAPTURE);
    result = add_capture(search, &capture, path, result);
    bool is_capture = capture_count(search) > before;
    /* Search below all but PROF_ captures, so that a stray data file hides no capture. */
    if (!result && !(is_capture && has_prof_name) && depth < MAX_DEPTH)
        result = search_below(search, path, depth, is_capture);
    if (!result && capture_count(search) == before && depth && has_prof_name)
        capture_note(&search->context, "%s is left out: it holds no profile data", path);
    return result;
}

/* Handles a path that is a host, device or data folder. A device is read with the host's folder. */
static int search_subfolder(struct search *search, const char *path)
{
    struct capture capture = {.name = ""};
    char folder[PATH_MAX], host[PATH_MAX + sizeof("/host")];

    snprintf(folder, sizeof(folder), "%s", path);
    if (!strcmp(base_name(folder), "data"))
        *strrchr(folder, '/') = '\0';
    if (!*folder || !is_host_or_device(base_name(folder)))
        return 0;
    int result = capture_add_files(&search->context, &capture, folder, LEVEL_CAPTURE);
    snprintf(host, sizeof(host), "%.*shost", (int)(base_name(folder) - folder), folder);
    if (!result && capture.files.size && strcmp(host, folder) != 0 && !access(host, F_OK))
        result = capture_add_files(&search->context, &capture, host, LEVEL_CAPTURE);
    *strrchr(folder, '/') = '\0';
    return add_capture(search, &capture, *folder ? folder : "/", result);
}

/* Unlike realpath(), keeps a final symlink, whose name (such as "host") may identify the folder. */
static int make_absolute(const char *given, char *path, error_text *error)
{
    char folder[PATH_MAX] = "";

    if (*given != '/' && !getcwd(folder, sizeof(folder)))
        return fail_errno(error, "cannot read %s", given);
    size_t length = (size_t)snprintf(path, PATH_MAX, "%s%s%s", folder, *folder ? "/" : "", given);
    if (length >= PATH_MAX)
        return fail(error, -ENAMETOOLONG, "the path of %s is too long", given);
    while (length > 1 && path[length - 1] == '/')
        path[--length] = '\0';
    return 0;
}

static int search_path(struct search *search, const char *given)
{
    char path[PATH_MAX], real[PATH_MAX];
    int result = make_absolute(given, path, search->context.error);

    if (result)
        return result;
    if (!realpath(given, real) || access(real, R_OK))
        return fail_errno(search->context.error, "cannot read %s", given);
    if (*base_name(path) == '.')
        strcpy(path, real); /* NOLINT(*insecureAPI.strcpy): they have one size */
    result = search_subfolder(search, path);
    if (!result && !capture_count(search) && strcmp(path, real) != 0)
        result = search_subfolder(search, real);
    if (!result && !capture_count(search))
        result = search_folder(search, path, 0);
    BUFFER_EACH(struct capture, capture, &search->context.set->captures)
        if (capture_count(search) > 1)
            capture->name = capture->path[strlen(path)] ? capture->path + strlen(path) + 1 : ".";
    return result;
}

int capture_set_find(struct capture_set *set, const char *path, const struct capture_sink *sink,
                     error_text *error)
{
    struct search search = {.context = {set, sink, error, ""}, .top = path};

    *set = (struct capture_set){0};
    int result = search_path(&search, path);
    table_clear(&search.visited);
    if (result)
        return result;
    if (!set->captures.size)
        return fail(error, -ENOENT,
                    "%s holds no Ascend profile data; name a PROF_ or JOB folder, or one above it",
                    path);
    BUFFER_EACH(struct capture, capture, &set->captures) {
        capture_describe(capture);
        set->total_bytes += capture->bytes;
    }
    capture_set_assign_ranks(&search.context);
    return 0;
}

void capture_set_free(struct capture_set *set)
{
    BUFFER_EACH(struct capture, capture, &set->captures)
        capture_free(capture);
    buffer_free(&set->captures);
}
