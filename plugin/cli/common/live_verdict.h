/* Judges the rows of one monitor or of many. `why` and `top` both ask through here. */
#pragma once

#include "plugin/cli/common/verdict_source.h"

struct live_question {
    const char *job;   /* NULL: every job */
    int64_t last_ns;   /* 0: the default window */
    bool wants_stacks; /* of a hang, which take a moment to sample */
    bool has_hosts;    /* the client asks many monitors */
};

/* First frees `verdict`, which must be an earlier verdict or all zeros. Free it even on failure. */
int live_verdict_ask(struct verdict *verdict, struct rankscope_client *client,
                     const struct live_question *question, error_text *error);
