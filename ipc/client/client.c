/* The client library's calls. */
#include "ipc/client/connection.h"
#include "ipc/client/fleet.h"
#include "ipc/transport/sp.h"
#include "proto/codec/trace_file.h"

#include <rankscope/client.h>
#include <stdlib.h>

#define DEFAULT_TIMEOUT_MS 10000

#define CALL(client, call, message, expected, result, error)                                       \
    call_local(client, RANKSCOPE__V1__REQUEST__CALL_##call, message,                               \
               RANKSCOPE__V1__RESPONSE__RESULT_##expected, result, error)

struct rankscope_client {
    struct connection *connection; /* or: */
    struct fleet *fleet;
    uint64_t trace_id; /* 0: none */
    struct rankscope_page page;
};

static int call_local(struct rankscope_client *client, Rankscope__V1__Request__CallCase call,
                      void *message, Rankscope__V1__Response__ResultCase expected, void *result,
                      error_text *error)
{
    if (client->fleet)
        return fail(error, -ENOTSUP, "a client with hosts can only list and trace");
    return connection_call(client->connection, call, message, expected, result, error);
}

int rankscope_client_open(struct rankscope_client **out,
                          const struct rankscope_client_options *options,
                          struct rankscope_error *error)
{
    struct rankscope_client_options given;
    struct rankscope_client *client;
    int result;

    if (!options_copy(&given, sizeof(given), options))
        return fail(error, -EINVAL, "rankscope_client_options.size is not set");
    client = calloc(1, sizeof(*client));
    if (!client)
        return fail_memory(error);
    given.timeout_ms = given.timeout_ms ? given.timeout_ms : DEFAULT_TIMEOUT_MS;
    result = given.hosts ? fleet_open(&client->fleet, &given, error)
                         : connection_open(&client->connection, socket_path(given.socket),
                                           given.timeout_ms, error);
    if (result)
        free(client);
    else
        *out = client;
    return result;
}

void rankscope_client_close(struct rankscope_client *client)
{
    if (!client)
        return;
    connection_close(client->connection);
    fleet_close(client->fleet);
    free(client);
}

int rankscope_client_troubles(struct rankscope_client *client,
                              void (*visit)(void *context, const char *line), void *context,
                              struct rankscope_error *error)
{
    struct buffer lines = {0};
    struct arena arena;
    bool ok;

    arena_init(&arena, MIB);
    ok = !client->fleet || fleet_troubles(client->fleet, &arena, &lines);
    BUFFER_EACH(char *, line, &lines)
        visit(context, *line);
    buffer_free(&lines);
    arena_release(&arena);
    return ok ? 0 : fail_memory(error);
}

static struct rankscope_trainer_status status_of(const Rankscope__V1__TrainerInfo *info,
                                                 const char *host)
{
    static const char *const states[] = {"running", "waiting", "stopped", "exited"};

    return (struct rankscope_trainer_status){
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
}

int rankscope_client_list(struct rankscope_client *client,
                          void (*visit)(void *context, const struct rankscope_trainer_status *),
                          void *context, struct rankscope_error *error)
{
    Rankscope__V1__ListTrainers message = RANKSCOPE__V1__LIST_TRAINERS__INIT;
    const Rankscope__V1__TrainerList *list = NULL;
    struct rankscope_trainer_status status;
    struct buffer remote = {0};
    int result = client->fleet ? fleet_list(client->fleet, &remote, error)
                               : CALL(client, LIST_TRAINERS, &message, TRAINERS, &list, error);

    for (size_t i = 0; list && i < list->n_trainers; i++) {
        status = status_of(list->trainers[i], NULL);
        visit(context, &status);
    }
    BUFFER_EACH(const struct fleet_trainer, trainer, &remote) {
        status = status_of(trainer->info, trainer->host);
        visit(context, &status);
    }
    buffer_free(&remote);
    return result;
}

int rankscope_client_features(struct rankscope_client *client,
                              void (*visit)(void *context, const struct rankscope_feature *),
                              void *context, struct rankscope_error *error)
{
    Rankscope__V1__GetStatus message = RANKSCOPE__V1__GET_STATUS__INIT;
    const Rankscope__V1__Status *status;
    int result = CALL(client, GET_STATUS, &message, STATUS, &status, error);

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
    const Rankscope__V1__Done *done;

    if (!options_copy(&given, sizeof(given), attachment))
        return fail(error, -EINVAL, "rankscope_attachment.size is not set");
    message.pid = given.pid;
    message.job = (char *)(given.job ? given.job : "");
    message.rank = given.rank;
    message.attempt = given.attempt;
    message.detach = given.detach;
    return CALL(client, ATTACH, &message, DONE, &done, error);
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
    int result;

    if (!options_copy(&given, sizeof(given), request))
        return fail(error, -EINVAL, "rankscope_trace_request.size is not set");
    if (client->trace_id)
        return fail(error, -EBUSY, "this client's trace has not been read to its last page");
    arena_init(&arena, MIB);
    message.job = arena_text(&arena, given.job ? given.job : "");
    message.ranks = (uint32_t *)given.ranks;
    message.n_ranks = given.rank_count;
    message.kinds = (char **)given.kinds;
    message.n_kinds = given.kind_count;
    message.full_detail = given.full_detail;
    message.stacks = given.stacks;
    message.own_trainer = given.own_trainer;
    message.device = (char *)(given.device ? given.device : "");
    message.timeout_ns = given.timeout_ns;
    result = set_window(&message, &given, error);
    if (!result)
        result = set_filters(&message, &given, &arena, error);
    if (!result)
        result = client->fleet
                     ? fleet_trace_start(client->fleet, &message, error)
                     : CALL(client, START_TRACE, &message, TRACE_STARTED, &started, error);
    if (started)
        client->trace_id = started->trace_id;
    arena_release(&arena);
    return result;
}

int rankscope_trace_next(struct rankscope_client *client, const struct rankscope_page **page,
                         struct rankscope_error *error)
{
    Rankscope__V1__ReadTrace message = RANKSCOPE__V1__READ_TRACE__INIT;
    const Rankscope__V1__TracePage *reply;
    int result;

    if (client->fleet)
        return fleet_trace_next(client->fleet, page, error);
    message.trace_id = client->trace_id;
    result = CALL(client, READ_TRACE, &message, TRACE_PAGE, &reply, error);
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
    *page = &client->page;
    return 0;
}

int rankscope_trace_stop(struct rankscope_client *client, struct rankscope_error *error)
{
    Rankscope__V1__StopTrace message = RANKSCOPE__V1__STOP_TRACE__INIT;
    const Rankscope__V1__Done *done;

    if (client->fleet) {
        client->fleet->wants_stop = true;
        return 0;
    }
    message.trace_id = client->trace_id;
    return CALL(client, STOP_TRACE, &message, DONE, &done, error);
}

int rankscope_page_read(const struct rankscope_page *page, rankscope_activity_fn visit,
                        void *context, struct rankscope_error *error)
{
    struct trace_reader reader;
    int result;

    if (!page->size)
        return 0;
    result = trace_reader_open_page(&reader, page->data, page->size)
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
