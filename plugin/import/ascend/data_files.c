/* Lists one capture's data files, sorts their slices, and reads its host, pid, chip and rank. */
#include "plugin/import/ascend/private.h"

#include "decoders/ascend/formats.h"
#include "proto/util/text.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <sys/stat.h>

#define SLICE ".slice_"
#define DATA "/data"
#define FIRST_V6_CHIP 15
#define V6_LOG_BYTES 32
/* Limits the search for profiler_info_RANK.json, which each capture in a folder repeats. */
#define MAX_FRAMEWORK_ENTRIES 256

/* The data files that we decode. A pattern matches the part of a file's name before ".slice_". */
static const struct {
    const char *pattern;
    uint32_t channel;
    bool has_tracks, is_sent_first;
} kinds[] = {
    {"stars_soc.data.*", RANKSCOPE_CHANNEL_STARS, false, false},
    {"hwts.data.*", RANKSCOPE_CHANNEL_HWTS, false, false},
    {"hwts.log.data.*", RANKSCOPE_CHANNEL_HWTS, false, false},
    {"hwts.aiv_data.*", RANKSCOPE_CHANNEL_HWTS_VECTOR, false, false},
    {"ts_track.data.*", RANKSCOPE_CHANNEL_TS_TRACK, false, false},
    {"*aging.api_event.data", RANKSCOPE_CHANNEL_API, false, false},
    {"*aging.compact.expand_stream_spec", RANKSCOPE_CHANNEL_COMPACT_UNAGING, false, true},
    {"*aging.compact.task_track", RANKSCOPE_CHANNEL_COMPACT, true, false},
    {"*aging.compact.task_track_v2", RANKSCOPE_CHANNEL_COMPACT, true, false},
    {"*aging.compact.node_basic_info", RANKSCOPE_CHANNEL_COMPACT, false, false},
    {"*aging.compact.hccl_op_info", RANKSCOPE_CHANNEL_COMPACT, false, false},
    {"*aging.additional.context_id_info", RANKSCOPE_CHANNEL_ADDITIONAL, false, false},
    {"*aging.additional.hccl_info", RANKSCOPE_CHANNEL_ADDITIONAL, false, false},
    {"*aging.additional.msproftx", RANKSCOPE_CHANNEL_ADDITIONAL, false, false},
    {"*aging.additional.hash_dic", RANKSCOPE_CHANNEL_HASH_NAMES, false, true},
    {"*aging.additional.type_info_dic", RANKSCOPE_CHANNEL_TYPE_NAMES, false, true},
    {"Framework.host.vm.task_desc_info.*", RANKSCOPE_CHANNEL_TASK_NAMES, true, true},
};

/* Whether this is a data file that we decode. If so, fills in what its name says. */
static bool classify(const char *name, struct capture_file *file)
{
    const char *slice = strstr(name, SLICE);
    uint64_t device_id = RANKSCOPE_HOST_CLOCK;
    char stem[NAME_MAX + 1];
    size_t row = 0;

    if (!slice || !text_to_number(slice + strlen(SLICE), UINT32_MAX, &file->slice))
        return false;
    snprintf(stem, sizeof(stem), "%.*s", (int)(slice - name), name);
    while (row < COUNT_OF(kinds) && fnmatch(kinds[row].pattern, stem, 0))
        row++;
    if (row == COUNT_OF(kinds))
        return false;
    file->channel = kinds[row].channel;
    file->has_tracks = kinds[row].has_tracks;
    file->is_sent_first = kinds[row].is_sent_first;
    file->stem_length = strlen(stem);
    if (file->channel == RANKSCOPE_CHANNEL_COMPACT && !fnmatch("unaging.*", stem, 0))
        file->channel = RANKSCOPE_CHANNEL_COMPACT_UNAGING;
    const char *number = strrchr(stem, '.');
    if (file->channel < RANKSCOPE_CHANNEL_API &&
        (!number || !text_to_number(number + 1, RANKSCOPE_MAX_DEVICES - 1, &device_id)))
        device_id = UINT32_MAX;
    file->device_id = (uint32_t)device_id;
    return true;
}

static int add_file(const struct capture_context *context, struct capture *capture,
                    const char *path, const char *name)
{
    size_t parent_length = strlen(path) - strlen(name) - 1;
    bool is_in_data = parent_length >= strlen(DATA) &&
                      !strncmp(path + parent_length - strlen(DATA), DATA, strlen(DATA));
    struct capture_file file = {.folder_length = parent_length - (is_in_data ? strlen(DATA) : 0)};
    struct stat status;

    if (!classify(name, &file))
        return 0;
    if (file.device_id > RANKSCOPE_HOST_CLOCK)
        return fail(context->error, -EINVAL, "%s does not name a device from 0 to %d", path,
                    RANKSCOPE_MAX_DEVICES - 1);
    /* An unreadable file is listed anyway. slice_stream.c reports it on trying to read it. */
    if (!stat(path, &status) && S_ISREG(status.st_mode))
        file.size = (uint64_t)status.st_size;
    file.stem_length += parent_length + 1;
    file.path = strdup(path);
    if (file.path && buffer_append(&capture->files, &file, sizeof(file)))
        return 0;
    free(file.path);
    return fail_memory(context->error);
}

/* NOLINTNEXTLINE(misc-no-recursion): there are three levels */
int capture_add_files(const struct capture_context *context, struct capture *capture,
                      const char *folder, enum folder_level level)
{
    DIR *entries = opendir(folder);
    int result = 0;

    if (!entries) {
        if (errno != ENOTDIR)
            capture_note(context, "%s is left out: %s", folder, strerror(errno));
        return 0;
    }
    for (struct dirent *entry; !result && (entry = readdir(entries));) {
        const char *name = entry->d_name;
        char path[PATH_MAX];

        if (snprintf(path, sizeof(path), "%s/%s", folder, name) >= (int)sizeof(path))
            continue;
        if (level < LEVEL_DATA && !strcmp(name, "data"))
            result = capture_add_files(context, capture, path, LEVEL_DATA);
        else if (level < LEVEL_HOST_OR_DEVICE &&
                 (!strcmp(name, "host") || !fnmatch("device_*", name, 0)))
            result = capture_add_files(context, capture, path, LEVEL_HOST_OR_DEVICE);
        else if (*name != '.')
            result = add_file(context, capture, path, name);
    }
    closedir(entries);
    return result;
}

static int by_stream_and_slice(const void *left, const void *right)
{
    const struct capture_file *a = left, *b = right;
    int order = strncmp(a->path, b->path, MAX(a->stem_length, b->stem_length) + strlen(SLICE));

    return order ? order : ORDER(a->slice, b->slice);
}

/* Whether the STARS log has a v6 chip's 32-byte records. Used if no info.json names the chip. */
static bool has_v6_log(const struct capture *capture)
{
    BUFFER_EACH(const struct capture_file, file, &capture->files) {
        uint8_t bytes[4 * V6_LOG_BYTES];

        if (file->channel != RANKSCOPE_CHANNEL_STARS || file->size < sizeof(bytes))
            continue;
        int fd = open(file->path, O_RDONLY | O_CLOEXEC);
        if (fd < 0)
            continue;
        bool is_v6 = read(fd, bytes, sizeof(bytes)) == sizeof(bytes);
        close(fd);
        for (size_t at = 0; is_v6 && at < sizeof(bytes); at += V6_LOG_BYTES)
            is_v6 = load16(bytes, at + 2) == TASK_LOG_MAGIC;
        return is_v6;
    }
    return false;
}

/* PyTorch's and MindSpore's profilers put profiler_info_RANK.json beside the capture. */
static bool find_framework_rank(const char *folder, uint64_t *rank)
{
    unsigned count = 0, seen = 0;
    DIR *entries = opendir(folder);

    if (!entries)
        return false;
    for (struct dirent *entry; (entry = readdir(entries));) {
        char digits[NAME_MAX + 1];

        if (++seen > MAX_FRAMEWORK_ENTRIES)
            break;
        if (fnmatch("profiler_info_*.json", entry->d_name, 0))
            continue;
        snprintf(digits, sizeof(digits), "%s", entry->d_name + strlen("profiler_info_"));
        *strrchr(digits, '.') = '\0';
        count += text_to_number(digits, INT32_MAX, rank);
    }
    closedir(entries);
    return count == 1 && seen <= MAX_FRAMEWORK_ENTRIES;
}

/* The runtime copies the variable RANK_ID to info.json, and writes -1 where that is not set. */
static bool find_rank(const struct capture *capture, json_object *info, uint64_t *rank)
{
    const char *slash = strrchr(capture->path, '/');
    char folder[PATH_MAX];

    /* If the capture is a symlink, profiler_info_RANK.json may be beside the link or its target. */
    snprintf(folder, sizeof(folder), "%.*s", (int)(slash - capture->path), capture->path);
    if (find_framework_rank(capture->path, rank) || find_framework_rank(folder, rank))
        return true;
    snprintf(folder, sizeof(folder), "%s/..", capture->path);
    return find_framework_rank(folder, rank) ||
           capture_json_number(info, "/rank_id", INT32_MAX, rank);
}

void capture_describe(struct capture *capture)
{
    uint64_t number;

    buffer_sort(&capture->files, sizeof(struct capture_file), by_stream_and_slice);
    json_object *info = capture_json(capture, capture->files.data, "info.json");
    json_object *start = capture_json(capture, capture->files.data, "start_info");
    capture_json_number(start, "/collectionTimeBegin", INT64_MAX, &capture->start_us);
    text_repair(capture->host, sizeof(capture->host), capture_json_text(info, "/hostname"));
    capture->pid = capture_json_number(info, "/pid", UINT32_MAX, &number) ? (uint32_t)number : 0;
    capture->chip =
        capture_json_number(info, "/platform_version", INT32_MAX, &number) ? (int)number : -1;
    capture->has_rank = find_rank(capture, info, &number);
    capture->identity.rank = capture->has_rank ? (uint32_t)number : 0;
    json_object_put(info);
    json_object_put(start);

    bool is_v6 = capture->chip < 0 ? has_v6_log(capture) : capture->chip >= FIRST_V6_CHIP;
    capture->device_id = RANKSCOPE_HOST_CLOCK;
    BUFFER_EACH(struct capture_file, file, &capture->files) {
        if (is_v6 && file->channel == RANKSCOPE_CHANNEL_STARS)
            file->channel = RANKSCOPE_CHANNEL_STARS_V6;
        if (is_v6 && file->channel == RANKSCOPE_CHANNEL_TS_TRACK)
            file->channel = RANKSCOPE_CHANNEL_TS_TRACK_V6;
        const struct format *format = format_of_channel(file->channel);
        file->record_bytes = format ? (uint32_t)format->usual_size : 0;
        capture->device_id = MIN(capture->device_id, file->device_id);
        capture->bytes += file->size;
    }
}

void capture_free(struct capture *capture)
{
    BUFFER_EACH(struct capture_file, file, &capture->files)
        free(file->path);
    buffer_free(&capture->files);
    free(capture->path);
}
