/* The state that fleet.c and fleet_trace.c share. */
#pragma once

#include "ipc/client/fleet.h"
#include "proto/util/table.h"

/* Puts the hosts that have the same message on one line. All zeros is empty. */
struct host_messages {
    struct table by_text;
    size_t left_out;
};

/* One monitor. It has the same index as its link. */
struct fleet_node {
    const char *label;         /* as in the host list */
    const char *host;          /* the name that its records get; may be NULL if it never answered */
    uint64_t instance;         /* the monitor's random id */
    bool is_alias, has_failed; /* either ends calls to the node; an alias repeats an earlier node */
    error_text error;          /* why it has failed, or has refused the trace */

    struct node_trace {
        uint64_t id;                                /* 0: none */
        const Rankscope__V1__TraceStarted *started; /* only during fleet_trace_start() */
        int refusal;                                /* a negative errno, or 0 */
        uint64_t records, lost;
        uint32_t trainers, percent;
        bool is_stopping, has_stopped;
    } trace;
};

struct fleet {
    struct links *links;
    struct table names; /* the host names that the monitors gave */
    struct arena arena; /* holds the last call's replies */

    /* The state of the current trace. */
    bool has_version, wants_stop;
    struct table unseen_ranks; /* requested ranks for which no chunk has come */
    struct host_messages notes;
    struct buffer data, lines; /* the merged page, and the last page's notes (char *) */
    bool has_lost_line;        /* a note is missing from `lines`, for lack of memory */

    size_t count;
    struct fleet_node nodes[];
};

/* Copies the text, and borrows the label. */
void host_messages_add(struct host_messages *messages, const char *label, const char *text);
/* Each line is "HOSTS: TEXT", in valid UTF-8. */
void host_messages_visit(const struct host_messages *messages, line_visitor visit, void *context);
void host_messages_clear(struct host_messages *messages);

void fleet_call_all(struct fleet *fleet, const struct link_request *request);
/* Waits for a successful reply, marking nodes whose calls fail. False when no call is left. */
bool fleet_next_reply(struct fleet *fleet, struct link_reply *reply);
void fleet_fail_node(struct fleet *fleet, size_t index, const error_text *error);
int fleet_check_any_left(const struct fleet *fleet, error_text *error);
