/* What msMonitor's SQLite and JSONL formats share: the kinds, the filter and the file names. */
#include "plugin/frontends/dynolog/msmonitor/output.h"

#include <string.h>

const struct msmonitor_kind_row msmonitor_kinds[MSMONITOR_KIND_COUNT] = {
    [MSMONITOR_MARKER] = {"Marker", RANKSCOPE_MARKER, NULL},
    [MSMONITOR_KERNEL] = {"Kernel", RANKSCOPE_KERNEL, NULL},
    [MSMONITOR_COMMUNICATION] = {"Communication", RANKSCOPE_COMMUNICATION, NULL},
    [MSMONITOR_API] = {"API", RANKSCOPE_API, NULL},
    [MSMONITOR_ACL_API] = {"AclAPI", RANKSCOPE_API, "acl"},
    [MSMONITOR_NODE_API] = {"NodeAPI", RANKSCOPE_API, "node"},
    [MSMONITOR_RUNTIME_API] = {"RuntimeAPI", RANKSCOPE_API, "runtime"},
};

uint32_t msmonitor_rule_record_kinds(const struct msmonitor_rule *rule)
{
    uint32_t needs = 0;

    for (uint32_t kind = 0; kind < MSMONITOR_KIND_COUNT; kind++)
        if (rule->kinds & 1U << kind)
            needs |= KIND_BIT(msmonitor_kinds[kind].kind);
    return needs;
}

/* As in msMonitor, a filter also leaves out the kinds that it does not name. */
static bool passes_filter(const struct msmonitor_rule *rule, uint32_t kind, const char *name)
{
    for (uint32_t i = 0; i < rule->word_count; i++)
        if (rule->words[i].kind == kind && strstr(name, rule->words[i].text))
            return true;
    return !rule->word_count;
}

uint32_t msmonitor_rule_match(const struct msmonitor_rule *rule, const activity_t *activity)
{
    uint32_t matches = 0;

    /* msMonitor has no such records, and its readers would count a collective twice. */
    if (activity_is_stream_span(activity) || activity_is_timed_collective(activity))
        return 0;
    /* Neither format can say that a span has not ended. */
    for (uint32_t kind = 0; kind < MSMONITOR_KIND_COUNT && !activity->unfinished; kind++) {
        const struct msmonitor_kind_row *row = &msmonitor_kinds[kind];

        if (rule->kinds & 1U << kind && row->kind == activity->kind &&
            (!row->layer || !strcmp(row->layer, activity->layer ?: "")) &&
            passes_filter(rule, kind, activity->name ?: ""))
            matches |= 1U << kind;
    }
    return matches;
}

struct msmonitor_name msmonitor_name(const char *prefix, pid_t pid, int64_t unix_ms, uint32_t rank,
                                     const char *extension)
{
    struct msmonitor_name name;
    struct tm local = {0};
    char stamp[32];

    localtime_r(&(time_t){unix_ms / 1000}, &local);
    strftime(stamp, sizeof(stamp), "%Y%m%d%H%M%S", &local);
    snprintf(name.text, sizeof(name.text), "%s_%d_%s%03d_%u.%s", prefix, pid, stamp,
             (int)(unix_ms % 1000), rank, extension);
    return name;
}

uint64_t msmonitor_device_bit(const activity_t *activity)
{
    bool is_on_device =
        activity->kind == RANKSCOPE_KERNEL ||
        (activity->kind == RANKSCOPE_COMMUNICATION && !activity->tid) ||
        (activity->kind == RANKSCOPE_MARKER && activity->source_kind == RANKSCOPE_DEVICE);

    return is_on_device && activity->device_id < 64 ? UINT64_C(1) << activity->device_id : 0;
}
