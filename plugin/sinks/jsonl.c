/* JSON Lines: one flat object for each record. */
#include "plugin/sinks/fields.h"
#include "plugin/sinks/sink.h"

static int open_jsonl(const struct sink_setup *setup, void **sink)
{
    *sink = setup->out;
    return 0;
}

static int write_jsonl(void *out, const struct rankscope_trainer *trainer,
                       const activity_t *activity)
{
    json_raw(out, "{\"kind\":");
    json_string(out, kind_name(activity->kind));
    json_text_member(out, "host", trainer->host);
    json_text_member(out, "job", trainer->job);
    json_number_member(out, "attempt", trainer->attempt);
    json_number_member(out, "rank", trainer->rank);
    json_number_member(out, "startNs", (uint64_t)activity->start_ns);
    json_number_member(out, "endNs", (uint64_t)activity->end_ns);
    fields_write_json(out, activity, false);
    json_raw(out, "}\n");
    return 0;
}

/* This format has no notes, since scripts rely on every line being a record. */
const struct sink_format jsonl_format = {
    .name = "jsonl",
    .extension = "jsonl",
    .open = open_jsonl,
    .write = write_jsonl,
};
