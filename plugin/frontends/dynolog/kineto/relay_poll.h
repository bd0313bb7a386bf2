/* Polls that a real dynolog has answered, as the relay beside it reports them. */
#pragma once

#include "plugin/frontends/dynolog/kineto/request.h"

/* If the poll got a config, records that window beside Kineto's file. -EAGAIN: send it again. */
int relay_poll_handle(struct kineto_requests *requests, const struct peer *peer,
                      const Rankscope__V1__DynologPoll *message, error_text *error);
