/* Names user addresses, by asking a helper process that has only the user's rights. */
#pragma once

#include "plugin/core/log.h"
#include "plugin/sources/symbolizer_messages.h"
#include "proto/util/buffer.h"
#include "proto/util/table.h"

#include <sys/types.h>

/* Set `log`; the rest starts as zeros. */
struct symbolizer {
    struct log *log;
    struct table helpers; /* by uid */
    struct buffer killed; /* of pid_t: helpers that have yet to be reaped */
    int64_t second_began_ns, waited_ns;
};

/*
 * Fills `names` as messages.h says. False if the process is gone or the helper is slow: the
 * monitor's thread waits for helpers for at most a quarter of each second.
 */
bool symbolizer_ask(struct symbolizer *symbolizer, uid_t uid, const struct question *question,
                    char names[SYMBOLIZER_FRAMES * SYMBOL_BYTES]);
/* Ends the helpers. They start again when they are needed. */
void symbolizer_rest(struct symbolizer *symbolizer);
