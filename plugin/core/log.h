/* The monitor's log, which goes to a callback of the program that embeds it. */
#pragma once

#include "proto/util/base.h"
#include "proto/util/tenant.h"

#include <rankscope/monitor.h>

#define LOG_COUNTERS 16
#define LOG_OWN ((tenant_id)-1) /* no tenant has caused the line */

struct log {
    rankscope_log_fn write;
    void *context;
    enum rankscope_log_level level;
    int64_t second_began_ns;
    /* Lines in this second. Counter 0 is the monitor's, and that of tenants that find none free. */
    struct log_counter {
        tenant_id tenant;
        unsigned lines;
    } counters[LOG_COUNTERS];
};

/* Escapes control characters. Past 200 lines a second, drops a tenant's lines and logs a count. */
void log_for(struct log *log, tenant_id tenant, enum rankscope_log_level level, const char *format,
             ...) PRINTF_LIKE(4, 5);

#define log_warning_for(log, tenant, ...) log_for(log, tenant, RANKSCOPE_LOG_WARNING, __VA_ARGS__)
#define log_info_for(log, tenant, ...) log_for(log, tenant, RANKSCOPE_LOG_INFO, __VA_ARGS__)
#define log_warning(log, ...) log_warning_for(log, LOG_OWN, __VA_ARGS__)
#define log_info(log, ...) log_info_for(log, LOG_OWN, __VA_ARGS__)
#define log_debug(log, ...) log_for(log, LOG_OWN, RANKSCOPE_LOG_DEBUG, __VA_ARGS__)
