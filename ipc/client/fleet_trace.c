/* One trace from many monitors: agrees on its steps, and merges their pages into one file. */
#include "ipc/client/fleet_private.h"
#include "proto/codec/trace_file.h"
#include "proto/codec/wire.h"
#include "trace.pb-c.h"

#define PAGE_WAIT_NS (200 * MS_NS)
#define DEVICE_START_NS (5 * SECOND_NS)
#define MAX_RANKS_NAMED 16

struct job_start {
    struct entry entry;
    uint64_t step;
};

/* Raises each proposed first step to the highest that is known for its job. */
static bool raise_first_steps(struct table *jobs, const Rankscope__V1__TraceStarted *started)
{
    for (size_t i = 0; started && i < started->n_first_steps; i++) {
        Rankscope__V1__FirstStep *first = started->first_steps[i];
        error_text key;

        error_format(&key, "%u %s", first->uid, first->job);
        struct job_start *job = table_get(jobs, key.text, strlen(key.text), sizeof(*job), SIZE_MAX);
        if (!job)
            return false;
        first->step = job->step = MAX(job->step, first->step);
    }
    return true;
}

/* Sends each node its own proposals back, raised so that a job starts at one step on all nodes. */
static int agree_on_steps(struct fleet *fleet, error_text *error)
{
    struct table jobs = {0};
    struct link_reply reply;
    bool ok = true;

    for (size_t i = 0; i < fleet->count; i++)
        ok &= raise_first_steps(&jobs, fleet->nodes[i].trace.started);
    for (size_t i = 0; i < fleet->count; i++) {
        const Rankscope__V1__TraceStarted *started = fleet->nodes[i].trace.started;
        Rankscope__V1__AgreeOnSteps request = RANKSCOPE__V1__AGREE_ON_STEPS__INIT;

        if (!started)
            continue;
        ok &= raise_first_steps(&jobs, started);
        request.trace_id = started->trace_id;
        request.first_steps = started->first_steps;
        request.n_first_steps = started->n_first_steps;
        links_start_call(fleet->links, i,
                         LINK_REQUEST(AGREE_ON_STEPS, &request, DONE, .skips_queue = true));
    }
    table_clear(&jobs);
    while (fleet_next_reply(fleet, &reply))
        continue;
    return ok ? 0 : fail_memory(error);
}

/* Asks a node for its next page, or to stop first if the caller wants that. */
static void continue_trace(struct fleet *fleet, size_t index)
{
    Rankscope__V1__ReadTrace read = RANKSCOPE__V1__READ_TRACE__INIT;
    Rankscope__V1__StopTrace stop = RANKSCOPE__V1__STOP_TRACE__INIT;
    struct node_trace *trace = &fleet->nodes[index].trace;

    read.trace_id = stop.trace_id = trace->id;
    trace->is_stopping = fleet->wants_stop && !trace->has_stopped;
    links_start_call(fleet->links, index,
                     trace->is_stopping
                         ? LINK_REQUEST(STOP_TRACE, &stop, DONE, .skips_queue = true)
                         : LINK_REQUEST(READ_TRACE, &read, TRACE_PAGE, .extra_ns = PAGE_WAIT_NS));
}

/* If every node that answers refuses, the request is at fault, and no node counts as failed. */
static int collect_starts(struct fleet *fleet, error_text *error)
{
    struct link_reply reply, refusal = {0};
    bool has_started = false;

    while (links_next(fleet->links, INT64_MAX, &fleet->arena, &reply)) {
        struct fleet_node *node = &fleet->nodes[reply.index];

        if (reply.is_refusal) {
            node->trace.refusal = reply.result;
            node->error = reply.error;
            /* Prefer any other refusal to -ENOENT, which says only that no trainer matched. */
            if (!refusal.result || refusal.result == -ENOENT)
                refusal = reply;
        } else if (reply.result) {
            fleet_fail_node(fleet, reply.index, &reply.error);
        } else {
            node->trace.started = reply.message;
            node->trace.id = node->trace.started->trace_id;
            has_started = true;
        }
    }
    if (!has_started && refusal.result)
        return fail(error, refusal.result, "%s", refusal.error.text);
    for (size_t i = 0; i < fleet->count; i++) {
        const struct fleet_node *node = &fleet->nodes[i];

        if (node->trace.refusal == -ENOENT)
            host_messages_add(&fleet->notes, node->label, node->error.text);
        else if (node->trace.refusal)
            fleet_fail_node(fleet, i, &node->error);
    }
    return fleet_check_any_left(fleet, error);
}

int fleet_trace_start(struct fleet *fleet, Rankscope__V1__StartTrace *request, error_text *error)
{
    bool may_start_device = *request->device || request->n_kinds;

    fleet->has_version = fleet->wants_stop = false;
    host_messages_clear(&fleet->notes);
    table_clear(&fleet->unseen_ranks);
    for (size_t i = 0; i < request->n_ranks; i++)
        if (!table_get(&fleet->unseen_ranks, &request->ranks[i], sizeof(uint32_t),
                       sizeof(struct entry), SIZE_MAX))
            return fail_memory(error);
    for (size_t i = 0; i < fleet->count; i++)
        fleet->nodes[i].trace = (struct node_trace){0};

    request->is_one_of_many = true;
    fleet_call_all(fleet, LINK_REQUEST(START_TRACE, request, TRACE_STARTED, .skips_queue = true,
                                       .extra_ns = may_start_device ? DEVICE_START_NS : 0));
    int result = collect_starts(fleet, error);
    if (!result && request->window_case == RANKSCOPE__V1__START_TRACE__WINDOW_STEPS)
        result = agree_on_steps(fleet, error);
    for (size_t i = 0; !result && i < fleet->count; i++)
        if (fleet->nodes[i].trace.started && !fleet->nodes[i].has_failed)
            continue_trace(fleet, i);
    return result;
}

void fleet_trace_stop(struct fleet *fleet)
{
    fleet->wants_stop = true;
}

/* Copies a chunk or rows, and sets the node's host name in the trainer, which is the first field.
 */
static int copy_chunk(struct fleet *fleet, const struct fleet_node *node,
                      const struct trace_reader *reader)
{
    const struct buffer *chunk = &reader->piece;
    const uint8_t *at = chunk->data, *end = at + chunk->size;
    uint8_t head[1 + VARINT_MAX_BYTES] = {reader->has_rank_steps ? TAG_RANK_STEPS : TAG_CHUNK};
    struct buffer first = {0};
    uint64_t size;

    if (at == end || *at != WIRE_TAG(1, WIRE_BYTES))
        return -EBADMSG;
    at = varint_get(at + 1, end, &size);
    if (!at || size > (size_t)(end - at))
        return -EBADMSG;
    Rankscope__V1__Trainer *trainer =
        arena_unpack(&fleet->arena, &rankscope__v1__trainer__descriptor, at, size);
    if (!trainer)
        return -EBADMSG;
    at += size;
    size = (size_t)(end - at);
    struct entry *unseen = table_find(&fleet->unseen_ranks, &trainer->rank, sizeof(trainer->rank));
    if (unseen)
        table_remove(&fleet->unseen_ranks, unseen);
    trainer->host = (char *)node->host;
    bool ok = wire_append_message(&first, WIRE_TAG(1, WIRE_BYTES), trainer) &&
              buffer_append(&fleet->data, head,
                            (size_t)(varint_put(head + 1, first.size + size) - head)) &&
              buffer_append(&fleet->data, first.data, first.size) &&
              buffer_append(&fleet->data, at, size);
    buffer_free(&first);
    return ok ? 0 : -ENOMEM;
}

/* Copies all the page's chunks, or none on failure. Omits the node's version and TraceEnd. */
static int copy_chunks(struct fleet *fleet, const struct fleet_node *node, ProtobufCBinaryData data)
{
    size_t size_before = fleet->data.size;
    struct trace_reader reader;
    int result = trace_reader_open_page(&reader, data.data, data.len);

    while (!result && (result = trace_reader_next_piece(&reader, NULL)) > 0)
        result = copy_chunk(fleet, node, &reader);
    if (!result && reader.offset != data.len)
        result = -EBADMSG;
    trace_reader_close(&reader);
    if (result)
        fleet->data.size = size_before;
    return result;
}

static int merge_page(struct fleet *fleet, struct fleet_node *node,
                      const Rankscope__V1__TracePage *page, error_text *error)
{
    int result = page->data.len ? copy_chunks(fleet, node, page->data) : 0;

    if (result == -ENOMEM)
        return fail_memory(error);
    if (result)
        return fail(error, result, "a page is damaged, or of a newer format");
    node->trace.records = page->records;
    node->trace.lost = page->lost;
    node->trace.trainers = page->trainers;
    node->trace.percent = page->percent;
    for (size_t i = 0; page->trainers && i < page->n_notes; i++)
        host_messages_add(&fleet->notes, node->label, page->notes[i]);
    return 0;
}

static void on_reply(struct fleet *fleet, struct link_reply *reply)
{
    struct fleet_node *node = &fleet->nodes[reply->index];
    const Rankscope__V1__TracePage *page = node->trace.is_stopping ? NULL : reply->message;

    node->trace.has_stopped |= node->trace.is_stopping;
    if (page)
        reply->result = merge_page(fleet, node, page, &reply->error);
    if (reply->result)
        fleet_fail_node(fleet, reply->index, &reply->error);
    else if (!page || !page->last)
        continue_trace(fleet, reply->index);
}

static void add_line(void *context, const char *text)
{
    struct fleet *fleet = context;
    char *line = arena_text(&fleet->arena, text);

    if (!*line || !buffer_append(&fleet->lines, &line, sizeof(line)))
        fleet->has_lost_line = true;
}

static void note_unseen_ranks(struct fleet *fleet)
{
    error_text text = {"no trainer on these hosts has rank"}, before;
    size_t count = 0;

    TABLE_EACH(entry, rank, &fleet->unseen_ranks) {
        before = text;
        if (count <= MAX_RANKS_NAMED)
            error_format(&text, count < MAX_RANKS_NAMED ? "%s%s %u" : "%s, ...", before.text,
                         count ? "," : "", *(const uint32_t *)table_key(rank));
        count++;
    }
    if (count)
        add_line(fleet, text.text);
}

/* Appends the trace's end, with its notes and missing hosts. False when out of memory. */
static bool append_end(struct fleet *fleet, struct rankscope_page *page)
{
    Rankscope__V1__TraceEnd end = RANKSCOPE__V1__TRACE_END__INIT;

    fleet->lines.size = 0;
    fleet->has_lost_line = false;
    fleet_visit_failures(fleet, add_line, fleet);
    if (page->trainers)
        note_unseen_ranks(fleet);
    host_messages_visit(&fleet->notes, add_line, fleet);
    end.missing_hosts = arena_alloc(&fleet->arena, fleet->count * sizeof(char *));
    if (fleet->has_lost_line || !end.missing_hosts)
        return false;
    for (const struct fleet_node *node = fleet->nodes; node < fleet->nodes + fleet->count; node++)
        if (node->has_failed)
            end.missing_hosts[end.n_missing_hosts++] = (char *)(node->host ?: node->label);
    page->notes = fleet->lines.data;
    end.notes = fleet->lines.data;
    page->note_count = end.n_notes = BUFFER_COUNT(&fleet->lines, char *);
    return wire_append_message(&fleet->data, TAG_TRACE_END, &end);
}

static void sum_progress(const struct fleet *fleet, struct rankscope_page *page)
{
    *page = (struct rankscope_page){.last = !links_have_calls(fleet->links), .percent = 100};
    for (const struct fleet_node *node = fleet->nodes; node < fleet->nodes + fleet->count; node++) {
        page->records += node->trace.records;
        page->lost += node->trace.lost;
        page->trainers += node->trace.trainers;
        if (node->trace.id && !node->has_failed)
            page->percent = MIN(page->percent, node->trace.percent);
    }
}

int fleet_trace_next(struct fleet *fleet, struct rankscope_page *page, error_text *error)
{
    int64_t until_ns = monotonic_ns() + PAGE_WAIT_NS;
    struct link_reply reply;

    fleet->data.size = 0;
    if (!fleet->has_version && !trace_append_version(&fleet->data))
        return fail_memory(error);
    fleet->has_version = true;
    do {
        arena_release(&fleet->arena);
        if (!links_next(fleet->links, until_ns, &fleet->arena, &reply))
            break;
        on_reply(fleet, &reply);
    } while (!fleet->data.size && monotonic_ns() < until_ns);
    sum_progress(fleet, page);
    if (page->last && !append_end(fleet, page))
        return fail_memory(error);
    page->data = fleet->data.data;
    page->size = fleet->data.size;
    return 0;
}
