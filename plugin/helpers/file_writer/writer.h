/* One output format. A process writes one recording, so each format's state is static. */
#pragma once

#include "plugin/frontends/dynolog/recording/file_writer_messages.h"

/* Functions with a result return 0 or a negative errno. After a failure, no function is called. */
struct writer {
    /* Makes the file, and puts its path in the report. */
    int (*open)(int root_fd, const struct file_writer_request *request,
                struct file_writer_report *report);
    int (*write)(const void *page, size_t size, error_text *error);
    int (*close)(struct file_writer_report *report);
    /* Removes the file that is being written. */
    void (*cancel)(void);
    /* Optional. Called before each wait for a message, and may set a time-out in `*wait_ms`. */
    int (*on_idle)(int *wait_ms, error_text *error);
    /* Optional. Replaces the rule for the records that follow. */
    void (*change)(const struct msmonitor_rule *rule);
};

extern const struct writer trace_writer, msmonitor_writer;
