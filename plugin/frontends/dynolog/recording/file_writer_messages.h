/* The messages between the monitor and the file writer, over a stream socket. */
#pragma once

#include "plugin/frontends/dynolog/msmonitor/output.h"

#include <limits.h>

#define FILE_WRITER_MAX_PAYLOAD (16 * MIB)

/* From the monitor: a request, then pages, then an end or a cancel. Hanging up counts as an end. */
enum file_writer_command {
    FILE_WRITER_REQUEST, /* struct file_writer_request */
    FILE_WRITER_PAGE,    /* a page of a trace */
    FILE_WRITER_CHANGE,  /* struct msmonitor_rule, for the pages that follow */
    FILE_WRITER_END,
    FILE_WRITER_CANCEL,
};

struct file_writer_header {
    uint32_t command, size;
};

struct file_writer_request {
    char path[PATH_MAX]; /* absolute, as the trainer sees the file system */
    bool makes_directories;

    bool is_msmonitor; /* false for a trace file, which needs none of the members below */
    struct msmonitor_output msmonitor;
    pid_t pid;
    uint32_t rank;
    char host[HOST_NAME_MAX + 1], time_zone[256];
};

/* The file writer reports once the file is made, and at the end. No report follows a failure. */
struct file_writer_report {
    int result;
    uint64_t filtered_out; /* records of the pages that msMonitor's rule did not want */
    error_text error;
    char path[PATH_MAX];
};
