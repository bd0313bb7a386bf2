/* The client library's public calls. Each goes to the local monitor, or to a fleet of hosts. */
#include "ipc/client/fleet.h"
#include "ipc/transport/sp.h"
#include "proto/codec/trace_file.h"

#define DEFAULT_TIMEOUT_MS 10000
#define TRACE_NOT_READ "this client's trace has not been read to its last page"

typedef void (*trainer_visitor)(void *context, const struct rankscope_trainer_status *);

struct rankscope_client {
    struct links *links;
    struct fleet *fleet; /* NULL for the local monitor */
    bool is_tracing;
    uint64_t trace_id; /* on the local monitor; 0: none */
    struct rankscope_page page;
};

static int call_local(struct rankscope_client *client, const struct link_request *request,
                      void *reply, error_text *error)
{
    if (client->fleet)
        return fail(error, -ENOTSUP, "a client with hosts can only list and trace");
    return links_call_local(client->links, request, reply, error);
}

int rankscope_client_open(struct rankscope_client **out,
                          const struct rankscope_client_options *options,
                          struct rankscope_error *error)
{
    struct rankscope_client_options given;

    if (!options_copy(&given, sizeof(given), options))
        return fail(error, -EINVAL, "rankscope_client_options.size is not set");
    struct rankscope_client *client = calloc(1, sizeof(*client));
    if (!client)
        return fail_memory(error);
    given.timeout_ms = given.timeout_ms ?: DEFAULT_TIMEOUT_MS;
    int result = links_new(&client->links, &given, error);
    if (!result && given.hosts)
        result = fleet_new(&client->fleet, client->links, error);
    if (result)
        rankscope_client_close(client);
    else
        *out = client;
    return result;
}

void rankscope_client_close(struct rankscope_client *client)
{
    if (!client)
        return;
    fleet_free(client->fleet);
    links_free(client->links);
    free(client);
}

int rankscope_client_troubles(struct rankscope_client *client, line_visitor visit, void *context,
                              struct rankscope_error *error)
{
    if (client->fleet)
        fleet_visit_failures(client->fleet, visit, context);
    return 0;
}

static void visit_trainer(const Rankscope__V1__TrainerInfo *info, const char *host,
                          trainer_visitor visit, void *context)
{
    static const char *const states[] = {"running", "waiting", "stopped", "exited"};
    const struct rankscope_trainer_status status = {
        .job = info->job,
        .state = (size_t)info->state < COUNT_OF(states) ? states[info->state] : "unknown",
        .detail = info->detail,
        .rank = info->rank,
        .attempt = info->attempt,
        .pid = info->pid,
        .uid = info->uid,
        .ring = info->lease_case ? (int)info->ring : -1,
        .step = info->step,
        .records = info->records,
        .lost = info->lost,
        .waiting_ns = info->waiting_ns,
        .host = host,
    };

    visit(context, &status);
}

int rankscope_client_list(struct rankscope_client *client, trainer_visitor visit, void *context,
                          struct rankscope_error *error)
{
    Rankscope__V1__ListTrainers message = RANKSCOPE__V1__LIST_TRAINERS__INIT;
    const Rankscope__V1__TrainerList *list = NULL;
    struct buffer remote = {0};
    int result;

    if (!client->fleet)
        result = call_local(client, LINK_REQUEST(LIST_TRAINERS, &message, TRAINERS), &list, error);
    else if (client->is_tracing)
        result = fail(error, -EBUSY, TRACE_NOT_READ);
    else
        result = fleet_list(client->fleet, &remote, error);
    for (size_t i = 0; list && i < list->n_trainers; i++)
        visit_trainer(list->trainers[i], NULL, visit, context);
    BUFFER_EACH(const struct fleet_trainer, trainer, &remote)
        visit_trainer(trainer->info, trainer->host, visit, context);
    buffer_free(&remote);
    return result;
}

int rankscope_client_features(struct rankscope_client *client,
                              void (*visit)(void *context, const struct rankscope_feature *),
                              void *context, struct rankscope_error *error)
{
    Rankscope__V1__GetStatus message = RANKSCOPE__V1__GET_STATUS__INIT;
    const Rankscope__V1__Status *status;
    int result = call_local(client, LINK_REQUEST(GET_STATUS, &message, STATUS), &status, error);

    for (size_t i = 0; !result && i < status->n_features; i++) {
        const Rankscope__V1__Feature *feature = status->features[i];

        visit(context, &(struct rankscope_feature){feature->name, feature->detail, feature->works});
    }
    return result;
}

int rankscope_client_attach(struct rankscope_client *client,
                            const struct rankscope_attachment *attachment,
                            struct rankscope_error *error)
{
    Rankscope__V1__Attach message = RANKSCOPE__V1__ATTACH__INIT;
    struct rankscope_attachment given;

    if (!options_copy(&given, sizeof(given), attachment))
        return fail(error, -EINVAL, "rankscope_attachment.size is not set");
    message.pid = given.pid;
    message.job = (char *)(given.job ?: "");
    message.rank = given.rank;
    message.attempt = given.attempt;
    message.detach = given.detach;
    return call_local(client, LINK_REQUEST(ATTACH, &message, DONE), NULL, error);
}

static int set_window(Rankscope__V1__StartTrace *message,
                      const struct rankscope_trace_request *given, error_text *error)
{
    if (!!given->duration_ns + !!given->steps + !!given->last_ns + given->until_stopped != 1)
        return fail(error, -EINVAL, "set one of duration_ns, steps, last_ns and until_stopped");
    if (given->duration_ns) {
        message->window_case = RANKSCOPE__V1__START_TRACE__WINDOW_DURATION_NS;
        message->duration_ns = given->duration_ns;
    } else if (given->steps) {
        message->window_case = RANKSCOPE__V1__START_TRACE__WINDOW_STEPS;
        message->steps = given->steps;
    } else if (given->last_ns) {
        message->window_case = RANKSCOPE__V1__START_TRACE__WINDOW_LAST_NS;
        message->last_ns = given->last_ns;
    } else {
        message->window_case = RANKSCOPE__V1__START_TRACE__WINDOW_UNTIL_STOPPED;
        message->until_stopped = true;
    }
    return 0;
}

static int set_filters(Rankscope__V1__StartTrace *message,
                       const struct rankscope_trace_request *given, struct arena *arena,
                       error_text *error)
{
    Rankscope__V1__StartTrace__Filter *filters = NULL;

    if (given->filter_count < MAX_REQUEST_BYTES) {
        filters = arena_alloc(arena, given->filter_count * sizeof(*filters));
        message->filters = arena_alloc(arena, given->filter_count * sizeof(void *));
    }
    if (!filters || !message->filters)
        return fail(error, -EDQUOT, "the request has too many filters");
    for (size_t i = 0; i < given->filter_count; i++) {
        rankscope__v1__start_trace__filter__init(&filters[i]);
        filters[i].kind = (char *)given->filters[i].kind;
        filters[i].word = (char *)given->filters[i].word;
        message->filters[message->n_filters++] = &filters[i];
    }
    return 0;
}

int rankscope_trace_start(struct rankscope_client *client,
                          const struct rankscope_trace_request *request,
                          struct rankscope_error *error)
{
    Rankscope__V1__StartTrace message = RANKSCOPE__V1__START_TRACE__INIT;
    const Rankscope__V1__TraceStarted *started = NULL;
    struct rankscope_trace_request given;
    struct arena arena;

    if (!options_copy(&given, sizeof(given), request))
        return fail(error, -EINVAL, "rankscope_trace_request.size is not set");
    if (client->is_tracing)
        return fail(error, -EBUSY, TRACE_NOT_READ);
    arena_init(&arena, MIB);
    message.job = arena_text(&arena, given.job ?: "");
    message.ranks = (uint32_t *)given.ranks;
    message.n_ranks = given.rank_count;
    message.kinds = (char **)given.kinds;
    message.n_kinds = given.kind_count;
    message.full_detail = given.full_detail;
    message.stacks = given.stacks;
    message.own_trainer = given.own_trainer;
    message.device = (char *)(given.device ?: "");
    message.step_rows = given.step_rows;
    message.no_records = given.no_records;
    message.min_steps = given.min_steps;
    message.timeout_ns = given.timeout_ns;
    int result = set_window(&message, &given, error);
    if (!result)
        result = set_filters(&message, &given, &arena, error);
    if (!result && client->fleet)
        result = fleet_trace_start(client->fleet, &message, error);
    else if (!result)
        result =
            call_local(client, LINK_REQUEST(START_TRACE, &message, TRACE_STARTED), &started, error);
    client->is_tracing = !result;
    client->trace_id = started ? started->trace_id : 0;
    client->page.last = false;
    arena_release(&arena);
    return result;
}

static int read_local_page(struct rankscope_client *client, error_text *error)
{
    Rankscope__V1__ReadTrace message = RANKSCOPE__V1__READ_TRACE__INIT;
    const Rankscope__V1__TracePage *reply;

    message.trace_id = client->trace_id;
    int result = call_local(client, LINK_REQUEST(READ_TRACE, &message, TRACE_PAGE), &reply, error);
    /* After a failure a page may be missing, so the trace must not be read any further. */
    if (result || reply->last)
        client->trace_id = 0;
    if (result)
        return result;
    client->page = (struct rankscope_page){
        .data = reply->data.data,
        .size = reply->data.len,
        .last = reply->last,
        .trainers = reply->trainers,
        .percent = reply->percent,
        .records = reply->records,
        .lost = reply->lost,
        .notes = (const char *const *)reply->notes,
        .note_count = reply->n_notes,
    };
    return 0;
}

int rankscope_trace_next(struct rankscope_client *client, const struct rankscope_page **page,
                         struct rankscope_error *error)
{
    if (client->fleet && !client->is_tracing)
        return fail(error, -ENOENT, "this client has no trace");
    int result = client->fleet ? fleet_trace_next(client->fleet, &client->page, error)
                               : read_local_page(client, error);
    client->is_tracing = client->fleet ? !client->page.last : client->trace_id != 0;
    if (!result)
        *page = &client->page;
    return result;
}

int rankscope_trace_stop(struct rankscope_client *client, struct rankscope_error *error)
{
    Rankscope__V1__StopTrace message = RANKSCOPE__V1__STOP_TRACE__INIT;

    if (client->fleet) {
        fleet_trace_stop(client->fleet);
        return 0;
    }
    message.trace_id = client->trace_id;
    return call_local(client, LINK_REQUEST(STOP_TRACE, &message, DONE), NULL, error);
}

int rankscope_page_read(const struct rankscope_page *page, rankscope_activity_fn visit,
                        void *context, struct rankscope_error *error)
{
    struct trace_reader reader;

    if (!page->size)
        return 0;
    int result = trace_reader_open_page(&reader, page->data, page->size)
                     ? fail_memory(error)
                     : trace_reader_each(&reader, visit, context, error);
    if (!result && (reader.damaged || reader.offset != page->size))
        result = fail(error, -ENODATA, "the page is damaged");
    trace_reader_close(&reader);
    return result;
}

int rankscope_file_read(const char *path, rankscope_activity_fn visit, void *context,
                        struct rankscope_error *error)
{
    struct trace_reader reader;
    int result = trace_reader_open(&reader, path, error);

    if (!result)
        result = trace_reader_each(&reader, visit, context, error);
    if (!result && (reader.damaged || !reader.complete))
        result = fail(error, -ENODATA, "%s is cut short or damaged", path);
    trace_reader_close(&reader);
    return result;
}
