/* What the files of the recorder share. */
#pragma once

#include "plugin/frontends/dynolog/recording/file_writer_messages.h"
#include "plugin/frontends/dynolog/recording/recording.h"

struct recorder {
    struct service *service;
    struct recording *recordings;
    struct buffer killed; /* of pid_t: file writers that have yet to be reaped */
    struct event *on_reap;
    bool is_closing;
};

/* The monitor's end of the socket to a file writer. Only file_writer_client.c modifies it. */
struct file_writer {
    pid_t pid;
    int socket;
    struct event *on_readable, *on_writable;
    struct buffer unsent;
    size_t sent, received; /* bytes of `unsent` and of `report`, so far */
    struct file_writer_report report;
    bool is_ready, is_ending; /* the writer has made the file; an end or a cancel is queued */
    int64_t waiting_since_ns; /* for a report, or for room in the socket; else 0 */
};

struct recording {
    struct recording *prev, *next;
    struct recorder *recorder;
    struct recording_request request;
    struct file_writer writer;
    struct event *timer;
    struct trace *trace; /* NULL before the window and after it */
    char path[PATH_MAX], device[16];
    int64_t start_ns, next_page_ns;
    error_text failure;  /* why the file writer was told to remove its file */
    uint64_t first_step; /* 0 until it is chosen; no window begins with step 0 */
    uint64_t named_step; /* the first step, if the request named one that had not begun; else 0 */
    uint64_t records, lost;
    bool is_profiling, has_begun, is_announced, is_stopped, is_short, began_late, lost_trainer;
};

enum file_writer_event {
    FILE_WRITER_NO_EVENT,
    FILE_WRITER_READY,
    FILE_WRITER_FINISHED,
    FILE_WRITER_FAILED, /* for FAILED, STALLED and GONE, report.error says why */
    FILE_WRITER_STALLED,
    FILE_WRITER_GONE,
};

/* Starts the child. `wake` is called when file_writer_poll() is due. Close even on failure. */
int file_writer_open(struct file_writer *writer, const struct trainer *trainer,
                     struct event_base *events, event_callback_fn wake, void *context,
                     error_text *error);
void file_writer_close(struct file_writer *writer, struct buffer *killed);
/* Queues a message. */
int file_writer_send(struct file_writer *writer, enum file_writer_command command,
                     const void *payload, size_t size, error_text *error);
/* Sends and receives what it can without waiting. */
enum file_writer_event file_writer_poll(struct file_writer *writer);

/* Opens the trace when the window is near and chooses its first step. Stops the trace once the
 * trainer has gone or stopped stepping, or after recording_stop(). */
int recording_update_window(struct recording *recording, error_text *error);
void recording_wake(void *recording);
