/* dynolog's ipcfabric: the datagrams with which Kineto polls for a config. */
#pragma once

#include "plugin/frontends/dynolog/kineto/request.h"

struct fabric;

/* Binds `directory`/dynolog, or with "" the abstract name. */
int fabric_new(struct fabric **fabric, struct pollers *pollers, const char *directory,
               error_text *error);
void fabric_free(struct fabric *fabric);
/* Keeps a waiting delivery's config, without its start time, for the process's next poll. */
bool fabric_offer(struct fabric *fabric, struct kineto_request *kineto_request, const char *text);
/* The service hears of a poll a little after it has been answered. */
uint64_t fabric_polls_answered(const struct fabric *fabric);
uint64_t fabric_polls_told(const struct fabric *fabric);
