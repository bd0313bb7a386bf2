/*
 * All that only dynolog and msMonitor need, behind one handle. With the setting `dynolog` it
 * replaces dynolog, and answers `dyno` and Kineto itself. Without it, it still takes the polls that
 * the relay forwards from a real dynolog.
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

/* The control socket's call DynologPoll. */
int dynolog_on_relayed_poll(struct dynolog *dynolog, const struct peer *peer,
                            const Rankscope__V1__DynologPoll *request, error_text *error);
