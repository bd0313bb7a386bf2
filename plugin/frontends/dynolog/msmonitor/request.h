/* What the config text of msMonitor's `dyno npu-monitor` or `dyno nputrace` asks. */
#pragma once

#include "plugin/frontends/dynolog/kineto/config.h"
#include "plugin/frontends/dynolog/msmonitor/output.h"

#define MSMONITOR_DEFAULT_LINES 10000

enum msmonitor_verb {
    MSMONITOR_START,
    MSMONITOR_CHANGE,
    MSMONITOR_STOP,
    MSMONITOR_TRACE,
};

struct msmonitor_request {
    enum msmonitor_verb verb;
    const char *directory; /* borrowed from the config; may be "" */
    int64_t duration_ns;

    struct msmonitor_output output; /* a rule.interval_s of 0 keeps the current interval */

    int64_t start_unix_ns, start_step, iterations; /* a start step of -1 is the next */
    struct buffer ranks;                           /* of uint32_t; empty: all */
    uint32_t kinds;
    bool with_device, with_stacks;
};

bool msmonitor_is_request(const struct kineto_config *config);
/* An error names dyno's flag. Free `request->ranks` even on failure. */
int msmonitor_request_read(struct msmonitor_request *request, const struct kineto_config *config,
                           error_text *error);
