/* Queries the monitors of many hosts as one. The calls implement those of rankscope/client.h. */
#pragma once

#include "ipc/client/links.h"

struct fleet;
typedef void (*line_visitor)(void *context, const char *line);

struct fleet_trainer {
    const char *host;
    const Rankscope__V1__TrainerInfo *info;
};

/* Borrows the links. Fails if no host answers. Free the fleet even on failure. */
int fleet_new(struct fleet **fleet, struct links *links, error_text *error);
void fleet_free(struct fleet *fleet);
/* Appends a sorted array of struct fleet_trainer, which is valid until the next call. */
int fleet_list(struct fleet *fleet, struct buffer *trainers, error_text *error);
/* Visits a line for each group of hosts that failed with the same error. */
void fleet_visit_failures(const struct fleet *fleet, line_visitor visit, void *context);

/* Until the trace's last page is read, do not list trainers or start another trace. */
int fleet_trace_start(struct fleet *fleet, Rankscope__V1__StartTrace *request, error_text *error);
int fleet_trace_next(struct fleet *fleet, struct rankscope_page *page, error_text *error);
void fleet_trace_stop(struct fleet *fleet);
