/* dynolog's ipcfabric: the datagram socket on which Kineto polls for a config. */
#pragma once

#include "plugin/frontends/dynolog/kineto/request.h"

struct fabric;

/* Binds `directory`/dynolog, or with "" the abstract name. Free `*fabric` even on failure. */
int fabric_new(struct fabric **fabric, struct kineto_requests *requests, const char *directory,
               error_text *error);
void fabric_free(struct fabric *fabric);
/* Creates a request, and gives `text` to the process at its next poll. `text` is the config without
 * its start time, which is added then. */
int fabric_submit(struct fabric *fabric, struct kineto_request_params params, const char *text,
                  struct kineto_request **request, error_text *error);
/* Counts of polls. The fabric's thread answers a poll, and the event loop processes it later. */
uint64_t fabric_polls_answered(struct fabric *fabric);
uint64_t fabric_polls_processed(const struct fabric *fabric);
