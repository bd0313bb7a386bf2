/* Many monitors, asked as one. The calls are those of client.h. */
#pragma once

#include "ipc/client/host_messages.h"
#include "ipc/client/links.h"

struct fleet_node {
    struct link *link;
    char *host; /* what its records are to say; NULL if it has never answered */
    uint64_t instance;
    bool is_alias; /* of an earlier node, and so left alone */

    struct fleet_share {
        uint64_t trace_id; /* 0: none */
        uint64_t records, lost;
        uint32_t trainers, percent;
        bool is_stopping, has_stopped;
    } share; /* of the trace */
};

struct fleet {
    struct links *links;
    struct fleet_node *nodes;
    size_t count;
    struct arena arena; /* for what the last call has given */

    /* The trace. */
    bool is_tracing, has_version, wants_stop;
    struct table unseen_ranks;
    struct host_messages notes;
    struct buffer data, lines;
    struct rankscope_page page;
};

struct fleet_trainer {
    const char *host;
    const Rankscope__V1__TrainerInfo *info;
};

/* Fails if no host answers. */
int fleet_open(struct fleet **fleet, const struct rankscope_client_options *options,
               error_text *error);
void fleet_close(struct fleet *fleet);
/* Appends a sorted array of struct fleet_trainer, which is valid until the next call. */
int fleet_list(struct fleet *fleet, struct buffer *trainers, error_text *error);
/* Appends a line for each trouble to an array of char *. False without memory. */
bool fleet_troubles(const struct fleet *fleet, struct arena *arena, struct buffer *lines);

int fleet_trace_start(struct fleet *fleet, Rankscope__V1__StartTrace *request, error_text *error);
int fleet_trace_next(struct fleet *fleet, const struct rankscope_page **page, error_text *error);

/* For the two files that make it up. */
void fleet_call_all(struct fleet *fleet, Rankscope__V1__Request__CallCase call, void *message,
                    bool at_once, int64_t extra_ns);
/* That member of the reply. Without it, NULL, and the link has failed. */
const void *fleet_expect(struct link *link, const Rankscope__V1__Response *reply,
                         Rankscope__V1__Response__ResultCase expected);
int fleet_check_any_left(struct fleet *fleet, error_text *error);
