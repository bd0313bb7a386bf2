/* Saves incidents. The monitor is often root, so it writes only new files, in its own folder. */
#include "plugin/watch/incidents.h"

#include "plugin/core/folder.h"
#include "proto/util/buffer.h"
#include "proto/util/table.h"

#include <ctype.h>
#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#define NAMES "incident-*.pb"
#define CONTAINER_MARK ".container" /* only for one that is a tenant of its own */
#define UID_MARK ".uid"             /* absent for root */

static int is_incident(const struct dirent *entry)
{
    return !fnmatch(NAMES, entry->d_name, 0);
}

/* The saved traces of one tenant's jobs. */
struct hoard {
    struct entry entry; /* by the container's number, else the uid */
    uint64_t bytes;
    struct buffer files; /* of struct saved, the oldest last */
};

struct saved {
    const char *name;
    uint64_t bytes;
};

static struct hoard *hoard_of(struct table *hoards, const char *name)
{
    const char *container = strstr(name, CONTAINER_MARK), *uid = strstr(name, UID_MARK);
    uint64_t key = 0;

    if (container)
        key = strtoull(container + strlen(CONTAINER_MARK), NULL, 10) << 32;
    else if (uid)
        key = strtoull(uid + strlen(UID_MARK), NULL, 10);
    return table_get(hoards, &key, sizeof(key), sizeof(struct hoard), SIZE_MAX);
}

/* Returns what has gone: the oldest file of the user who has most, or NULL. */
static const struct saved *remove_one(int folder, const struct table *hoards)
{
    struct hoard *largest = NULL;
    const struct saved *oldest;

    TABLE_EACH(hoard, hoard, hoards)
        if (hoard->files.size && (!largest || hoard->bytes > largest->bytes))
            largest = hoard;
    if (!largest)
        return NULL;
    largest->files.size -= sizeof(*oldest);
    oldest = (const struct saved *)largest->files.data + BUFFER_COUNT(&largest->files, *oldest);
    largest->bytes -= oldest->bytes;
    unlinkat(folder, oldest->name, 0);
    return oldest;
}

/* Names begin with the time, so the newest come last. */
static void make_room(int folder, const struct saved *coming, uint64_t quota)
{
    struct dirent **entries = NULL;
    int count = scandirat(folder, ".", &entries, is_incident, alphasort);
    struct table hoards = {0};
    struct hoard *hoard = hoard_of(&hoards, coming->name);
    uint64_t used = coming->bytes;

    if (hoard)
        hoard->bytes = coming->bytes;
    for (int i = count - 1; i >= 0; i--) {
        const char *name = entries[i]->d_name;
        struct stat status;

        hoard =
            fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) ? NULL : hoard_of(&hoards, name);
        if (hoard && buffer_append(&hoard->files, &(struct saved){name, (uint64_t)status.st_size},
                                   sizeof(struct saved))) {
            hoard->bytes += (uint64_t)status.st_size;
            used += (uint64_t)status.st_size;
        }
    }
    for (const struct saved *gone; used > quota && (gone = remove_one(folder, &hoards));)
        used -= gone->bytes;
    TABLE_EACH(hoard, each, &hoards)
        buffer_free(&each->files);
    table_clear(&hoards);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
}

static void make_name(char name[NAME_MAX], const char *outcome, uid_t uid,
                      const struct container *container, const char *job)
{
    int64_t now_ns = clock_ns(CLOCK_REALTIME);
    char stamp[32], word[48], where[24] = "", whose[24] = "";
    struct tm time;

    strftime(stamp, sizeof(stamp), "%Y%m%dT%H%M%S", gmtime_r(&(time_t){now_ns / SECOND_NS}, &time));
    snprintf(word, sizeof(word), "%.40s", job);
    for (char *at = word; *at; at++)
        if (!isascii(*at) || !isalnum((unsigned char)*at))
            *at = '_';
    if (!container_is_host(container) && !container->maker)
        snprintf(where, sizeof(where), CONTAINER_MARK "%u", container->inode);
    if (uid)
        snprintf(whose, sizeof(whose), UID_MARK "%u", uid);
    snprintf(name, NAME_MAX, "incident-%s.%03dZ-%s-%s%s%s.pb", stamp,
             (int)(now_ns % SECOND_NS / MS_NS), outcome, word, where, whose);
}

static bool copy(int from, int to, off_t size, gid_t group)
{
    off_t done = 0;

    if (group != NO_GROUP && !fchown(to, (uid_t)-1, group))
        fchmod(to, 0640);
    while (done < size)
        if (sendfile(to, from, &done, (size_t)(size - done)) <= 0)
            return false;
    return true;
}

/* The files' names have the jobs' names and users in them, so others may not list it. */
static int open_folder(const struct config *config, error_text *error)
{
    int result = config->incident_dir_is_default ? folder_make_state(config, error) : 0, folder;

    if (result)
        return result;
    folder = folder_open_own(config->incident_dir, 0700, error);
    if (folder < 0)
        return folder;
    result = folder_make_private(folder, config->incident_dir, config->group, error);
    if (result)
        close(folder);
    return result ? result : folder;
}

static bool may_serve_others(int folder, const char *name)
{
    struct stat status;

    if (!strcmp(name, ".") || !strcmp(name, "..") || !strcmp(name, "lost+found"))
        return false;
    if (fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW))
        return false;
    /* The monitor's own socket is not there yet, but its lock is. */
    if (!fnmatch("*.lock", name, 0))
        return true;
    return !S_ISREG(status.st_mode) || status.st_uid != geteuid();
}

/* Such as /var/log or the socket's folder: closing it to others would break their programs. */
static bool is_shared(int folder)
{
    struct dirent **entries = NULL;
    struct stat status;
    bool shared = false;

    if (fstat(folder, &status) || !(status.st_mode & S_IRWXO))
        return false;
    int count = scandirat(folder, ".", &entries, NULL, NULL);
    for (int i = 0; i < count; i++) {
        shared |= may_serve_others(folder, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return shared;
}

static void take_files(const struct config *config, int from, const char *path, struct log *log)
{
    error_text error;
    int folder = open_folder(config, &error);
    int moved = folder < 0 ? folder : folder_move_files(from, folder, NAMES, &error);

    if (moved < 0)
        log_warning(log, "saved traces stay in %s until the next start: %s", path, error.text);
    else if (moved)
        log_info(log, "moved %d saved trace(s) from %s to %s", moved, path, config->incident_dir);
    close_if_open(folder);
}

static void close_to_others(struct config *config, struct log *log)
{
    char path[sizeof(config->incident_dir)];
    /* If it is unfit, that is said when a trace is to be saved. */
    int folder = folder_open_existing(config->incident_dir, NULL);
    size_t length = strlen(config->incident_dir);
    error_text error;

    if (folder < 0)
        return;
    memcpy(path, config->incident_dir, sizeof(path));
    if (!config->incident_dir_is_default && is_shared(folder)) {
        snprintf(config->incident_dir + length, sizeof(path) - length, "/incidents");
        log_info(log, "%s has other uses, so traces are saved in %s", path, config->incident_dir);
        take_files(config, folder, path, log);
    } else if (folder_make_private(folder, path, config->group, &error)) {
        log_warning(log, "%s", error.text);
    }
    close(folder);
}

static void empty_old_folder(const struct config *config, struct log *log)
{
    char path[sizeof(config->socket) + sizeof(".incidents")];
    error_text error;

    snprintf(path, sizeof(path), "%s.incidents", config->socket);
    if (!strcmp(path, config->incident_dir))
        return;
    int folder = folder_open_existing(path, &error);
    if (folder < 0) {
        if (folder != -ENOENT)
            log_warning(log, "no saved traces are moved: %s", error.text);
        return;
    }
    /* For the files that stay. */
    if (folder_make_private(folder, path, config->group, &error))
        log_warning(log, "%s", error.text);
    take_files(config, folder, path, log);
    close(folder);
    rmdir(path);
}

void incidents_prepare(struct config *config, struct log *log)
{
    /* A job's own monitor saves nothing, and may have been given the settings of the node's. */
    if (config->is_private && !config->incident_bytes)
        return;
    close_to_others(config, log);
    empty_old_folder(config, log);
}

int incident_save(const struct config *config, int fd, const char *outcome, uid_t uid,
                  const struct container *container, const char *job, char path[PATH_MAX],
                  error_text *error)
{
    off_t size = lseek(fd, 0, SEEK_END);
    int folder, file, result = 0;
    char name[NAME_MAX];

    if ((uint64_t)size > config->incident_bytes)
        return fail(error, -EDQUOT, "its %lld bytes are more than incident_quota", (long long)size);
    folder = open_folder(config, error);
    if (folder < 0)
        return folder;
    make_name(name, outcome, uid, container, job);
    make_room(folder, &(struct saved){name, (uint64_t)size}, config->incident_bytes);
    snprintf(path, PATH_MAX, "%s/%s", config->incident_dir, name);
    file = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0 || !copy(fd, file, size, config->group))
        result = fail_errno(error, "cannot write %s", path);
    if (file >= 0 && close(file) && !result)
        result = fail_errno(error, "cannot write %s", path);
    if (file >= 0 && result)
        unlinkat(folder, name, 0);
    close(folder);
    return result;
}
