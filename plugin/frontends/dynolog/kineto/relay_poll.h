/* Polls that a real dynolog has answered, as the relay beside it reports them. */
#pragma once

#include "plugin/frontends/dynolog/kineto/request.h"

int relayed_poll(struct kineto_requests *requests, const struct peer *peer,
                 const Rankscope__V1__DynologPoll *request, error_text *error);
