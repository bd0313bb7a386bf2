/* The table of record kinds, and helpers that name, classify and convert records. */
#include "proto/record/fields.h"

#include <string.h>
#include <strings.h>

#define KIND(kind, label, member, fields) [kind] = {label, member, fields, COUNT_OF(fields)},

const struct kind activity_kinds[KIND_COUNT] = {[0] = {"unknown", "", NULL, 0}, EACH_KIND(KIND)};

_Static_assert(COUNT_OF(off_cpu_fields) <= MAX_FIELDS, "the kind with the most fields must fit");

const char *kind_name(uint32_t kind)
{
    return activity_kinds[kind < KIND_COUNT ? kind : 0].label;
}

uint32_t kind_by_name(const char *name)
{
    for (uint32_t kind = 1; kind < KIND_COUNT; kind++)
        if (!strcasecmp(name, activity_kinds[kind].label))
            return kind;
    return 0;
}

const char *thread_state_name(uint32_t state)
{
    static const char *const names[] = {
        "unknown", "preempted", "sleeping", "io", "blocked", "throttled", "stopped",
    };

    return names[state < COUNT_OF(names) ? state : 0];
}

bool field_is_empty(const activity_t *activity, const struct field *field)
{
    if (field->type == FIELD_TEXT)
        return !*field_text(activity, field);
    if (field->type == FIELD_PEER)
        return !activity->has_peer;
    if (field->type == FIELD_RANKS)
        return !activity->rank_count;
    return field->type == FIELD_HOLDERS ? !activity->holder_count : !field_number(activity, field);
}

static bool in_host_domain(const activity_t *activity, const char *domain)
{
    return activity->kind == RANKSCOPE_MARKER && activity->source_kind == RANKSCOPE_HOST &&
           activity->domain && activity->domain[0] == domain[0] &&
           !strcmp(activity->domain, domain);
}

bool activity_is_step(const activity_t *activity)
{
    return in_host_domain(activity, DOMAIN_STEP);
}

bool activity_is_stream_span(const activity_t *activity)
{
    return activity->kind == RANKSCOPE_MARKER && activity->source_kind == RANKSCOPE_DEVICE &&
           activity->domain && !strcmp(activity->domain, DOMAIN_STREAM);
}

bool activity_is_timed_collective(const activity_t *activity)
{
    return activity->kind == RANKSCOPE_COMMUNICATION && !activity->tid && !activity->pid &&
           activity->asynchronous;
}

bool thread_launches_work(const char *comm)
{
    if (!comm)
        return false;
    return !strncmp(comm, "pt_autograd_", strlen("pt_autograd_")) ||
           !strcmp(comm, ASCEND_LAUNCH_THREAD);
}

bool activity_stays_valid(const activity_t *activity)
{
    return activity->kind == RANKSCOPE_GROUP || activity->kind == RANKSCOPE_FACT;
}

bool activity_is_sum_boundary(const activity_t *activity)
{
    return (activity->kind == RANKSCOPE_COMMUNICATION && activity->tid) ||
           activity_is_step(activity) || in_host_domain(activity, DOMAIN_LOADER) ||
           in_host_domain(activity, DOMAIN_GC);
}

activity_t activity_gap(const char *source, uint64_t lost, int64_t start_ns, int64_t end_ns)
{
    return (activity_t){
        .kind = RANKSCOPE_GAP,
        .start_ns = MIN(start_ns, end_ns),
        .end_ns = end_ns,
        .source = source,
        .lost = lost,
    };
}

void activity_to_unix_time(activity_t *activity, int64_t offset_ns)
{
    if (activity->unix_time)
        return;
    activity->unix_time = true;
    activity->start_ns += offset_ns;
    activity->end_ns += offset_ns;
    activity->core_start_ns += activity->core_start_ns ? offset_ns : 0;
    activity->core_end_ns += activity->core_end_ns ? offset_ns : 0;
}
