/* Polls that a real dynolog has answered, as the relay beside it reports them. */
#pragma once

#include "plugin/frontends/dynolog/kineto/request.h"

/* If the poll got a config, records a trace of the same window beside Kineto's file. -EAGAIN means
 * that the rank is not known yet, and that the relay should report the poll again. */
int relay_poll_handle(struct kineto_requests *requests, const struct peer *peer,
                      const Rankscope__V1__DynologPoll *message, error_text *error);
