/*
 * The front end for users of dynolog, a daemon that starts traces in Kineto (PyTorch's profiler),
 * and of msMonitor, Huawei's fork of it. With the setting `dynolog`, the monitor replaces dynolog,
 * and itself answers Kineto's polls and `dyno`, dynolog's command. Without the setting, it only
 * takes the polls that the relay forwards from a real dynolog.
 */
#pragma once

#include "plugin/service/service.h"

struct dynolog;

/* Call it before the first trainer registers. Free `*dynolog` even on failure. */
int dynolog_new(struct dynolog **dynolog, struct service *service, error_text *error);
/*
 * Gives recordings up to 5 s to finish their files. Call it once the loop has stopped, and before
 * the nng front end and the collector are freed.
 */
void dynolog_free(struct dynolog *dynolog);

/* Handles DynologPoll, the call on the control socket by which the relay reports a poll. */
int dynolog_on_relayed_poll(struct dynolog *dynolog, const struct peer *peer,
                            const Rankscope__V1__DynologPoll *request, error_text *error);
