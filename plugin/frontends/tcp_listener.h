/* A listening TCP socket that pauses while the process is out of descriptors. */
#pragma once

#include <event2/listener.h>
#include <netdb.h>
#include <stdbool.h>

/* If `*port` is 0, binds any free port and stores its number there. Free the listener only once the
 * event loop has stopped for good. */
int tcp_listen(struct evconnlistener **listener, struct event_base *events,
               const struct addrinfo *address, bool is_v6_only, uint16_t *port);
