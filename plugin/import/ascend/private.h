/*
 * What the importer's files share. A capture has a `host` folder and a `device_N` folder for each
 * device. Each holds small text files, and data files that are split into numbered slices.
 */
#pragma once

#include "plugin/import/ascend/capture.h"

#include <json-c/json.h>

struct capture_file {
    char *path;
    size_t folder_length; /* of the path of the host's or the device's folder */
    size_t stem_length;   /* files whose paths agree this far are slices of one stream */
    uint64_t slice, size;
    uint32_t channel;
    uint32_t device_id;    /* or RANKSCOPE_HOST_CLOCK */
    uint32_t record_bytes; /* 0 for lines of text */
    bool has_tracks;
    bool is_sent_first; /* other files need it to be decoded, as they need a dictionary */
};

/* What is being searched or read, and where the results go. */
struct capture_context {
    struct capture_set *set;
    const struct capture_sink *sink;
    error_text *error;
    const char *name; /* of the capture, or "" */
};

static inline bool capture_file_is_device(const struct capture_file *file)
{
    return file->device_id != RANKSCOPE_HOST_CLOCK;
}

static inline const char *base_name(const char *path)
{
    return strrchr(path, '/') + 1;
}

/* Passes the sink a message for the user, prefixed with the capture's name. */
void capture_note(const struct capture_context *context, const char *format, ...) PRINTF_LIKE(2, 3);

enum folder_level {
    LEVEL_CAPTURE,
    LEVEL_HOST_OR_DEVICE,
    LEVEL_DATA
};

/* Adds the data files in a folder and its host, device and data folders. Pass LEVEL_CAPTURE. */
int capture_add_files(const struct capture_context *context, struct capture *capture,
                      const char *folder, enum folder_level level);
/* Sorts the files, reads who made the capture and when, and fits the channels to its chip. */
void capture_describe(struct capture *capture);
void capture_free(struct capture *capture);

/* Gives each capture its rank and attempt, and puts them in order. */
void capture_set_assign_ranks(const struct capture_context *context);

/* Gives the sink the groups that torch_npu's profiler has listed beside the capture. */
void capture_send_groups(const struct capture_context *context, const struct capture *capture);

/* Returns NULL, or an object that the caller must release. */
json_object *capture_read_json(const char *path);
/* Whether a text file has a "key: number" line; if so, the number. */
bool capture_log_number(const char *path, const char *key, uint64_t *value);
/* The path of a text file, such as "info.json", for a data file. `path` has PATH_MAX bytes. */
const char *capture_text_path(const struct capture_file *file, const char *name, char *path);
/*
 * Parses the JSON file `name` from `file`'s folder, or else from another of the capture's folders,
 * whose copies mostly agree. Returns NULL, or an object that the caller must release.
 */
json_object *capture_json(const struct capture *capture, const struct capture_file *file,
                          const char *name);
/* The value at a JSON pointer as text, as profiler versions quote different numbers; or "". */
const char *capture_json_text(json_object *object, const char *pointer);
bool capture_json_number(json_object *object, const char *pointer, uint64_t max, uint64_t *value);

/* Reads the clock for a data file. If that fails, the clock is still usable but counts from 0. */
int capture_clock_read(const struct capture *capture, const struct capture_file *file,
                       struct rankscope_clock *clock, error_text *error);

#define STREAM_BYTES (32 * KIB)

/* Reads the slices of one data file as a stream, in pieces that each cover a short time. */
struct slice_stream {
    const struct capture_context *context;
    const struct capture_file *first, *end;
    const struct rankscope_clock *clock;

    bool has_ended;
    /* The piece that is to be sent next. */
    size_t at, piece_size;
    int64_t start_ns;
    uint64_t first_ticks;

    const struct capture_file *next; /* the first slice that has not been opened */
    int fd;                          /* of the slice before `next`, or -1 */
    uint64_t offset;                 /* in the open file */
    uint64_t missing_records;        /* records lost just after those in `bytes` */
    uint64_t unreported_bytes;       /* read, and not yet counted as progress */
    size_t piece_records, size;
    uint8_t bytes[STREAM_BYTES];
};

/* Reads the first piece of the slices in [first, end). All the arguments are borrowed. */
void slice_stream_open(struct slice_stream *stream, const struct capture_context *context,
                       const struct capture_file *first, const struct capture_file *end,
                       const struct rankscope_clock *clock);
/* Recomputes `start_ns`, after the stream's clock has changed. */
void slice_stream_retime(struct slice_stream *stream);
/* Sends the current piece and any end of stream or loss after it, then reads the next piece. */
int slice_stream_send(struct slice_stream *stream);
void slice_stream_close(struct slice_stream *stream);
