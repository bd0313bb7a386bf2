/* Formatting and rate limiting of log lines. */
#include "plugin/core/log.h"

#include "proto/util/text.h"

#include <stdarg.h>
#include <stdio.h>

#define MAX_LINES_PER_SECOND 200

static void end_second(struct log *log)
{
    for (struct log_counter *counter = log->counters; counter < log->counters + LOG_COUNTERS;
         counter++) {
        char whose[32] = "", line[96];

        if (counter->lines > MAX_LINES_PER_SECOND) {
            if (counter != log->counters && counter->tenant > UINT32_MAX)
                snprintf(whose, sizeof(whose), " for a container");
            else if (counter != log->counters)
                snprintf(whose, sizeof(whose), " for user %d", (int)counter->tenant);
            snprintf(line, sizeof(line), "%u log lines were dropped%s",
                     counter->lines - MAX_LINES_PER_SECOND, whose);
            log->write(log->context, RANKSCOPE_LOG_WARNING, line);
        }
        counter->lines = 0;
    }
}

static struct log_counter *counter_of(struct log *log, tenant_id tenant)
{
    for (size_t i = 1; tenant != LOG_OWN && i < LOG_COUNTERS; i++)
        if (!log->counters[i].lines || log->counters[i].tenant == tenant) {
            log->counters[i].tenant = tenant;
            return &log->counters[i];
        }
    return log->counters;
}

static bool is_within_rate(struct log *log, tenant_id tenant)
{
    int64_t now_ns = monotonic_ns();

    if (now_ns - log->second_began_ns >= SECOND_NS) {
        end_second(log);
        log->second_began_ns = now_ns;
    }
    return ++counter_of(log, tenant)->lines <= MAX_LINES_PER_SECOND;
}

void log_for(struct log *log, tenant_id tenant, enum rankscope_log_level level, const char *format,
             ...)
{
    char raw[1024], line[2048];
    va_list arguments;

    if (!log->write || level > log->level)
        return;
    if (level != RANKSCOPE_LOG_DEBUG && !is_within_rate(log, tenant))
        return;
    va_start(arguments, format);
    vsnprintf(raw, sizeof(raw), format, arguments);
    va_end(arguments);
    log->write(log->context, level, text_printable(line, sizeof(line), raw));
}
