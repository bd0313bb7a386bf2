/* Writes msMonitor's JSON Lines. We add the kinds Gap and rankscope_note, to report losses. */
#include "plugin/frontends/dynolog/msmonitor/output.h"
#include "proto/util/json.h"

static void put_text(FILE *out, const char *label, const char *text)
{
    json_text_member(out, label, text ?: "");
}

static void put_kind(FILE *out, const char *kind)
{
    json_raw(out, "{\"kind\":");
    json_string(out, kind);
}

static void put_span(FILE *out, const char *kind, const char *name, const activity_t *activity)
{
    put_kind(out, kind);
    put_text(out, "name", name);
    json_number_member(out, "startNs", (uint64_t)activity->start_ns);
    json_number_member(out, "endNs", (uint64_t)activity->end_ns);
}

void msmonitor_jsonl_record(FILE *out, enum msmonitor_kind kind, const activity_t *activity)
{
    bool is_host_marker = kind == MSMONITOR_MARKER && activity->source_kind == RANKSCOPE_HOST;

    put_span(out, msmonitor_kinds[kind].name, activity->name, activity);
    if (is_host_marker || activity->kind == RANKSCOPE_API) {
        json_number_member(out, "processId", activity->pid);
        json_number_member(out, "threadId", activity->tid);
    } else {
        json_number_member(out, "deviceId", activity->device_id);
        json_number_member(out, "streamId", activity->stream_id);
    }
    if (kind == MSMONITOR_MARKER) {
        put_text(out, "sourceKind", is_host_marker ? "Host" : "Device");
        put_text(out, "domain", activity->domain);
        json_number_member(out, "id", activity->id);
    } else {
        json_number_member(out, "correlationId", activity->correlation_id);
    }
    if (kind == MSMONITOR_KERNEL)
        put_text(out, "type", activity->type);
    if (kind == MSMONITOR_COMMUNICATION) {
        put_text(out, "dataType", activity->data_type);
        json_number_member(out, "count", activity->count);
        put_text(out, "commName", activity->comm_name);
        put_text(out, "algType", activity->alg_type);
    }
    json_raw(out, "}\n");
}

void msmonitor_jsonl_gap(FILE *out, const activity_t *gap)
{
    put_span(out, "Gap", gap->source, gap);
    json_number_member(out, "lost", gap->lost);
    json_raw(out, "}\n");
}

void msmonitor_jsonl_note(FILE *out, const char *text)
{
    put_kind(out, "rankscope_note");
    put_text(out, "value", text);
    json_raw(out, "}\n");
}

void msmonitor_jsonl_devices(FILE *out, uint32_t rank, uint64_t devices)
{
    put_kind(out, "rank_device_map");
    json_number_member(out, "rank", rank);
    json_raw(out, ",\"device\":[");
    for (; devices; devices &= devices - 1) {
        json_number(out, (uint64_t)__builtin_ctzll(devices));
        json_raw(out, devices & (devices - 1) ? "," : "");
    }
    json_raw(out, "]}\n");
}
