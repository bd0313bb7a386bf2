/*
 * Records one trainer into a file that a request names. A child with the trainer's rights makes and
 * writes the file, in the trainer's view of the file system; the monitor never opens it or waits.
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
    RECORDING_TRAINER_GONE, /* the file ends with it; there is none if that was too early */
    /* After these, what had been written stays as PATH.tmp, if anything had. */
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
    /* A living one. The caller has checked that whoever asks may see it. */
    struct trainer *trainer;
    const char *path; /* of a new file; see recording_locate() */
    bool makes_directories;
    /* If set, `path` is a directory for msMonitor's files, and `kinds` follow from the rule. */
    const struct msmonitor_output *msmonitor;

    /* With neither a duration nor steps, the window lasts until recording_stop(). */
    int64_t start_unix_ns; /* 0, or a time that has passed: now */
    int64_t duration_ns;
    /*
     * From `first_step`, or the first that no rank of the job has begun if that is later.
     * Recordings that start in one turn of the loop agree on the number.
     */
    uint64_t steps, first_step;

    uint32_t kinds;     /* of KIND_BIT(); 0: all */
    const char *device; /* as in StartTrace; may be NULL */
    bool stacks;

    /*
     * Both may be NULL, and are called from the loop, never from inside a call of this header.
     * `on_ready` says that the file has been made, and that a window which is due is open. That
     * takes some milliseconds, and at most 10 s. `on_done` comes once, without `on_ready` if there
     * will be no file, and then the recording is freed. A trace is PATH.tmp between the two.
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

/* Copies the request. After a failure, -EDQUOT for too many, nothing is called back. */
int recording_start(struct recorder *recorder, const struct recording_request *request,
                    struct recording **recording, error_text *error);
/* For msMonitor's files: the records that come from now on follow this rule. */
int recording_change(struct recording *recording, const struct msmonitor_rule *rule,
                     error_text *error);
/* Ends the window now. The file is finished as usual. */
void recording_stop(struct recording *recording);
/* No further callback comes. The recording runs to its end, and logs its outcome. */
void recording_detach(struct recording *recording);
/* The first of its steps; until that is chosen, the best guess. */
uint64_t recording_first_step(const struct recording *recording);

/* A word for replies, such as "disk-full". */
const char *recording_end_name(enum recording_end end);
