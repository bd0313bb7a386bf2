/* The monitor's log, which is the host's callback. */
#pragma once

#include "proto/util/base.h"
#include "proto/util/tenant.h"

#include <rankscope/monitor.h>

#define LOG_SHARES 16
#define LOG_OWN ((tenant_id)-1) /* no tenant has caused the line */

struct log {
    rankscope_log_fn write;
    void *context;
    enum rankscope_log_level level;
    int64_t second_began_ns;
    /* Of this second. The first is the monitor's own, and that of users who find no other. */
    struct log_share {
        tenant_id tenant;
        unsigned lines;
    } shares[LOG_SHARES];
};

/* Escapes control characters. Past 200 lines a second that one user causes, they are counted. */
void log_for(struct log *log, tenant_id tenant, enum rankscope_log_level level, const char *format,
             ...) PRINTF_LIKE(4, 5);

#define log_warning_for(log, tenant, ...) log_for(log, tenant, RANKSCOPE_LOG_WARNING, __VA_ARGS__)
#define log_info_for(log, tenant, ...) log_for(log, tenant, RANKSCOPE_LOG_INFO, __VA_ARGS__)
#define log_warning(log, ...) log_warning_for(log, LOG_OWN, __VA_ARGS__)
#define log_info(log, ...) log_info_for(log, LOG_OWN, __VA_ARGS__)
#define log_debug(log, ...) log_for(log, LOG_OWN, RANKSCOPE_LOG_DEBUG, __VA_ARGS__)
