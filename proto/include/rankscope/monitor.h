/*
 * librankscope-monitor.so: the monitor, for a host daemon to embed.
 *
 * It runs on its own threads, with every signal blocked. It installs no signal handler, prints
 * nothing, never exits, and does not change how the daemon's own sockets behave, nng's included.
 */
#ifndef RANKSCOPE_MONITOR_H
#define RANKSCOPE_MONITOR_H

#include <rankscope/common.h>
#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct rankscope_monitor;

enum rankscope_log_level {
    RANKSCOPE_LOG_ERROR,
    RANKSCOPE_LOG_WARNING,
    RANKSCOPE_LOG_INFO,
    RANKSCOPE_LOG_DEBUG,
};

/* `line` has no newline or other control character. The monitor's thread calls this too. */
typedef void (*rankscope_log_fn)(void *context, enum rankscope_log_level level, const char *line);

struct rankscope_label {
    const char *name, *value; /* a value may be a user's text, in UTF-8 */
};

/* Unlike other public structs, this one comes in arrays and so never grows. */
struct rankscope_metric {
    const char *name, *help;
    const struct rankscope_label *labels;
    size_t label_count;
    double value;
    bool is_counter;
};

/* Called on the monitor's thread, which waits for it. The metrics are valid until it returns. */
typedef void (*rankscope_metrics_fn)(void *context, const struct rankscope_metric *metrics,
                                     size_t count);

struct rankscope_monitor_options {
    size_t size;             /* sizeof(struct rankscope_monitor_options) */
    const char *config_path; /* a JSON file, or NULL */
    /* "key=value", with the keys of that file, which they override. Ends with NULL; may be NULL. */
    const char *const *settings;
    rankscope_log_fn log;
    void *log_context;
    /* Gets all the metrics at each `interval` of the settings, and once more at the stop. */
    rankscope_metrics_fn metrics;
    void *metrics_context;
};

/* When this returns 0, the socket is listening. `options` may be NULL. */
int rankscope_monitor_start(struct rankscope_monitor **monitor,
                            const struct rankscope_monitor_options *options,
                            struct rankscope_error *error);
/* Closes the socket, detaches the probes and frees the monitor. Trainers run on. Accepts NULL. */
void rankscope_monitor_stop(struct rankscope_monitor *monitor);

#ifdef __cplusplus
}
#endif
#endif
