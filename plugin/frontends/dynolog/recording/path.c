/* Checks the path that a request names. Its text is enough, as the file writer refuses symlinks. */
#include "plugin/frontends/dynolog/recording/recording.h"

#include <stdio.h>
#include <unistd.h>

/* Appends each component of `path` to `out`, after one slash. Skips "." and refuses "..". */
static int append_names(char out[PATH_MAX], const char *path, error_text *error)
{
    size_t used = strlen(out), length;

    for (const char *name = path; *name; name += length + (name[length] == '/')) {
        length = strcspn(name, "/");
        if (length == 2 && !memcmp(name, "..", 2))
            return fail(error, -EINVAL, "the path %.300s has \"..\"; name it directly", path);
        if (!length || (length == 1 && *name == '.'))
            continue;
        if (used + length + 1 >= PATH_MAX)
            return fail(error, -ENAMETOOLONG, "the path is longer than %d bytes", PATH_MAX - 1);
        used += (size_t)snprintf(out + used, PATH_MAX - used, "/%.*s", (int)length, name);
    }
    return 0;
}

static int read_link(pid_t pid, const char *name, char out[PATH_MAX])
{
    char link[64];

    snprintf(link, sizeof(link), "/proc/%d/%s", pid, name);
    ssize_t length = readlink(link, out, PATH_MAX - 1);
    out[MAX(length, 0)] = '\0';
    return length > 0 ? 0 : -ENOENT;
}

/* What follows `directory` in `path`; NULL unless `path` is that directory or lies under it. */
static const char *beneath(const char *path, const char *directory)
{
    size_t length = strcmp(directory, "/") ? strlen(directory) : 0;

    if (strncmp(path, directory, length) != 0)
        return NULL;
    return !path[length] || path[length] == '/' ? path + length : NULL;
}

int recording_locate(const struct config *config, pid_t pid, const char *path, char out[PATH_MAX],
                     error_text *error)
{
    char root[PATH_MAX], working[PATH_MAX], allowed[PATH_MAX] = "";
    const char *start = NULL;

    *out = '\0';
    if (!*path)
        return fail(error, -EINVAL, "the path is empty");
    if (*path == '/')
        start = "";
    else if (!read_link(pid, "root", root) && !read_link(pid, "cwd", working))
        start = beneath(working, root);
    if (!start)
        return fail(error, -ENOENT,
                    "cannot tell the working directory of process %d; give a path that begins "
                    "with /",
                    pid);
    int result = append_names(allowed, config->dynolog_dir, error);
    if (!result)
        result = append_names(out, start, error);
    if (!result)
        result = append_names(out, path, error);
    if (!*out)
        snprintf(out, PATH_MAX, "/");
    if (!result && !beneath(out, allowed))
        result = fail(error, -EACCES,
                      "%.200s is outside %.200s; choose a path there, or set the monitor's "
                      "dynolog_dir",
                      out, config->dynolog_dir);
    return result;
}
