/* Gathers the members of process groups, from distributedInfo and from the args of collectives. */
#include "plugin/import/kineto/private.h"
#include "proto/util/bound.h"

#define MAX_GROUPS BOUND(4096, 4)
#define MAX_RANKS_IN_ALL BOUND(4 * MAX_GROUP_RANKS, 32)

/* A list that PyTorch has shortened with "..." is left out, as the rest cannot be known. */
static bool add(struct kineto_groups *groups, struct scan name, struct scan description,
                struct scan list, uint32_t *scratch)
{
    struct kineto_group *group;
    char text[sizeof(group->name)];
    size_t length = strlen(scan_text(name, text, sizeof(text)));

    if (!length || table_find(&groups->by_name, text, length))
        return true;
    uint32_t count = scan_ranks(list, scratch);
    if (!count)
        return true;
    if (table_count(&groups->by_name) == MAX_GROUPS ||
        groups->rank_count + count > MAX_RANKS_IN_ALL) {
        groups->is_over_limit = true;
        return true;
    }
    group = table_add(&groups->by_name, text, length, sizeof(*group) + count * sizeof(*scratch));
    if (!group)
        return false;
    memcpy(group->name, text, length + 1);
    if (!scan_is(description, "undefined"))
        scan_text(description, group->description, sizeof(group->description));
    memcpy(group->ranks, scratch, count * sizeof(*scratch));
    group->rank_count = count;
    groups->rank_count += count;
    return true;
}

bool kineto_groups_add_event(struct kineto_groups *groups, const struct event_text *text,
                             uint32_t *scratch)
{
    return !text->group_ranks.at ||
           add(groups, text->group, text->group_description, text->group_ranks, scratch);
}

bool kineto_groups_add_config(struct kineto_groups *groups, struct scan config, uint32_t *scratch)
{
    struct scan item;

    for (size_t i = 0; scan_array_object(&config, i, &item); i++)
        if (!add(groups, scan_member(item, "pg_name"), scan_member(item, "pg_desc"),
                 scan_member(item, "ranks"), scratch))
            return false;
    return true;
}
