/* Talks to a file writer: a child that runs as the trainer's user, who may stop or kill it. */
#include "plugin/core/events.h"
#include "plugin/core/helper.h"
#include "plugin/core/proc.h"
#include "plugin/frontends/dynolog/recording/private.h"
#include "proto/util/text.h"

#include <sys/socket.h>
#include <unistd.h>

#define READY_TIMEOUT_NS (10 * SECOND_NS)
#define WRITE_TIMEOUT_NS (60 * SECOND_NS)
#define STOPPED_TIMEOUT_NS (2 * SECOND_NS)

int file_writer_open(struct file_writer *writer, const struct trainer *trainer,
                     struct event_base *events, event_callback_fn wake, void *context,
                     error_text *error)
{
    int result = helper_start("scribe", trainer->uid, (unsigned)trainer->pid, SOCK_STREAM,
                              &writer->pid, &writer->socket);

    if (result)
        return fail(error, result, "cannot start lib/rankscope/scribe: %s", strerror(-result));
    writer->on_readable = event_new(events, writer->socket, EV_READ | EV_PERSIST, wake, context);
    writer->on_writable = event_new(events, writer->socket, EV_WRITE, wake, context);
    if (!writer->on_readable || !writer->on_writable || event_add(writer->on_readable, NULL))
        return fail_memory(error);
    return 0;
}

void file_writer_close(struct file_writer *writer, struct buffer *killed)
{
    event_destroy(writer->on_readable);
    event_destroy(writer->on_writable);
    helper_kill(writer->pid, killed);
    if (writer->pid)
        close(writer->socket);
    buffer_free(&writer->unsent);
}

int file_writer_send(struct file_writer *writer, enum file_writer_command command,
                     const void *payload, size_t size, error_text *error)
{
    const struct file_writer_header header = {command, (uint32_t)size};
    char *room = buffer_grow(&writer->unsent, sizeof(header) + size);

    if (!room)
        return fail_memory(error);
    memcpy(room, &header, sizeof(header));
    if (size)
        memcpy(room + sizeof(header), payload, size);
    writer->is_ending |= command == FILE_WRITER_END || command == FILE_WRITER_CANCEL;
    event_add(writer->on_writable, NULL);
    return 0;
}

static void send_some(struct file_writer *writer)
{
    if (!writer->unsent.size)
        return;
    /* If the file writer has gone, the next recv() reports it. */
    ssize_t sent = send(writer->socket, (char *)writer->unsent.data + writer->sent,
                        writer->unsent.size - writer->sent, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent > 0) {
        writer->sent += (size_t)sent;
        if (writer->is_ready)
            writer->waiting_since_ns = 0;
    }
    if (writer->sent < writer->unsent.size) {
        event_add(writer->on_writable, NULL);
    } else {
        writer->sent = 0;
        buffer_free(&writer->unsent);
    }
}

static enum file_writer_event take_report(struct file_writer *writer)
{
    struct file_writer_report *report = &writer->report;

    writer->received = 0;
    writer->waiting_since_ns = 0;
    report->error.text[sizeof(report->error.text) - 1] = '\0';
    report->path[sizeof(report->path) - 1] = '\0';
    if (report->result)
        return FILE_WRITER_FAILED;
    if (writer->is_ready)
        return FILE_WRITER_FINISHED;
    writer->is_ready = true;
    return FILE_WRITER_READY;
}

static enum file_writer_event check_timeout(struct file_writer *writer)
{
    int64_t now_ns = monotonic_ns();
    int64_t timeout_ns = writer->is_ready ? WRITE_TIMEOUT_NS : READY_TIMEOUT_NS;
    struct proc_stat stat;

    if (writer->is_ready && !writer->is_ending && !writer->unsent.size)
        writer->waiting_since_ns = 0;
    else if (!writer->waiting_since_ns)
        writer->waiting_since_ns = now_ns;
    if (!writer->waiting_since_ns || now_ns - writer->waiting_since_ns < STOPPED_TIMEOUT_NS)
        return FILE_WRITER_NO_EVENT;
    if (proc_stat(writer->pid, 0, &stat) && stat.state == 'T')
        return fail(&writer->report.error, FILE_WRITER_STALLED,
                    "the process that writes the file, %d, was stopped", writer->pid);
    if (now_ns - writer->waiting_since_ns < timeout_ns)
        return FILE_WRITER_NO_EVENT;
    return fail(&writer->report.error, FILE_WRITER_STALLED, "the file system did not answer for %s",
                text_of_duration(timeout_ns).text);
}

enum file_writer_event file_writer_poll(struct file_writer *writer)
{
    send_some(writer);
    ssize_t got = recv(writer->socket, (char *)&writer->report + writer->received,
                       sizeof(writer->report) - writer->received, MSG_DONTWAIT);
    if (!got || (got < 0 && errno != EAGAIN))
        return fail(&writer->report.error, FILE_WRITER_GONE,
                    "the process that writes the file, %d, was killed", writer->pid);
    writer->received += (size_t)MAX(got, 0);
    return writer->received == sizeof(writer->report) ? take_report(writer) : check_timeout(writer);
}
