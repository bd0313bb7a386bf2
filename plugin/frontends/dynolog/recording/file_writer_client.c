/* Talks to a file writer, which its user may stop or kill at any time. */
#include "plugin/core/helper.h"
#include "plugin/core/proc.h"
#include "plugin/frontends/dynolog/recording/private.h"
#include "proto/util/text.h"

#include <sys/socket.h>
#include <unistd.h>

#define READY_PATIENCE_NS (10 * SECOND_NS)
#define WRITE_PATIENCE_NS (60 * SECOND_NS)
#define STOPPED_PATIENCE_NS (2 * SECOND_NS)

int file_writer_open(struct file_writer *file_writer, const struct trainer *trainer,
                     struct event_base *events, event_callback_fn wake, void *context,
                     error_text *error)
{
    int result = helper_start("scribe", trainer->uid, (unsigned)trainer->pid, SOCK_STREAM,
                              &file_writer->pid, &file_writer->socket);

    if (result)
        return fail(error, result, "cannot start lib/rankscope/scribe: %s", strerror(-result));
    file_writer->on_readable =
        event_new(events, file_writer->socket, EV_READ | EV_PERSIST, wake, context);
    file_writer->on_writable = event_new(events, file_writer->socket, EV_WRITE, wake, context);
    return file_writer->on_readable && file_writer->on_writable &&
                   !event_add(file_writer->on_readable, NULL)
               ? 0
               : fail_memory(error);
}

void file_writer_close(struct file_writer *file_writer, struct buffer *killed)
{
    if (file_writer->on_readable)
        event_free(file_writer->on_readable);
    if (file_writer->on_writable)
        event_free(file_writer->on_writable);
    helper_kill(file_writer->pid, killed);
    if (file_writer->pid)
        close(file_writer->socket);
    buffer_free(&file_writer->unsent);
}

bool file_writer_send(struct file_writer *file_writer, enum file_writer_command verb,
                      const void *payload, size_t size)
{
    const struct file_writer_header header = {verb, (uint32_t)size};
    char *room = buffer_grow(&file_writer->unsent, sizeof(header) + size);

    if (!room)
        return false;
    memcpy(room, &header, sizeof(header));
    if (size)
        memcpy(room + sizeof(header), payload, size);
    file_writer->is_dismissed |= verb == FILE_WRITER_END || verb == FILE_WRITER_CANCEL;
    event_add(file_writer->on_writable, NULL);
    return true;
}

static void send_some(struct file_writer *file_writer)
{
    ssize_t sent;

    if (!file_writer->unsent.size)
        return;
    /* If the file writer has gone, reading says so. */
    sent = send(file_writer->socket, (char *)file_writer->unsent.data + file_writer->sent,
                file_writer->unsent.size - file_writer->sent, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent > 0) {
        file_writer->sent += (size_t)sent;
        file_writer->owes_since_ns = file_writer->is_ready ? 0 : file_writer->owes_since_ns;
    }
    if (file_writer->sent < file_writer->unsent.size) {
        event_add(file_writer->on_writable, NULL);
    } else {
        file_writer->sent = 0;
        buffer_free(&file_writer->unsent);
    }
}

static enum file_writer_event take_report(struct file_writer *file_writer)
{
    struct file_writer_report *report = &file_writer->report;

    file_writer->received = 0;
    file_writer->owes_since_ns = 0;
    report->error.text[sizeof(report->error.text) - 1] = '\0';
    report->path[sizeof(report->path) - 1] = '\0';
    if (report->result)
        return FILE_WRITER_FAILED;
    if (file_writer->is_ready)
        return FILE_WRITER_FINISHED;
    file_writer->is_ready = true;
    return FILE_WRITER_READY;
}

static enum file_writer_event check_patience(struct file_writer *file_writer)
{
    int64_t now_ns = monotonic_ns();
    int64_t patience_ns = file_writer->is_ready ? WRITE_PATIENCE_NS : READY_PATIENCE_NS;
    struct proc_stat stat;

    if (file_writer->is_ready && !file_writer->is_dismissed && !file_writer->unsent.size)
        file_writer->owes_since_ns = 0;
    else if (!file_writer->owes_since_ns)
        file_writer->owes_since_ns = now_ns;
    if (!file_writer->owes_since_ns || now_ns - file_writer->owes_since_ns < STOPPED_PATIENCE_NS)
        return FILE_WRITER_SILENT;
    if (proc_stat(file_writer->pid, 0, &stat) && stat.state == 'T')
        return fail(&file_writer->report.error, FILE_WRITER_STALLED,
                    "the process that writes the file, %d, was stopped", file_writer->pid);
    if (now_ns - file_writer->owes_since_ns < patience_ns)
        return FILE_WRITER_SILENT;
    return fail(&file_writer->report.error, FILE_WRITER_STALLED,
                "the file system did not answer for %s", text_of_duration(patience_ns).text);
}

enum file_writer_event file_writer_poll(struct file_writer *file_writer)
{
    ssize_t got;

    send_some(file_writer);
    got = recv(file_writer->socket, (char *)&file_writer->report + file_writer->received,
               sizeof(file_writer->report) - file_writer->received, MSG_DONTWAIT);
    if (!got || (got < 0 && errno != EAGAIN))
        return fail(&file_writer->report.error, FILE_WRITER_GONE,
                    "the process that writes the file, %d, was killed", file_writer->pid);
    file_writer->received += (size_t)MAX(got, 0);
    return file_writer->received == sizeof(file_writer->report) ? take_report(file_writer)
                                                                : check_patience(file_writer);
}
