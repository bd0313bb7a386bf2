/* A listening TCP socket that pauses while the process is out of descriptors. */
#pragma once

#include <event2/listener.h>
#include <netdb.h>
#include <stdbool.h>

/* A `*port` of 0 becomes a free one. Free the listener only once the loop has stopped for good. */
int tcp_listen(struct evconnlistener **listener, struct event_base *events,
               const struct addrinfo *address, bool is_v6_only, uint16_t *port);
