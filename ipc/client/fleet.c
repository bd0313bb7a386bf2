/* Meets the monitors, tells them apart, and lists their trainers. */
#include "ipc/client/fleet.h"

#include <stdio.h>
#include <stdlib.h>

#define ARENA_BYTES (1024 * MIB)

void fleet_call_all(struct fleet *fleet, Rankscope__V1__Request__CallCase call, void *message,
                    bool at_once, int64_t extra_ns)
{
    arena_release(&fleet->arena);
    for (size_t i = 0; i < fleet->count; i++)
        if (!fleet->nodes[i].link->trouble && !fleet->nodes[i].is_alias)
            link_call(fleet->nodes[i].link, call, message, at_once, extra_ns);
}

const void *fleet_expect(struct link *link, const Rankscope__V1__Response *reply,
                         Rankscope__V1__Response__ResultCase expected)
{
    if (reply && reply->result_case == expected)
        return reply->error; /* the members of the oneof share one pointer */
    if (reply)
        link_fail(link, "%.400s",
                  reply->result_case == RANKSCOPE__V1__RESPONSE__RESULT_ERROR
                      ? reply->error->message
                      : "what listens there is not a rankscope monitor");
    return NULL;
}

bool fleet_troubles(const struct fleet *fleet, struct arena *arena, struct buffer *lines)
{
    struct host_messages host_messages = {0};
    bool ok;

    for (const struct fleet_node *node = fleet->nodes; node < fleet->nodes + fleet->count; node++) {
        error_text text;

        if (!node->link->trouble)
            continue;
        error_format(&text, "%s: %s", node->share.trace_id ? "cut short" : "missing",
                     node->link->trouble);
        host_messages_add(&host_messages, node->link->label, text.text);
    }
    ok = host_messages_write(&host_messages, arena, lines);
    host_messages_clear(&host_messages);
    return ok;
}

int fleet_check_any_left(struct fleet *fleet, error_text *error)
{
    error_text all = {"no host answered"}, before;
    struct buffer lines = {0};

    for (size_t i = 0; i < fleet->count; i++)
        if (!fleet->nodes[i].link->trouble && !fleet->nodes[i].is_alias)
            return 0;
    fleet_troubles(fleet, &fleet->arena, &lines);
    BUFFER_EACH(char *, line, &lines) {
        before = all;
        error_format(&all, "%s. %s", before.text, *line);
    }
    buffer_free(&lines);
    return fail(error, -EHOSTUNREACH, "%s", all.text);
}

/* Whether the key was there already; also without memory, which `fits` then says. */
static bool is_repeat(struct table *seen, const void *key, size_t size, bool *ok)
{
    if (table_find(seen, key, size))
        return true;
    *ok &= table_add(seen, key, size, sizeof(struct entry)) != NULL;
    return false;
}

/* Containers may share a host name, and pids too. Then all go by their names in the host list. */
static bool tell_apart(struct fleet *fleet)
{
    struct table instances = {0}, names = {0};
    bool ok = true, names_clash = false;

    for (struct fleet_node *node = fleet->nodes; node < fleet->nodes + fleet->count; node++) {
        if (!node->host)
            continue;
        node->is_alias = is_repeat(&instances, &node->instance, sizeof(node->instance), &ok);
        names_clash |= !node->is_alias && is_repeat(&names, node->host, strlen(node->host), &ok);
    }
    for (struct fleet_node *node = fleet->nodes; node < fleet->nodes + fleet->count; node++) {
        if (!node->host || !names_clash)
            continue;
        free(node->host);
        node->host = strdup(node->link->label);
        ok &= node->host != NULL;
    }
    table_clear(&instances);
    table_clear(&names);
    return ok;
}

static int meet(struct fleet *fleet, error_text *error)
{
    Rankscope__V1__GetStatus request = RANKSCOPE__V1__GET_STATUS__INIT;
    const Rankscope__V1__Response *reply;
    struct link *link;

    fleet->nodes = calloc(links_count(fleet->links), sizeof(*fleet->nodes));
    if (!fleet->nodes)
        return fail_memory(error);
    for (; fleet->count < links_count(fleet->links); fleet->count++)
        fleet->nodes[fleet->count].link = links_at(fleet->links, fleet->count);
    fleet_call_all(fleet, RANKSCOPE__V1__REQUEST__CALL_GET_STATUS, &request, false, 0);
    while ((link = links_next(fleet->links, INT64_MAX, &fleet->arena, &reply))) {
        const Rankscope__V1__Status *status =
            fleet_expect(link, reply, RANKSCOPE__V1__RESPONSE__RESULT_STATUS);
        struct fleet_node *node = &fleet->nodes[link->index];

        if (!status)
            continue;
        node->instance = status->instance;
        node->host = strdup(arena_text(&fleet->arena, status->host));
        if (!node->host)
            return fail_memory(error);
        arena_release(&fleet->arena);
    }
    return tell_apart(fleet) ? fleet_check_any_left(fleet, error) : fail_memory(error);
}

int fleet_open(struct fleet **out, const struct rankscope_client_options *options,
               error_text *error)
{
    struct fleet *fleet = calloc(1, sizeof(*fleet));
    int result;

    if (!fleet)
        return fail_memory(error);
    arena_init(&fleet->arena, ARENA_BYTES);
    result = links_new(&fleet->links, options, error);
    if (!result)
        result = meet(fleet, error);
    if (result)
        fleet_close(fleet);
    else
        *out = fleet;
    return result;
}

void fleet_close(struct fleet *fleet)
{
    if (!fleet)
        return;
    links_free(fleet->links);
    for (size_t i = 0; i < fleet->count; i++)
        free(fleet->nodes[i].host);
    free(fleet->nodes);
    arena_release(&fleet->arena);
    table_clear(&fleet->unseen_ranks);
    host_messages_clear(&fleet->notes);
    buffer_free(&fleet->data);
    buffer_free(&fleet->lines);
    free(fleet);
}

static int by_job_and_rank(const void *left, const void *right)
{
    const struct fleet_trainer *a = left, *b = right;
    const uint32_t x[] = {a->info->uid, a->info->attempt, a->info->rank},
                   y[] = {b->info->uid, b->info->attempt, b->info->rank};
    int order = strcmp(a->info->job, b->info->job);

    for (size_t i = 0; !order && i < COUNT_OF(x); i++)
        order = ORDER(x[i], y[i]);
    order = order ? order : strverscmp(a->host, b->host);
    return order ? order : ORDER(a->info->pid, b->info->pid);
}

int fleet_list(struct fleet *fleet, struct buffer *trainers, error_text *error)
{
    Rankscope__V1__ListTrainers request = RANKSCOPE__V1__LIST_TRAINERS__INIT;
    const Rankscope__V1__Response *reply;
    struct link *link;
    bool ok = true;

    if (fleet->is_tracing)
        return fail(error, -EBUSY, "this client's trace has not been read to its last page");
    fleet_call_all(fleet, RANKSCOPE__V1__REQUEST__CALL_LIST_TRAINERS, &request, false, 0);
    while ((link = links_next(fleet->links, INT64_MAX, &fleet->arena, &reply))) {
        const Rankscope__V1__TrainerList *list =
            fleet_expect(link, reply, RANKSCOPE__V1__RESPONSE__RESULT_TRAINERS);

        for (size_t i = 0; list && i < list->n_trainers; i++) {
            const struct fleet_trainer one = {fleet->nodes[link->index].host, list->trainers[i]};

            ok &= buffer_append(trainers, &one, sizeof(one));
        }
    }
    if (trainers->size)
        qsort(trainers->data, BUFFER_COUNT(trainers, struct fleet_trainer),
              sizeof(struct fleet_trainer), by_job_and_rank);
    return ok ? fleet_check_any_left(fleet, error) : fail_memory(error);
}
