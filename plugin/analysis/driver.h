/* Runs analysis tools over trace files, all in one pass. */
#pragma once

#include "plugin/analysis/catalog.h"

#include <rankscope/tool.h>

struct analysis_options {
    const char *const *paths;
    size_t path_count;
    const struct rankscope_tool *const *tools;
    size_t tool_count;
    int64_t interval_ns; /* 0: no intervals */
    uint64_t skip_steps;
    unsigned workers; /* 0: one for each CPU that the process may use */
    bool json;
    FILE *out; /* the caller checks it for errors; NULL if the tools print nothing */
    struct analysis_listener listener;
    void *context; /* for the tools */
};

/* Blocks, and writes to `out` only if all shards succeed. Fails with the first shard's error. */
int analysis_run(const struct analysis_options *options, error_text *error);
