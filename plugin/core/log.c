/* Formatting and rate limiting of log lines. */
#include "plugin/core/log.h"

#include "proto/util/text.h"

#include <stdarg.h>
#include <stdio.h>

#define MAX_LINES_A_SECOND 200

static void end_second(struct log *log)
{
    for (struct log_share *share = log->shares; share < log->shares + LOG_SHARES; share++) {
        char whose[32] = "", line[96];

        if (share->lines > MAX_LINES_A_SECOND) {
            if (share != log->shares && share->tenant > UINT32_MAX)
                snprintf(whose, sizeof(whose), " for a container");
            else if (share != log->shares)
                snprintf(whose, sizeof(whose), " for user %d", (int)share->tenant);
            snprintf(line, sizeof(line), "%u log lines were dropped%s",
                     share->lines - MAX_LINES_A_SECOND, whose);
            log->write(log->context, RANKSCOPE_LOG_WARNING, line);
        }
        share->lines = 0;
    }
}

static struct log_share *share_of(struct log *log, tenant_id tenant)
{
    for (struct log_share *share = log->shares + 1;
         tenant != LOG_OWN && share < log->shares + LOG_SHARES; share++)
        if (!share->lines || share->tenant == tenant) {
            share->tenant = tenant;
            return share;
        }
    return log->shares;
}

static bool is_within_rate(struct log *log, tenant_id tenant)
{
    int64_t now_ns = monotonic_ns();

    if (now_ns - log->second_began_ns >= SECOND_NS) {
        end_second(log);
        log->second_began_ns = now_ns;
    }
    return ++share_of(log, tenant)->lines <= MAX_LINES_A_SECOND;
}

void log_for(struct log *log, tenant_id tenant, enum rankscope_log_level level, const char *format,
             ...)
{
    char raw[1024], line[2048];
    va_list arguments;

    if (!log->write || level > log->level ||
        (level != RANKSCOPE_LOG_DEBUG && !is_within_rate(log, tenant)))
        return;
    va_start(arguments, format);
    vsnprintf(raw, sizeof(raw), format, arguments);
    va_end(arguments);
    log->write(log->context, level, text_printable(line, sizeof(line), raw));
}
