/* JSON Lines: one flat object for each record. */
#include "plugin/sinks/sink.h"
#include "proto/util/json.h"

static void *open_jsonl(const struct sink_setup *setup)
{
    return setup->out;
}

static int write_jsonl(void *out, const struct rankscope_trainer *trainer,
                       const activity_t *activity)
{
    json_raw(out, "{\"kind\":");
    json_string(out, kind_name(activity->kind));
    json_key(out, "host");
    json_string(out, trainer->host);
    json_key(out, "job");
    json_string(out, trainer->job);
    json_key(out, "attempt");
    json_number(out, trainer->attempt);
    json_key(out, "rank");
    json_number(out, trainer->rank);
    json_key(out, "startNs");
    json_number(out, (uint64_t)activity->start_ns);
    json_key(out, "endNs");
    json_number(out, (uint64_t)activity->end_ns);
    json_fields(out, activity, false);
    json_raw(out, "}\n");
    return 0;
}

/* It takes no notes: scripts rely on every line being a record. */
const struct sink_format jsonl_format = {
    .name = "jsonl",
    .extension = "jsonl",
    .open = open_jsonl,
    .write = write_jsonl,
};
