/*
 * Records one trainer into a file that a request names. The file writer, a child process with the
 * trainer's rights and view of the file system, makes and writes the file. The monitor never opens
 * the file or blocks on it.
 */
#pragma once

#include "plugin/frontends/dynolog/msmonitor/output.h"
#include "plugin/service/service.h"

#define MAX_RECORDINGS 256
#define MAX_RECORDINGS_OF_USER 32

struct recorder;
struct recording;

enum recording_end {
    RECORDING_DONE,
    RECORDING_SHORT,        /* the file is whole, but lacks some of the steps that were asked for */
    RECORDING_TRAINER_GONE, /* the trainer ended first; no file if the window had not begun */
    /* After any of the failures below, whatever had been written stays as PATH.tmp. */
    RECORDING_REFUSED, /* the file could not be made */
    RECORDING_DISK_FULL,
    RECORDING_WRITER_STALLED, /* the child was stopped, or its disk did not answer */
    RECORDING_WRITER_KILLED,
    RECORDING_FAILED,
};

struct recording_outcome {
    enum recording_end end;
    const char *text; /* one line for the user, which has also been logged */
    uint64_t records, lost;
};

struct recording_request {
    /* Must be alive. The caller has checked that the requesting user may see this trainer. */
    struct trainer *trainer;
    const char *path; /* of a new file; see recording_locate() */
    bool makes_directories;
    /* If set, `path` is a directory for msMonitor's files, and `kinds` follow from the rule. */
    const struct msmonitor_output *msmonitor;

    /* With neither a duration nor steps, the window lasts until recording_stop(). */
    int64_t start_unix_ns; /* 0, or a time that has passed: now */
    int64_t duration_ns;
    /*
     * Records `steps` steps from `first_step` or, if that has begun, from the first step that no
     * rank of the job has begun. A job's recordings that start in one turn of the loop agree on
     * that step.
     */
    uint64_t steps, first_step;

    uint32_t kinds;     /* of KIND_BIT(); 0: all */
    const char *device; /* as in StartTrace; may be NULL */
    bool stacks;
    const char *profiler; /* if set, a constant name for trainer_begin_profiling() */

    /*
     * Either callback may be NULL. They run from the event loop, never inside a function of this
     * header. `on_ready` says that the file has been made and, if the window is due, that it is
     * open. That takes some milliseconds, and at most 10 s. `on_done` is called once, even if
     * `on_ready` never was, and then the recording is freed. Between the two calls, a trace file is
     * named PATH.tmp.
     */
    void (*on_ready)(void *context, const char *path);
    void (*on_done)(void *context, const struct recording_outcome *outcome);
    void *context;
};

/* NULL when out of memory. */
struct recorder *recorder_new(struct service *service);
/* Waits up to 5 s for the files, without callbacks. See dynolog_free() for when to call it. */
void recorder_free(struct recorder *recorder);

/*
 * Makes `path` absolute, from the working directory of process `pid`, and checks that it is
 * `dynolog_dir` or under it, without "..". It looks at no file.
 */
int recording_locate(const struct config *config, pid_t pid, const char *path, char out[PATH_MAX],
                     error_text *error);

/* Copies the request. Returns -EDQUOT if there are too many. No callback follows a failure. */
int recording_start(struct recorder *recorder, const struct recording_request *request,
                    struct recording **recording, error_text *error);
/* For msMonitor's files: the records that come from now on follow this rule. */
int recording_change(struct recording *recording, const struct msmonitor_rule *rule,
                     error_text *error);
/* Ends the window now. The file is finished as usual. */
void recording_stop(struct recording *recording);
/* No further callback comes. The recording runs to its end, and logs its outcome. */
void recording_detach(struct recording *recording);
/* The recording's first step or, until that is chosen, the step that would be chosen now. */
uint64_t recording_first_step(const struct recording *recording);

/* A word for replies, such as "disk-full". */
const char *recording_end_name(enum recording_end end);
