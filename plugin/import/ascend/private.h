/* Where things are in a capture folder: its data files, and the text files beside them. */
#pragma once

#include "plugin/import/ascend/capture.h"

struct json_object;

struct capture_file {
    char *path;
    size_t side_length; /* of the path of the host's or the device's folder */
    size_t stem_length; /* files whose paths agree this far are slices of one stream */
    uint64_t slice, size;
    uint32_t channel;
    uint32_t device_id;    /* or RANKSCOPE_HOST_CLOCK */
    uint32_t record_bytes; /* 0 for lines of text */
    bool has_tracks;
    bool goes_first; /* the whole capture depends on it */
};

static inline bool capture_file_is_device(const struct capture_file *file)
{
    return file->device_id != RANKSCOPE_HOST_CLOCK;
}

static inline const char *capture_file_name(const struct capture_file *file)
{
    return strrchr(file->path, '/') + 1;
}

void capture_note(const struct capture *capture, const struct capture_sink *sink,
                  const char *format, ...) PRINTF_LIKE(3, 4);

/* Adds the data files in a folder and in its host, device and data folders. */
int capture_add_files(struct capture *capture, const char *folder, const struct capture_sink *sink,
                      error_text *error);
/* Sorts the files, reads who made the capture and when, and fits the channels to its chip. */
void capture_describe(struct capture *capture);
void capture_free(struct capture *capture);

/* Gives each capture its rank and attempt, and puts them in order. */
void capture_set_assign_ranks(struct capture_set *set, const struct capture_sink *sink);

/* The number on a "key: value" line of a text file. */
bool capture_log_number(const char *path, const char *key, uint64_t *value);
/* One of the text files beside a data file, such as "info.json". `path` has PATH_MAX bytes. */
const char *capture_side_path(const struct capture_file *file, const char *name, char *path);
/* The JSON file beside `file`, else another side's, as most of it is the same; or NULL. */
struct json_object *capture_json(const struct capture *capture, const struct capture_file *file,
                                 const char *name);
/* Versions differ in which numbers they quote, so every value is read as text. "" if missing. */
const char *capture_json_text(struct json_object *object, const char *pointer);
bool capture_json_number(struct json_object *object, const char *pointer, uint64_t max,
                         uint64_t *value);
/* How many bytes a byte order mark takes at the start of some text. */
size_t capture_mark_bytes(const void *text, size_t size);

/*
 * The clock of the side that `file` belongs to. Returns NULL, or the name of a file without which
 * the clock could not be anchored: it then counts from 0.
 */
const char *capture_clock_read(const struct capture *capture, const struct capture_file *file,
                               struct rankscope_clock *clock);
