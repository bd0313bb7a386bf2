/* One trace from many monitors: agrees on its steps, and merges their pages into one file. */
#include "ipc/client/connection.h"
#include "ipc/client/fleet.h"
#include "proto/codec/trace_file.h"
#include "proto/codec/wire.h"
#include "trace.pb-c.h"

#include <stdlib.h>

#define PAGE_WAIT_NS (200 * MS_NS)
#define DEVICE_START_NS (5 * SECOND_NS)
#define MAX_RANKS_NAMED 16

struct job_start {
    struct entry entry;
    uint64_t step;
};

/* NULL without memory. */
static struct job_start *start_of(struct table *jobs, const Rankscope__V1__FirstStep *first)
{
    error_text key;

    error_format(&key, "%u %s", first->uid, first->job);
    return table_get(jobs, key.text, strlen(key.text), sizeof(struct job_start), SIZE_MAX);
}

/* Each node is sent its own proposals back, each raised to the highest of its job. */
static bool agree(struct fleet *fleet, const Rankscope__V1__TraceStarted *const *proposals)
{
    const Rankscope__V1__Response *reply;
    struct table jobs = {0};
    struct link *link;
    bool ok = true;

    for (int sends = 0; sends < 2; sends++) {
        for (size_t i = 0; i < fleet->count; i++) {
            Rankscope__V1__AgreeOnSteps request = RANKSCOPE__V1__AGREE_ON_STEPS__INIT;

            if (!proposals[i])
                continue;
            request.trace_id = proposals[i]->trace_id;
            request.first_steps = proposals[i]->first_steps;
            request.n_first_steps = proposals[i]->n_first_steps;
            for (size_t j = 0; j < request.n_first_steps; j++) {
                Rankscope__V1__FirstStep *first = request.first_steps[j];
                struct job_start *job = start_of(&jobs, first);

                ok &= job != NULL;
                if (job)
                    first->step = job->step = MAX(job->step, first->step);
            }
            if (sends)
                link_call(fleet->nodes[i].link, RANKSCOPE__V1__REQUEST__CALL_AGREE_ON_STEPS,
                          &request, true, 0);
        }
    }
    table_clear(&jobs);
    while ((link = links_next(fleet->links, INT64_MAX, &fleet->arena, &reply)))
        fleet_expect(link, reply, RANKSCOPE__V1__RESPONSE__RESULT_DONE);
    return ok;
}

static void ask_for_more(const struct fleet *fleet, struct fleet_node *node)
{
    Rankscope__V1__ReadTrace read = RANKSCOPE__V1__READ_TRACE__INIT;
    Rankscope__V1__StopTrace stop = RANKSCOPE__V1__STOP_TRACE__INIT;

    read.trace_id = stop.trace_id = node->share.trace_id;
    node->share.is_stopping = fleet->wants_stop && !node->share.has_stopped;
    if (node->share.is_stopping)
        link_call(node->link, RANKSCOPE__V1__REQUEST__CALL_STOP_TRACE, &stop, true, 0);
    else
        link_call(node->link, RANKSCOPE__V1__REQUEST__CALL_READ_TRACE, &read, false, PAGE_WAIT_NS);
}

/* If every node that answers refuses, that is the request's fault, and the links stay good. */
static int take_starts(struct fleet *fleet, const Rankscope__V1__TraceStarted **starts,
                       error_text *error)
{
    const Rankscope__V1__Error **refusals = calloc(fleet->count, sizeof(void *)), *refusal = NULL;
    const Rankscope__V1__Response *reply;
    struct link *link;
    bool has_any = false;

    while ((link = links_next(fleet->links, INT64_MAX, &fleet->arena, &reply))) {
        if (refusals && reply && reply->result_case == RANKSCOPE__V1__RESPONSE__RESULT_ERROR) {
            refusals[link->index] = reply->error;
            if (!refusal || refusal->code == RANKSCOPE__V1__ERROR__CODE__NOT_FOUND)
                refusal = reply->error;
            continue;
        }
        starts[link->index] =
            fleet_expect(link, reply, RANKSCOPE__V1__RESPONSE__RESULT_TRACE_STARTED);
        if (starts[link->index])
            fleet->nodes[link->index].share.trace_id = starts[link->index]->trace_id;
        has_any |= starts[link->index] != NULL;
    }
    for (size_t i = 0; has_any && refusal && i < fleet->count; i++) {
        if (refusals[i] && refusals[i]->code == RANKSCOPE__V1__ERROR__CODE__NOT_FOUND)
            host_messages_add(&fleet->notes, fleet->nodes[i].link->label, refusals[i]->message);
        else if (refusals[i])
            link_fail(fleet->nodes[i].link, "%.400s", refusals[i]->message);
    }
    free(refusals);
    if (has_any)
        return 0;
    return refusal ? connection_refusal(refusal, error) : fleet_check_any_left(fleet, error);
}

int fleet_trace_start(struct fleet *fleet, Rankscope__V1__StartTrace *request, error_text *error)
{
    const Rankscope__V1__TraceStarted **starts;
    int result;

    if (fleet->is_tracing)
        return fail(error, -EBUSY, "this client's trace has not been read to its last page");
    fleet->has_version = fleet->wants_stop = false;
    host_messages_clear(&fleet->notes);
    table_clear(&fleet->unseen_ranks);
    for (size_t i = 0; i < request->n_ranks; i++)
        if (!table_get(&fleet->unseen_ranks, &request->ranks[i], sizeof(uint32_t),
                       sizeof(struct entry), SIZE_MAX))
            return fail_memory(error);
    for (size_t i = 0; i < fleet->count; i++)
        fleet->nodes[i].share = (struct fleet_share){0};
    starts = calloc(fleet->count + 1, sizeof(void *));
    if (!starts)
        return fail_memory(error);
    request->is_one_of_many = true;
    fleet_call_all(fleet, RANKSCOPE__V1__REQUEST__CALL_START_TRACE, request, true,
                   *request->device || request->n_kinds ? DEVICE_START_NS : 0);
    result = take_starts(fleet, starts, error);
    if (!result && request->window_case == RANKSCOPE__V1__START_TRACE__WINDOW_STEPS &&
        !agree(fleet, starts))
        result = fail_memory(error);
    for (size_t i = 0; !result && i < fleet->count; i++)
        if (starts[i] && !fleet->nodes[i].link->trouble)
            ask_for_more(fleet, &fleet->nodes[i]);
    free(starts);
    fleet->is_tracing = !result;
    return result;
}

/* A chunk begins with its trainer, which is all that is unpacked of it. */
static int take_chunk(struct fleet *fleet, const struct fleet_node *node,
                      const struct buffer *chunk)
{
    const uint8_t *at = chunk->data, *end = at + chunk->size;
    uint8_t head[1 + VARINT_MAX_BYTES] = {TAG_CHUNK};
    Rankscope__V1__Trainer *trainer = NULL;
    struct buffer first = {0};
    struct entry *unseen;
    uint64_t size;
    bool ok;

    at = at < end && *at == WIRE_TAG(1, WIRE_BYTES) ? varint_get(at + 1, end, &size) : NULL;
    if (at && size <= (size_t)(end - at))
        trainer = arena_unpack(&fleet->arena, &rankscope__v1__trainer__descriptor, at, size);
    if (!trainer)
        return -EBADMSG;
    at += size;
    size = (size_t)(end - at);
    unseen = table_find(&fleet->unseen_ranks, &trainer->rank, sizeof(trainer->rank));
    if (unseen)
        table_remove(&fleet->unseen_ranks, unseen);
    trainer->host = node->host;
    ok = wire_append_message(&first, WIRE_TAG(1, WIRE_BYTES), trainer) &&
         buffer_append(&fleet->data, head,
                       (size_t)(varint_put(head + 1, first.size + size) - head)) &&
         buffer_append(&fleet->data, first.data, first.size) &&
         buffer_append(&fleet->data, at, size);
    buffer_free(&first);
    return ok ? 0 : -ENOMEM;
}

/* Keeps the chunks, and drops the node's own version and end. */
static int take_chunks(struct fleet *fleet, const struct fleet_node *node, ProtobufCBinaryData data)
{
    struct trace_reader reader;
    int result = trace_reader_open_page(&reader, data.data, data.len);

    while (!result && (result = trace_reader_next_piece(&reader, NULL)) > 0)
        result = take_chunk(fleet, node, &reader.piece);
    if (!result && reader.offset != data.len)
        result = -EBADMSG;
    trace_reader_close(&reader);
    return result;
}

static void take_reply(struct fleet *fleet, struct fleet_node *node,
                       const Rankscope__V1__Response *reply)
{
    struct fleet_share *share = &node->share;
    const Rankscope__V1__TracePage *page;
    size_t before = fleet->data.size;
    int result;

    if (share->is_stopping) {
        share->has_stopped = true;
        if (fleet_expect(node->link, reply, RANKSCOPE__V1__RESPONSE__RESULT_DONE))
            ask_for_more(fleet, node);
        return;
    }
    page = fleet_expect(node->link, reply, RANKSCOPE__V1__RESPONSE__RESULT_TRACE_PAGE);
    if (!page)
        return;
    result = page->data.len ? take_chunks(fleet, node, page->data) : 0;
    if (result) {
        fleet->data.size = before;
        link_fail(node->link, "%s",
                  result == -ENOMEM ? "out of memory" : "a page is damaged, or of a newer format");
        return;
    }
    share->records = page->records;
    share->lost = page->lost;
    share->trainers = page->trainers;
    share->percent = page->percent;
    for (size_t i = 0; page->trainers && i < page->n_notes; i++)
        host_messages_add(&fleet->notes, node->link->label, page->notes[i]);
    if (!page->last)
        ask_for_more(fleet, node);
}

static bool note_unseen_ranks(struct fleet *fleet)
{
    error_text text = {"no trainer on these hosts has rank"}, before;
    size_t count = 0;
    char *line;

    TABLE_EACH(entry, rank, &fleet->unseen_ranks) {
        before = text;
        if (count <= MAX_RANKS_NAMED)
            error_format(&text, count < MAX_RANKS_NAMED ? "%s%s %u" : "%s, ...", before.text,
                         count ? "," : "", *(const uint32_t *)table_key(rank));
        count++;
    }
    line = arena_text(&fleet->arena, text.text);
    return !count || !fleet->page.trainers || buffer_append(&fleet->lines, &line, sizeof(line));
}

static bool finish(struct fleet *fleet)
{
    Rankscope__V1__TraceEnd end = RANKSCOPE__V1__TRACE_END__INIT;

    fleet->lines.size = 0;
    end.missing_hosts = arena_alloc(&fleet->arena, fleet->count * sizeof(char *));
    if (!end.missing_hosts || !fleet_troubles(fleet, &fleet->arena, &fleet->lines) ||
        !note_unseen_ranks(fleet) ||
        !host_messages_write(&fleet->notes, &fleet->arena, &fleet->lines))
        return false;
    for (const struct fleet_node *node = fleet->nodes; node < fleet->nodes + fleet->count; node++)
        if (node->link->trouble)
            end.missing_hosts[end.n_missing_hosts++] =
                node->host ? node->host : (char *)node->link->label;
    end.notes = fleet->lines.data;
    end.n_notes = BUFFER_COUNT(&fleet->lines, char *);
    fleet->page.notes = fleet->lines.data;
    fleet->page.note_count = end.n_notes;
    return wire_append_message(&fleet->data, TAG_TRACE_END, &end);
}

static void add_up(struct fleet *fleet)
{
    struct rankscope_page *page = &fleet->page;

    *page = (struct rankscope_page){.last = !links_pending(fleet->links), .percent = 100};
    for (const struct fleet_node *node = fleet->nodes; node < fleet->nodes + fleet->count; node++) {
        page->records += node->share.records;
        page->lost += node->share.lost;
        page->trainers += node->share.trainers;
        if (node->share.trace_id && !node->link->trouble)
            page->percent = MIN(page->percent, node->share.percent);
    }
}

int fleet_trace_next(struct fleet *fleet, const struct rankscope_page **page, error_text *error)
{
    int64_t until_ns = monotonic_ns() + PAGE_WAIT_NS;
    const Rankscope__V1__Response *reply;
    struct link *link;

    if (!fleet->is_tracing)
        return fail(error, -ENOENT, "this client has no trace");
    fleet->data.size = 0;
    if (!fleet->has_version && !trace_append_version(&fleet->data))
        return fail_memory(error);
    fleet->has_version = true;
    do {
        arena_release(&fleet->arena);
        link = links_next(fleet->links, until_ns, &fleet->arena, &reply);
        if (link)
            take_reply(fleet, &fleet->nodes[link->index], reply);
    } while (link && !fleet->data.size && monotonic_ns() < until_ns);
    add_up(fleet);
    fleet->is_tracing = !fleet->page.last;
    if (fleet->page.last && !finish(fleet))
        return fail_memory(error);
    fleet->page.data = fleet->data.data;
    fleet->page.size = fleet->data.size;
    *page = &fleet->page;
    return 0;
}
