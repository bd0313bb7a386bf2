/* Talks to a scribe, which its user may stop or kill at any time. */
#include "plugin/core/helper.h"
#include "plugin/core/proc.h"
#include "plugin/frontends/dynolog/recording/recording_private.h"
#include "proto/util/text.h"

#include <sys/socket.h>
#include <unistd.h>

#define READY_PATIENCE_NS (10 * SECOND_NS)
#define WRITE_PATIENCE_NS (60 * SECOND_NS)
#define STOPPED_PATIENCE_NS (2 * SECOND_NS)

int scribe_open(struct scribe *scribe, const struct trainer *trainer, struct event_base *events,
                event_callback_fn wake, void *context, error_text *error)
{
    int result = helper_start("scribe", trainer->uid, (unsigned)trainer->pid, SOCK_STREAM,
                              &scribe->pid, &scribe->socket);

    if (result)
        return fail(error, result, "cannot start lib/rankscope/scribe: %s", strerror(-result));
    scribe->on_readable = event_new(events, scribe->socket, EV_READ | EV_PERSIST, wake, context);
    scribe->on_writable = event_new(events, scribe->socket, EV_WRITE, wake, context);
    return scribe->on_readable && scribe->on_writable && !event_add(scribe->on_readable, NULL)
               ? 0
               : fail_memory(error);
}

void scribe_close(struct scribe *scribe, struct buffer *killed)
{
    if (scribe->on_readable)
        event_free(scribe->on_readable);
    if (scribe->on_writable)
        event_free(scribe->on_writable);
    helper_kill(scribe->pid, killed);
    if (scribe->pid)
        close(scribe->socket);
    buffer_free(&scribe->unsent);
}

bool scribe_tell(struct scribe *scribe, enum scribe_verb verb, const void *payload, size_t size)
{
    const struct scribe_header header = {verb, (uint32_t)size};
    char *room = buffer_grow(&scribe->unsent, sizeof(header) + size);

    if (!room)
        return false;
    memcpy(room, &header, sizeof(header));
    if (size)
        memcpy(room + sizeof(header), payload, size);
    scribe->is_dismissed |= verb == SCRIBE_END || verb == SCRIBE_CANCEL;
    event_add(scribe->on_writable, NULL);
    return true;
}

static void send_some(struct scribe *scribe)
{
    ssize_t sent;

    if (!scribe->unsent.size)
        return;
    /* If the scribe has gone, reading says so. */
    sent = send(scribe->socket, (char *)scribe->unsent.data + scribe->sent,
                scribe->unsent.size - scribe->sent, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent > 0) {
        scribe->sent += (size_t)sent;
        scribe->owes_since_ns = scribe->is_ready ? 0 : scribe->owes_since_ns;
    }
    if (scribe->sent < scribe->unsent.size) {
        event_add(scribe->on_writable, NULL);
    } else {
        scribe->sent = 0;
        buffer_free(&scribe->unsent);
    }
}

static enum scribe_news take_report(struct scribe *scribe)
{
    struct scribe_report *report = &scribe->report;

    scribe->received = 0;
    scribe->owes_since_ns = 0;
    report->error.text[sizeof(report->error.text) - 1] = '\0';
    report->path[sizeof(report->path) - 1] = '\0';
    if (report->result)
        return SCRIBE_FAILED;
    if (scribe->is_ready)
        return SCRIBE_FINISHED;
    scribe->is_ready = true;
    return SCRIBE_READY;
}

static enum scribe_news check_patience(struct scribe *scribe)
{
    int64_t now_ns = monotonic_ns();
    int64_t patience_ns = scribe->is_ready ? WRITE_PATIENCE_NS : READY_PATIENCE_NS;
    struct proc_stat stat;

    if (scribe->is_ready && !scribe->is_dismissed && !scribe->unsent.size)
        scribe->owes_since_ns = 0;
    else if (!scribe->owes_since_ns)
        scribe->owes_since_ns = now_ns;
    if (!scribe->owes_since_ns || now_ns - scribe->owes_since_ns < STOPPED_PATIENCE_NS)
        return SCRIBE_SILENT;
    if (proc_stat(scribe->pid, 0, &stat) && stat.state == 'T')
        return fail(&scribe->report.error, SCRIBE_STALLED,
                    "the process that writes the file, %d, was stopped", scribe->pid);
    if (now_ns - scribe->owes_since_ns < patience_ns)
        return SCRIBE_SILENT;
    return fail(&scribe->report.error, SCRIBE_STALLED, "the file system did not answer for %s",
                text_of_duration(patience_ns).text);
}

enum scribe_news scribe_poll(struct scribe *scribe)
{
    ssize_t got;

    send_some(scribe);
    got = recv(scribe->socket, (char *)&scribe->report + scribe->received,
               sizeof(scribe->report) - scribe->received, MSG_DONTWAIT);
    if (!got || (got < 0 && errno != EAGAIN))
        return fail(&scribe->report.error, SCRIBE_GONE,
                    "the process that writes the file, %d, was killed", scribe->pid);
    scribe->received += (size_t)MAX(got, 0);
    return scribe->received == sizeof(scribe->report) ? take_report(scribe)
                                                      : check_patience(scribe);
}
