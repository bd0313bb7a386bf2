/* Identifies the monitors of a host list, tracks which have failed, and lists their trainers. */
#include "ipc/client/fleet_private.h"

#include <stdlib.h>

#define ARENA_BYTES (1024 * MIB)

static bool is_usable(const struct fleet_node *node)
{
    return !node->has_failed && !node->is_alias;
}

void fleet_call_all(struct fleet *fleet, const struct link_request *request)
{
    arena_release(&fleet->arena);
    for (size_t i = 0; i < fleet->count; i++)
        if (is_usable(&fleet->nodes[i]))
            links_start_call(fleet->links, i, request);
}

void fleet_fail_node(struct fleet *fleet, size_t index, const error_text *error)
{
    fleet->nodes[index].has_failed = true;
    fleet->nodes[index].error = *error;
    links_disconnect(fleet->links, index);
}

bool fleet_next_reply(struct fleet *fleet, struct link_reply *reply)
{
    while (links_next(fleet->links, INT64_MAX, &fleet->arena, reply)) {
        if (!reply->result)
            return true;
        fleet_fail_node(fleet, reply->index, &reply->error);
    }
    return false;
}

bool fleet_describe_failures(const struct fleet *fleet, struct arena *arena, struct buffer *lines)
{
    struct host_messages messages = {0};

    for (const struct fleet_node *node = fleet->nodes; node < fleet->nodes + fleet->count; node++) {
        error_text text;

        if (!node->has_failed)
            continue;
        error_format(&text, "%s: %.400s", node->trace.id ? "cut short" : "missing",
                     node->error.text);
        host_messages_add(&messages, node->label, text.text);
    }
    bool ok = host_messages_write(&messages, arena, lines);
    host_messages_clear(&messages);
    return ok;
}

int fleet_check_any_left(struct fleet *fleet, error_text *error)
{
    error_text all = {"no host answered"}, before;
    struct buffer lines = {0};

    for (size_t i = 0; i < fleet->count; i++)
        if (is_usable(&fleet->nodes[i]))
            return 0;
    fleet_describe_failures(fleet, &fleet->arena, &lines);
    BUFFER_EACH(char *, line, &lines) {
        before = all;
        error_format(&all, "%s. %s", before.text, *line);
    }
    buffer_free(&lines);
    return fail(error, -EHOSTUNREACH, "%s", all.text);
}

/* Containers may share a host name, and pids too. Then every node is named by its label. */
static bool resolve_duplicates(struct fleet *fleet)
{
    struct table instances = {0}, names = {0};
    bool ok = true;

    for (struct fleet_node *node = fleet->nodes; node < fleet->nodes + fleet->count; node++) {
        if (!node->host)
            continue;
        node->is_alias = table_find(&instances, &node->instance, sizeof(node->instance));
        if (node->is_alias)
            continue;
        ok &= table_add(&instances, &node->instance, sizeof(node->instance),
                        sizeof(struct entry)) != NULL;
        ok &= table_get(&names, node->host, strlen(node->host), sizeof(struct entry), SIZE_MAX) !=
              NULL;
    }
    for (struct fleet_node *node = fleet->nodes; node < fleet->nodes + fleet->count; node++) {
        if (!node->host || table_count(&names) == table_count(&instances))
            continue;
        free(node->host);
        node->host = strdup(node->label);
        ok &= node->host != NULL;
    }
    table_clear(&instances);
    table_clear(&names);
    return ok;
}

static int identify_nodes(struct fleet *fleet, error_text *error)
{
    Rankscope__V1__GetStatus request = RANKSCOPE__V1__GET_STATUS__INIT;
    struct link_reply reply;

    fleet_call_all(fleet, LINK_REQUEST(GET_STATUS, &request, STATUS));
    while (fleet_next_reply(fleet, &reply)) {
        const Rankscope__V1__Status *status = reply.message;
        struct fleet_node *node = &fleet->nodes[reply.index];

        node->instance = status->instance;
        node->host = strdup(arena_text(&fleet->arena, status->host));
        if (!node->host)
            return fail_memory(error);
        arena_release(&fleet->arena);
    }
    return resolve_duplicates(fleet) ? fleet_check_any_left(fleet, error) : fail_memory(error);
}

int fleet_new(struct fleet **out, struct links *links, error_text *error)
{
    struct fleet *fleet = calloc(1, sizeof(*fleet));

    *out = fleet;
    if (!fleet)
        return fail_memory(error);
    arena_init(&fleet->arena, ARENA_BYTES);
    fleet->links = links;
    fleet->nodes = calloc(links_count(links), sizeof(*fleet->nodes));
    if (!fleet->nodes)
        return fail_memory(error);
    fleet->count = links_count(links);
    for (size_t i = 0; i < fleet->count; i++)
        fleet->nodes[i].label = links_label(links, i);
    return identify_nodes(fleet, error);
}

void fleet_free(struct fleet *fleet)
{
    if (!fleet)
        return;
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
    if (!order)
        order = strverscmp(a->host, b->host);
    return order ? order : ORDER(a->info->pid, b->info->pid);
}

int fleet_list(struct fleet *fleet, struct buffer *trainers, error_text *error)
{
    Rankscope__V1__ListTrainers request = RANKSCOPE__V1__LIST_TRAINERS__INIT;
    struct link_reply reply;
    bool ok = true;

    fleet_call_all(fleet, LINK_REQUEST(LIST_TRAINERS, &request, TRAINERS));
    while (fleet_next_reply(fleet, &reply)) {
        const Rankscope__V1__TrainerList *list = reply.message;

        for (size_t i = 0; i < list->n_trainers; i++) {
            const struct fleet_trainer one = {fleet->nodes[reply.index].host, list->trainers[i]};

            ok &= buffer_append(trainers, &one, sizeof(one));
        }
    }
    buffer_sort(trainers, sizeof(struct fleet_trainer), by_job_and_rank);
    return ok ? fleet_check_any_left(fleet, error) : fail_memory(error);
}
