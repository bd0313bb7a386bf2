/* The beginnings of the tools' JSON lines, and the cells of their tables. */
#include "plugin/analysis/tool_output.h"

#include <inttypes.h>

void tool_json_begin(FILE *out, const char *tool, const struct rankscope_shard *shard)
{
    json_raw(out, "{\"tool\":");
    json_string(out, tool);
    if (shard) {
        json_raw(out, ",");
        json_raw(out, shard->json);
    }
}

void tool_json_begin_interval(FILE *out, const char *tool,
                              const struct rankscope_interval *interval)
{
    tool_json_begin(out, tool, NULL);
    json_number_member(out, "interval", interval->index);
    json_number_member(out, "startNs", (uint64_t)interval->start_ns);
    json_number_member(out, "endNs", (uint64_t)interval->end_ns);
    json_number_member(out, "activeRanks", interval->active_shards);
}

struct short_text text_of_share(uint64_t part, uint64_t whole)
{
    double percent = 100 * (double)part / (double)MAX(whole, 1);
    struct short_text share = {"-"};

    if (part)
        snprintf(share.text, sizeof(share.text), percent < 0.05 ? "<0.1%%" : "%.1f%%", percent);
    return share;
}

struct short_text text_of_time(uint64_t ns)
{
    return ns ? text_of_duration((int64_t)MIN(ns, INT64_MAX)) : (struct short_text){"-"};
}

struct short_text text_of_interval(const struct rankscope_interval *interval)
{
    int64_t length_ns = interval->end_ns - interval->start_ns;
    int64_t fraction_ns = interval->start_ns % SECOND_NS;
    time_t seconds = interval->start_ns / SECOND_NS;
    struct short_text clock;
    struct tm parts;
    size_t used = strftime(clock.text, sizeof(clock.text), "%F %T", gmtime_r(&seconds, &parts));

    if (length_ns % MS_NS)
        snprintf(clock.text + used, sizeof(clock.text) - used, ".%06" PRId64, fraction_ns / US_NS);
    else if (length_ns % SECOND_NS)
        snprintf(clock.text + used, sizeof(clock.text) - used, ".%03" PRId64, fraction_ns / MS_NS);
    return clock;
}

void tool_print_folded(const struct rankscope_shard *shard, const char *tool, const char *stack,
                       uint64_t total_ns)
{
    if (!shard->analysis->json) {
        fprintf(shard->out, "%s %" PRIu64 "\n", stack, total_ns);
        return;
    }
    tool_json_begin(shard->out, tool, shard);
    json_text_member(shard->out, "stack", stack);
    json_number_member(shard->out, "totalNs", total_ns);
    json_raw(shard->out, "}\n");
}
