/* Names user addresses, by asking a helper process that has only the user's rights. */
#pragma once

#include "plugin/core/log.h"
#include "plugin/sources/symbolizer_messages.h"
#include "proto/util/buffer.h"
#include "proto/util/table.h"

#define NAMES_BYTES ((size_t)SYMBOLIZER_FRAMES * SYMBOL_BYTES)

/* Set `log`; the rest starts as zeros. To free it, call symbolizer_stop() and free `killed`. */
struct symbolizer {
    struct log *log;
    struct table helpers; /* by uid */
    struct buffer killed; /* of pid_t: helpers that have yet to be reaped */
    int64_t second_began_ns, waited_ns;
};

/*
 * Fills `names` with the helper's reply. Fails if the process is gone or the helper is slow: the
 * monitor's thread waits for helpers for at most a quarter of each second.
 */
int symbolizer_resolve(struct symbolizer *symbolizer, uid_t uid,
                       const struct symbolizer_request *request, char names[NAMES_BYTES]);
/* Stops the helpers. They start again when they are needed. */
void symbolizer_stop(struct symbolizer *symbolizer);
