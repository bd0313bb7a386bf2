/* Recognizes a poll as dynolog does, which compares only the first letters of the type. */
#include "plugin/helpers/relay/poll.h"

#include <string.h>

struct poll_head {
    uint64_t size;
    char type[32];
    int32_t mask, pid_count;
    int64_t job_id;
};

bool poll_read(const struct note *note, uint8_t *bytes, size_t size,
               Rankscope__V1__DynologPoll *request)
{
    struct poll_head head = {0};

    if (note->poll_size > sizeof(head))
        memcpy(&head, bytes, sizeof(head));
    if (strncmp(head.type, "req", 3) != 0 || head.pid_count <= 0)
        return false;
    if ((note->poll_size - sizeof(head)) / sizeof(int32_t) < (size_t)head.pid_count)
        return false;
    *request = (Rankscope__V1__DynologPoll)RANKSCOPE__V1__DYNOLOG_POLL__INIT;
    request->pid = note->pid;
    request->unix_ns = note->unix_ns;
    request->job_id = head.job_id;
    request->mask = head.mask;
    if (size > note->poll_size + NOTE_HEADER_BYTES)
        request->config = (ProtobufCBinaryData){size - note->poll_size - NOTE_HEADER_BYTES,
                                                bytes + note->poll_size + NOTE_HEADER_BYTES};
    return true;
}
