/* Decides which trainers an msMonitor request applies to. */
#include "plugin/frontends/dynolog/msmonitor/private.h"
#include "plugin/frontends/dynolog/proc_ancestry.h"

#define MAX_ANCESTORS 10
/* dyno's default. It is taken as no limit, because npu-monitor has no flag to raise it. */
#define DYNO_PROCESS_LIMIT 3

/* As in dynolog, a launcher's pid selects its ranks. */
static bool has_pid(json_object *pids, pid_t pid)
{
    size_t count = pids ? json_object_array_length(pids) : 0;
    pid_t ancestry[MAX_ANCESTORS + 1];

    if (!count || (count == 1 && !json_object_get_int64(json_object_array_get_idx(pids, 0))))
        return true;
    for (size_t depth = proc_ancestry_list(pid, ancestry, COUNT_OF(ancestry)); depth > 0; depth--)
        for (size_t i = 0; i < count; i++)
            if (json_object_get_int64(json_object_array_get_idx(pids, i)) == ancestry[depth - 1])
                return true;
    return false;
}

/* msMonitor gives every trainer the job id 0, so a request for job 0 matches any job. */
bool msmonitor_selects(const struct msmonitor_selection *selection, const struct trainer *trainer)
{
    bool has_rank = !selection->ranks->size;
    char job[24];

    snprintf(job, sizeof(job), "%lld", (long long)selection->job_id);
    BUFFER_EACH(uint32_t, rank, selection->ranks)
        has_rank |= *rank == trainer->identity.rank;
    if (!has_rank || !has_living_agent(trainer) || !viewer_sees(selection->viewer, trainer))
        return false;
    if (selection->job_id && !job_name_selects(job, trainer->identity.job))
        return false;
    return has_pid(selection->pids, trainer->pid);
}

static int read_number(json_object *request, const char *name, int64_t *value, error_text *error)
{
    json_object *member = json_object_object_get(request, name);

    if (!member)
        return 0;
    *value = json_object_get_int64(member);
    if (!json_object_is_type(member, json_type_int) || *value < 0)
        return fail(error, -EINVAL, "\"%s\" must be a whole number", name);
    return 0;
}

int msmonitor_selection_read(struct msmonitor_selection *selection, json_object *request,
                             error_text *error)
{
    selection->pids = json_object_object_get(request, "pids");
    bool is_list = json_object_is_type(selection->pids, json_type_array);
    for (size_t i = 0; is_list && i < json_object_array_length(selection->pids); i++)
        is_list = json_object_is_type(json_object_array_get_idx(selection->pids, i), json_type_int);
    if (!is_list || json_object_array_length(selection->pids) > MAX_RECORDINGS)
        return fail(error, -EINVAL, "\"pids\" must be a list of at most %d numbers",
                    MAX_RECORDINGS);
    selection->limit = DYNO_PROCESS_LIMIT;
    if (read_number(request, "job_id", &selection->job_id, error) ||
        read_number(request, "process_limit", &selection->limit, error))
        return -EINVAL;
    if (selection->limit == DYNO_PROCESS_LIMIT)
        selection->limit = INT64_MAX;
    return 0;
}
