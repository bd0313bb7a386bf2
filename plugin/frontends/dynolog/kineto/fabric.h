/* dynolog's ipcfabric: the datagram socket on which Kineto polls for a config. */
#pragma once

#include "plugin/frontends/dynolog/kineto/request.h"

struct fabric;

/* Binds `directory`/dynolog, or with "" the abstract name. Free `*fabric` even on failure. */
int fabric_new(struct fabric **fabric, struct kineto_requests *requests, const char *directory,
               error_text *error);
void fabric_free(struct fabric *fabric);
/* Makes a request, and keeps `text`, its config without the start time, for the next poll. */
int fabric_submit(struct fabric *fabric, struct kineto_request_params params, const char *text,
                  struct kineto_request **request, error_text *error);
/* The loop processes a poll a little after the fabric thread has answered it. */
uint64_t fabric_polls_answered(struct fabric *fabric);
uint64_t fabric_polls_processed(const struct fabric *fabric);
