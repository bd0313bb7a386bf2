/* Parses and applies a trace's selectors. */
#include "plugin/service/private.h"

#include <stdio.h>

#define MAX_CACHED_PIDS 4096

static const uint32_t class_kinds[CLASS_COUNT] = {SCHEDULER_KINDS, MEMORY_KINDS};

static int parse_kind(const char *name, uint32_t *kind, error_text *error)
{
    char known[256];
    size_t used = 0;

    *kind = kind_by_name(name);
    if (*kind)
        return 0;
    for (uint32_t i = 1; i < KIND_COUNT; i++)
        used += (size_t)snprintf(known + used, sizeof(known) - used, "%s%s", i > 1 ? ", " : "",
                                 kind_name(i));
    return fail(error, -EINVAL, "unknown kind \"%.64s\"; the kinds are %s", name, known);
}

/* The field that a filter matches: the record's name or, for a kind without one, its thread's. */
static const struct field *filtered_field(uint32_t kind)
{
    for (size_t i = 0; i < activity_kinds[kind].field_count; i++) {
        const struct field *field = &activity_kinds[kind].fields[i];

        if (field->offset == offsetof(activity_t, name) ||
            field->offset == offsetof(activity_t, comm))
            return field;
    }
    return NULL;
}

static int parse_filters(struct selection *selection, const Rankscope__V1__StartTrace *request,
                         error_text *error)
{
    if (request->n_filters > MAX_FILTERS)
        return fail(error, -EDQUOT, "a trace may have at most %d filters", MAX_FILTERS);
    for (size_t i = 0; i < request->n_filters; i++) {
        struct filter *filter = &selection->filters[i];

        if (parse_kind(request->filters[i]->kind, &filter->kind, error))
            return -EINVAL;
        if (!filtered_field(filter->kind))
            return fail(error, -EINVAL, "%s records have no name to filter by",
                        kind_name(filter->kind));
        filter->word = strdup(request->filters[i]->word);
        if (!filter->word)
            return fail_memory(error);
        selection->filter_count++;
        selection->filtered_kinds |= KIND_BIT(filter->kind);
    }
    return 0;
}

static int compare_ranks(const void *left, const void *right)
{
    return ORDER(*(const uint32_t *)left, *(const uint32_t *)right);
}

int selection_parse(struct selection *selection, const struct viewer *viewer,
                    const Rankscope__V1__StartTrace *request, error_text *error)
{
    *selection = (struct selection){.viewer = *viewer, .kinds = request->n_kinds ? 0 : ALL_KINDS};
    if (snprintf(selection->job, sizeof(selection->job), "%s", request->job) > MAX_JOB_BYTES)
        return fail(error, -EINVAL, "the job's name is longer than %d bytes", MAX_JOB_BYTES);
    if (!buffer_append(&selection->ranks, request->ranks, request->n_ranks * sizeof(uint32_t)))
        return fail_memory(error);
    qsort(selection->ranks.data, request->n_ranks, sizeof(uint32_t), compare_ranks);
    for (size_t i = 0; i < request->n_kinds; i++) {
        uint32_t kind;

        if (parse_kind(request->kinds[i], &kind, error))
            return -EINVAL;
        selection->kinds |= KIND_BIT(kind);
    }
    return parse_filters(selection, request, error);
}

void selection_free(struct selection *selection)
{
    for (size_t i = 0; i < selection->filter_count; i++)
        free(selection->filters[i].word);
    buffer_free(&selection->ranks);
    table_clear(&selection->visible_pids);
}

static bool has_job(const struct selection *selection, const char *job)
{
    if (!*selection->job)
        return true;
    if (selection->job_is_exact)
        return !strcmp(selection->job, job);
    return job_name_selects(selection->job, job);
}

bool selection_has_trainer(const struct selection *selection, const struct trainer *trainer)
{
    size_t count = BUFFER_COUNT(&selection->ranks, uint32_t);

    if (!viewer_sees(&selection->viewer, trainer) || !has_job(selection, trainer->identity.job))
        return false;
    if (selection->own_pid && trainer->pid != selection->own_pid &&
        trainer->pid != selection->own_trainer_pid)
        return false;
    return !count || bsearch(&trainer->identity.rank, selection->ranks.data, count,
                             sizeof(uint32_t), compare_ranks);
}

bool selection_has_record(const struct selection *selection, const activity_t *activity)
{
    if (activity->kind == RANKSCOPE_GAP)
        return true;
    if (activity->kind == RANKSCOPE_SUM)
        return selection->kinds & (KIND_BIT(RANKSCOPE_SUM) | KIND_BIT(activity->of));
    if (!(selection->kinds & selection->filtered_kinds & KIND_BIT(activity->kind)))
        return selection->kinds & KIND_BIT(activity->kind);
    const char *name = field_text(activity, filtered_field(activity->kind));
    for (size_t i = 0; i < selection->filter_count; i++)
        if (selection->filters[i].kind == activity->kind &&
            strstr(name, selection->filters[i].word))
            return true;
    return false;
}

bool selection_wants_any_of(const struct selection *selection, enum event_class event_class)
{
    return selection->kinds & (class_kinds[event_class] | KIND_BIT(RANKSCOPE_SUM));
}

bool selection_wants_all_of(const struct selection *selection, enum event_class event_class)
{
    uint32_t unfiltered = selection->kinds & ~selection->filtered_kinds;

    return (unfiltered & class_kinds[event_class]) == class_kinds[event_class];
}

bool selection_sees_process(struct selection *selection, uint32_t pid)
{
    struct visibility {
        struct entry entry;
        bool visible;
    } * known;

    known = table_find(&selection->visible_pids, &pid, sizeof(pid));
    if (!known) {
        if (table_count(&selection->visible_pids) >= MAX_CACHED_PIDS)
            table_clear(&selection->visible_pids);
        known = table_add(&selection->visible_pids, &pid, sizeof(pid), sizeof(*known));
        if (known)
            known->visible = viewer_owns_process(&selection->viewer, (pid_t)pid);
    }
    return known && known->visible;
}

static void redact_name(struct selection *selection, const activity_t *activity, uint32_t pid,
                        const char **name)
{
    if (pid && pid != activity->pid && !selection_sees_process(selection, pid))
        *name = "";
}

void selection_redact(struct selection *selection, struct stored *record)
{
    activity_t *activity = &record->activity;

    if (selection->viewer.sees_foreign_names)
        return;
    redact_name(selection, activity, activity->next_pid, &activity->next_comm);
    redact_name(selection, activity, activity->waker_pid, &activity->waker_comm);
    for (uint32_t i = 0; i < activity->holder_count; i++)
        redact_name(selection, activity, record->holders[i].pid, &record->holders[i].comm);
}
