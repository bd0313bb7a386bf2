/*
 * librankscope-client.so: asks a monitor for trainers and traces, and reads trace files.
 *
 * It uses nng, which aborts in a forked child whose parent has used it. One thread at a time may
 * use a client. What a callback is given is valid until the callback returns.
 */
#ifndef RANKSCOPE_CLIENT_H
#define RANKSCOPE_CLIENT_H

#include <rankscope/activity.h>
#include <rankscope/common.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct rankscope_client;

struct rankscope_client_options {
    size_t size;        /* sizeof(struct rankscope_client_options) */
    const char *socket; /* NULL: $RANKSCOPE_SOCKET, or the default */
    int timeout_ms;     /* for each answer. 0: ten seconds; negative: none */
    /*
     * A host list in Slurm's syntax. If set, the client asks those monitors over TLS instead of the
     * local one, and merges their lists and traces. Opening fails only if none answers. A host that
     * fails is not asked again. Each host takes one file descriptor.
     */
    const char *hosts;
    /*
     * NULL: $RANKSCOPE_TLS_CERT, _KEY and _CA; else client.crt, client.key and ca.crt in
     * $RANKSCOPE_TLS_DIR or ~/.config/rankscope.
     */
    const char *tls_cert, *tls_key, *tls_ca;
    const char *tls_name; /* expected in certificates. NULL: $RANKSCOPE_TLS_NAME, or the host's */
};

int rankscope_client_open(struct rankscope_client **client,
                          const struct rankscope_client_options *options,
                          struct rankscope_error *error);
void rankscope_client_close(struct rankscope_client *client);
/* Visits one line for each group of `hosts` that failed in the same way. Traces note them too. */
int rankscope_client_troubles(struct rankscope_client *client,
                              void (*visit)(void *context, const char *line), void *context,
                              struct rankscope_error *error);

struct rankscope_trainer_status {
    const char *job;
    const char *state;  /* "running", "waiting", "stopped" or "exited" */
    const char *detail; /* what it waits in, or how it ended; may be empty */
    uint32_t rank, attempt, pid, uid;
    int ring; /* the index of the BPF ring for its Linux kernel events; -1: none */
    uint64_t step, records, lost, waiting_ns;
    const char *host; /* NULL unless the client has `hosts` */
};

/* Visits each trainer that the caller may see, in order of job, attempt and rank. */
int rankscope_client_list(struct rankscope_client *client,
                          void (*visit)(void *context, const struct rankscope_trainer_status *),
                          void *context, struct rankscope_error *error);

struct rankscope_feature {
    const char *name;
    const char *detail; /* where it does not work: why, and what to do */
    bool works;
};

/* Visits each feature of the monitor, working or not. Not available with `hosts`. */
int rankscope_client_features(struct rankscope_client *client,
                              void (*visit)(void *context, const struct rankscope_feature *),
                              void *context, struct rankscope_error *error);

struct rankscope_attachment {
    size_t size; /* sizeof(struct rankscope_attachment) */
    const char *job;
    uint32_t pid, rank, attempt;
    bool detach; /* stop following it */
};

/* Makes the monitor follow a running process that has no agent, with its threads and children. */
int rankscope_client_attach(struct rankscope_client *client,
                            const struct rankscope_attachment *attachment,
                            struct rankscope_error *error);

struct rankscope_filter {
    const char *kind; /* such as "Marker" */
    const char *word; /* keeps records of that kind whose name has this or another filter's word */
};

/* Set exactly one of duration_ns (from now), steps (the next), last_ns (past) and until_stopped. */
struct rankscope_trace_request {
    size_t size; /* sizeof(struct rankscope_trace_request) */
    uint64_t duration_ns, steps, last_ns;
    bool until_stopped;
    bool full_detail;
    bool stacks;         /* record Python's stacks, and those of off-CPU spans of 1 ms or more */
    uint64_t timeout_ns; /* for `steps`. 0: ten minutes */
    const char *job;     /* NULL: every job */
    const uint32_t *ranks;
    size_t rank_count; /* 0: every rank */
    const char *const *kinds;
    size_t kind_count; /* 0: every kind */
    const struct rankscope_filter *filters;
    size_t filter_count;
    bool own_trainer; /* only the trainer that the caller is, or descends from */
    /* The live device source to start: "off", "auto", "driver" or "mspti". NULL: none. */
    const char *device;
    /* With last_ns: add the step table's rows, from which `rankscope why` then judges. */
    bool step_rows;
    bool no_records;    /* leave the records out */
    uint32_t min_steps; /* the rows' window is last_ns, or so many steps if that is longer */
};

struct rankscope_page {
    const void *data; /* the pages, joined, are a trace file */
    size_t size;      /* may be 0 */
    bool last;
    uint32_t trainers, percent;
    uint64_t records, lost;   /* so far */
    const char *const *notes; /* on the last page: what is missing */
    size_t note_count;
};

/*
 * Starts a trace. A client has one at a time, and closing the client ends it. Returns when
 * recording has begun, which takes up to 5 s if device sources have to start.
 */
int rankscope_trace_start(struct rankscope_client *client,
                          const struct rankscope_trace_request *request,
                          struct rankscope_error *error);
/* Gets the next page, within about 200 ms. It is valid until the client's next call. */
int rankscope_trace_next(struct rankscope_client *client, const struct rankscope_page **page,
                         struct rankscope_error *error);
/* Stops recording now. Keep calling rankscope_trace_next() until the last page. */
int rankscope_trace_stop(struct rankscope_client *client, struct rankscope_error *error);

/* The next two functions call `visit` for every record, of a page or of a trace file. */
int rankscope_page_read(const struct rankscope_page *page, rankscope_activity_fn visit,
                        void *context, struct rankscope_error *error);
/* Returns -ENODATA, after the last whole chunk, if the file is cut short or damaged. */
int rankscope_file_read(const char *path, rankscope_activity_fn visit, void *context,
                        struct rankscope_error *error);

#ifdef __cplusplus
}
#endif
#endif
