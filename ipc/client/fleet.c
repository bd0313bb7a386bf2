/* Identifies the monitors of a host list, reports those that fail, and lists their trainers. */
#include "ipc/client/fleet_private.h"
#include "proto/util/host_list.h"
#include "proto/util/text.h"

#include <stdio.h>

#define ARENA_BYTES (1024 * MIB)
#define MAX_HOST_MESSAGES 32

struct host_message {
    struct entry entry;
    struct buffer labels;
};

void host_messages_add(struct host_messages *messages, const char *label, const char *text)
{
    struct host_message *message =
        table_get(&messages->by_text, text, strlen(text), sizeof(*message), MAX_HOST_MESSAGES);

    if (!message || !buffer_append(&message->labels, &label, sizeof(label)))
        messages->left_out++;
}

void host_messages_visit(const struct host_messages *messages, line_visitor visit, void *context)
{
    char hosts[200], line[1024], repaired[TEXT_REPAIRED_SIZE(sizeof(line))];

    TABLE_EACH(host_message, message, &messages->by_text) {
        host_list_fold(hosts, sizeof(hosts), message->labels.data,
                       BUFFER_COUNT(&message->labels, char *));
        snprintf(line, sizeof(line), "%s: %s", hosts, (const char *)table_key(message));
        visit(context, text_repair(repaired, sizeof(repaired), line));
    }
    snprintf(line, sizeof(line), "%zu more note(s) on hosts are left out", messages->left_out);
    if (messages->left_out)
        visit(context, line);
}

void host_messages_clear(struct host_messages *messages)
{
    TABLE_EACH(host_message, message, &messages->by_text)
        buffer_free(&message->labels);
    table_clear(&messages->by_text);
    messages->left_out = 0;
}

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

void fleet_visit_failures(const struct fleet *fleet, line_visitor visit, void *context)
{
    struct host_messages messages = {0};

    for (const struct fleet_node *node = fleet->nodes; node < fleet->nodes + fleet->count; node++) {
        if (!node->has_failed)
            continue;
        error_text text;
        error_format(&text, "%s: %.400s", node->trace.id ? "cut short" : "missing",
                     node->error.text);
        host_messages_add(&messages, node->label, text.text);
    }
    host_messages_visit(&messages, visit, context);
    host_messages_clear(&messages);
}

static void append_sentence(void *text, const char *line)
{
    error_text before = *(error_text *)text;

    error_format(text, "%s. %s", before.text, line);
}

int fleet_check_any_left(const struct fleet *fleet, error_text *error)
{
    error_text all = {"no host answered"};

    for (size_t i = 0; i < fleet->count; i++)
        if (is_usable(&fleet->nodes[i]))
            return 0;
    fleet_visit_failures(fleet, append_sentence, &all);
    return fail(error, -EHOSTUNREACH, "%s", all.text);
}

/*
 * Marks each node that leads to the same monitor as an earlier node as an alias. If different
 * monitors share a host name, as containers may, every node is named by its label instead.
 */
static bool resolve_duplicates(struct fleet *fleet)
{
    struct table instances = {0};
    bool ok = true;

    for (struct fleet_node *node = fleet->nodes; ok && node < fleet->nodes + fleet->count; node++) {
        node->is_alias = node->host && table_find(&instances, &node->instance, sizeof(uint64_t));
        if (node->host && !node->is_alias)
            ok = table_add(&instances, &node->instance, sizeof(uint64_t), sizeof(struct entry));
    }
    bool names_clash = table_count(&fleet->names) < table_count(&instances);
    for (size_t i = 0; names_clash && i < fleet->count; i++)
        fleet->nodes[i].host = fleet->nodes[i].label;
    table_clear(&instances);
    return ok;
}

int fleet_new(struct fleet **out, struct links *links, error_text *error)
{
    Rankscope__V1__GetStatus request = RANKSCOPE__V1__GET_STATUS__INIT;
    const struct table *hosts = links_hosts(links);
    struct fleet *fleet = calloc(1, sizeof(*fleet) + table_count(hosts) * sizeof(*fleet->nodes));
    struct link_reply reply;

    *out = fleet;
    if (!fleet)
        return fail_memory(error);
    arena_init(&fleet->arena, ARENA_BYTES);
    fleet->links = links;
    TABLE_EACH(entry, host, hosts)
        fleet->nodes[fleet->count++].label = table_key(host);

    fleet_call_all(fleet, LINK_REQUEST(GET_STATUS, &request, STATUS));
    while (fleet_next_reply(fleet, &reply)) {
        const Rankscope__V1__Status *status = reply.message;
        const char *host = arena_text(&fleet->arena, status->host);
        struct entry *name = table_get(&fleet->names, host, strlen(host), sizeof(*name), SIZE_MAX);

        if (!name)
            return fail_memory(error);
        fleet->nodes[reply.index].host = table_key(name);
        fleet->nodes[reply.index].instance = status->instance;
        arena_release(&fleet->arena);
    }
    return resolve_duplicates(fleet) ? fleet_check_any_left(fleet, error) : fail_memory(error);
}

void fleet_free(struct fleet *fleet)
{
    if (!fleet)
        return;
    table_clear(&fleet->names);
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
    const Rankscope__V1__TrainerInfo *x = a->info, *y = b->info;

    return ORDER_BY(strcmp(x->job, y->job), ORDER(x->uid, y->uid), ORDER(x->attempt, y->attempt),
                    ORDER(x->rank, y->rank), strverscmp(a->host, b->host), ORDER(x->pid, y->pid));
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
