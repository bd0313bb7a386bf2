/* Matches processes as dynolog does, but takes their ancestors from /proc, and skips launchers. */
#include "plugin/frontends/dynolog/kineto/selection.h"

#include <stdio.h>

#define DEFAULT_LIMIT 1000
#define MAX_PIDS 256
#define MAX_JOBS_NAMED 16

static bool is_within(json_object *value, int64_t max)
{
    return json_object_is_type(value, json_type_int) && json_object_get_int64(value) >= 0 &&
           json_object_get_uint64(value) <= (uint64_t)max;
}

static int read_number(json_object *request, const char *name, int64_t *number, error_text *error)
{
    json_object *value;

    if (!json_object_object_get_ex(request, name, &value))
        return 0;
    if (!is_within(value, INT64_MAX))
        return fail(error, -EINVAL, "\"%s\" must be a whole number from 0 to 2^63 - 1", name);
    *number = json_object_get_int64(value);
    return 0;
}

int selection_read(struct selection *selection, const struct rpc_caller *caller,
                   json_object *request, error_text *error)
{
    json_object *pids = json_object_object_get(request, "pids");

    *selection = (struct selection){.viewer = caller->viewer, .limit = DEFAULT_LIMIT};
    if (!caller->is_known && !caller->viewer.sees_all)
        return fail(error, -EPERM,
                    "the kernel does not say whose connection this is; it needs "
                    "sock_diag for TCP (the tcp_diag module), a socket not bound to a device, and "
                    "a monitor that may look at the caller's process");
    if (!json_object_is_type(pids, json_type_array) || json_object_array_length(pids) > MAX_PIDS)
        return fail(error, -EINVAL, "\"pids\" must be an array of at most %d; [0] is the whole job",
                    MAX_PIDS);
    for (size_t i = 0; i < json_object_array_length(pids); i++) {
        json_object *item = json_object_array_get_idx(pids, i);
        pid_t pid = json_object_get_int(item);

        if (!is_within(item, INT32_MAX))
            return fail(error, -EINVAL, "\"pids\" must hold process ids");
        if (pid && !buffer_append(&selection->pids, &pid, sizeof(pid)))
            return fail_memory(error);
    }
    int result = read_number(request, "job_id", &selection->job_id, error);
    return result ? result : read_number(request, "process_limit", &selection->limit, error);
}

/* Whether a pid of the request is among the first `depth` of the process and its ancestors. */
static bool is_named(const struct selection *selection, const struct poller *poller, size_t depth)
{
    const struct proc_ancestry *ancestry = &poller->ancestry;

    BUFFER_EACH(const pid_t, pid, &selection->pids)
        for (size_t i = 0; i < depth && ancestry->pids[i]; i++)
            if (*pid == ancestry->pids[i] || *pid == ancestry->own_pids[i])
                return true;
    return false;
}

static bool is_asked_for(const struct selection *selection, const struct poller *poller)
{
    return !selection->pids.size || is_named(selection, poller, PROC_ANCESTRY_DEPTH);
}

/* A process that is only inferred to be a launcher can still be selected by its own pid. */
static bool is_traceable(const struct selection *selection, const struct poller *poller)
{
    return poller->role == POLLER_RANK || poller->role == POLLER_CHILD ||
           (!poller->ancestry.runs_launcher && is_named(selection, poller, 1));
}

bool selection_is_ready(const struct selection *selection, const struct pollers *pollers)
{
    TABLE_EACH(poller, poller, pollers_table(pollers))
        if (poller->role == POLLER_UNREAD && poller->job_id == selection->job_id &&
            poller_is_visible(poller, &selection->viewer))
            return false;
    return true;
}

static int name_other_jobs(const struct selection *selection, const struct pollers *pollers,
                           error_text *error)
{
    char ids[MAX_JOBS_NAMED * 24] = "";
    struct table seen = {0};
    size_t used = 0;

    TABLE_EACH(poller, poller, pollers_table(pollers)) {
        const int64_t *id = &poller->job_id;

        if (!poller_is_visible(poller, &selection->viewer) || table_find(&seen, id, sizeof(*id)))
            continue;
        if (table_get(&seen, id, sizeof(*id), sizeof(struct entry), MAX_JOBS_NAMED))
            used += (size_t)snprintf(ids + used, sizeof(ids) - used, "%s%lld", used ? ", " : "",
                                     (long long)*id);
    }
    table_clear(&seen);
    if (used)
        return fail(error, -ENOENT, "no process%s has the job id %lld; give --job-id one of: %s",
                    selection->viewer.sees_all ? "" : " of yours", (long long)selection->job_id,
                    ids);
    return fail(error, -ENOENT,
                "no process%s has polled this monitor; start PyTorch with KINETO_USE_DAEMON=1, in "
                "the monitor's network namespace or with its KINETO_IPC_SOCKET_DIR",
                selection->viewer.sees_all ? "" : " of yours");
}

static int explain_no_match(const struct selection *selection, const struct pollers *pollers,
                            error_text *error)
{
    const struct poller *in_job = NULL, *elsewhere = NULL;

    TABLE_EACH(poller, poller, pollers_table(pollers)) {
        if (!poller_is_visible(poller, &selection->viewer))
            continue;
        if (poller->job_id == selection->job_id && is_asked_for(selection, poller))
            return fail(error, -ENOENT,
                        "only launchers and helpers, such as process %d, have polled; a rank first "
                        "does when it imports torch",
                        poller->ancestry.pid);
        if (poller->job_id == selection->job_id)
            in_job = poller;
        else if (is_named(selection, poller, PROC_ANCESTRY_DEPTH))
            elsewhere = poller;
    }
    if (elsewhere)
        return fail(error, -ENOENT, "process %d has another job id; give --job-id %lld",
                    elsewhere->ancestry.pid, (long long)elsewhere->job_id);
    if (in_job)
        return fail(error, -ENOENT,
                    "none of those pids is a process of job %lld, such as %d, or its ancestor",
                    (long long)selection->job_id, in_job->ancestry.pid);
    return name_other_jobs(selection, pollers, error);
}

static int compare(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;

    return ORDER_BY(ORDER(a->role, b->role), ORDER(a->rank, b->rank), ORDER(a->pid, b->pid));
}

int selection_list(const struct selection *selection, const struct pollers *pollers,
                   struct buffer *candidates, error_text *error)
{
    size_t ranks = 0;

    TABLE_EACH(poller, poller, pollers_table(pollers)) {
        const struct proc_ancestry *ancestry = &poller->ancestry;
        const struct candidate candidate = {
            ancestry->pid, ancestry->own_pids[0], ancestry->identity.rank, poller->role,
            poller->role != POLLER_LAUNCHER && !poller->has_children};

        if (!poller_is_visible(poller, &selection->viewer) || poller->job_id != selection->job_id ||
            !is_asked_for(selection, poller) || !is_traceable(selection, poller))
            continue;
        if (!buffer_append(candidates, &candidate, sizeof(candidate)))
            return fail_memory(error);
        ranks += poller->role == POLLER_RANK;
    }
    if (!candidates->size)
        return explain_no_match(selection, pollers, error);
    /* A rank with children may be their launcher. It is exempt from the limit only if no other rank
     * was selected. */
    BUFFER_EACH(struct candidate, candidate, candidates)
        candidate->is_counted |= ranks > 1 && candidate->role != POLLER_LAUNCHER;
    buffer_sort(candidates, sizeof(struct candidate), compare);
    return 0;
}
