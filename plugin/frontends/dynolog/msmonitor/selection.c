/* Which trainers a request of msMonitor's is for. */
#include "plugin/core/proc.h"
#include "plugin/frontends/dynolog/msmonitor/private.h"
#include "proto/util/text.h"

#define MAX_ANCESTORS 10
/* dyno sends it where its user has said nothing, and npu-monitor has no flag for another. */
#define DYNO_PROCESS_LIMIT 3

/* As in dynolog, a launcher's pid selects its ranks. */
static bool has_pid(json_object *pids, pid_t pid)
{
    size_t count = pids ? json_object_array_length(pids) : 0;
    struct proc_stat stat = {.parent = pid};

    if (!count || (count == 1 && !json_object_get_int64(json_object_array_get_idx(pids, 0))))
        return true;
    for (int depth = 0; depth <= MAX_ANCESTORS && stat.parent > 0; depth++) {
        for (size_t i = 0; i < count; i++)
            if (json_object_get_int64(json_object_array_get_idx(pids, i)) == stat.parent)
                return true;
        if (!proc_stat(stat.parent, 0, &stat))
            break;
    }
    return false;
}

/* msMonitor's trainers all have the job id 0, so that one matches any. */
bool msmonitor_matches(const struct matching *matching, const struct trainer *trainer)
{
    bool has_rank = !matching->ranks->size;
    char job[24];

    snprintf(job, sizeof(job), "%lld", (long long)matching->job_id);
    BUFFER_EACH(uint32_t, rank, matching->ranks)
        has_rank |= *rank == trainer->identity.rank;
    return has_rank && has_living_agent(trainer) && viewer_sees(matching->viewer, trainer) &&
           (!matching->job_id || job_name_selects(job, trainer->identity.job)) &&
           has_pid(matching->pids, trainer->pid);
}

static int read_number(json_object *request, const char *name, int64_t *value, error_text *error)
{
    json_object *member = json_object_object_get(request, name);

    if (!member)
        return 0;
    *value = json_object_get_int64(member);
    return json_object_is_type(member, json_type_int) && *value >= 0
               ? 0
               : fail(error, -EINVAL, "\"%s\" must be a whole number", name);
}

int msmonitor_read_matching(struct matching *matching, json_object *request, error_text *error)
{
    bool is_list;

    matching->pids = json_object_object_get(request, "pids");
    is_list = json_object_is_type(matching->pids, json_type_array);
    for (size_t i = 0; is_list && i < json_object_array_length(matching->pids); i++)
        is_list = json_object_is_type(json_object_array_get_idx(matching->pids, i), json_type_int);
    if (!is_list || json_object_array_length(matching->pids) > MAX_RECORDINGS)
        return fail(error, -EINVAL, "\"pids\" must be a list of at most %d numbers",
                    MAX_RECORDINGS);
    matching->limit = DYNO_PROCESS_LIMIT;
    if (read_number(request, "job_id", &matching->job_id, error) ||
        read_number(request, "process_limit", &matching->limit, error))
        return -EINVAL;
    if (matching->limit == DYNO_PROCESS_LIMIT)
        matching->limit = INT64_MAX;
    return 0;
}
