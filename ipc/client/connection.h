/* One nng REQ socket to a monitor. */
#pragma once

#include "control.pb-c.h"
#include "proto/util/base.h"

struct connection;

int connection_open(struct connection **connection, const char *path, int timeout_ms,
                    error_text *error);
void connection_close(struct connection *connection);
/* A monitor's error as a negative errno. */
int connection_refusal(const Rankscope__V1__Error *refusal, error_text *error);
/*
 * Sends `message` as that member of Request's oneof. `*result` is the expected member of
 * Response's, valid until the next call. The monitor's errors become negative errnos.
 */
int connection_call(struct connection *connection, Rankscope__V1__Request__CallCase call,
                    void *message, Rankscope__V1__Response__ResultCase expected, void *result,
                    error_text *error);
