/* Binds a libevent listener. It accepts nothing until it is given a callback. */
#include "plugin/frontends/tcp_listener.h"

#include "plugin/core/events.h"

#include <string.h>

#define ACCEPT_PAUSE_NS (100 * MS_NS)

static void on_resume(evutil_socket_t fd, short what, void *listener)
{
    evconnlistener_enable(listener);
}

/* Without a free descriptor the listener stays readable, and the loop would spin. */
static void on_accept_error(struct evconnlistener *listener, void *context)
{
    const struct timeval pause = timeval_of(ACCEPT_PAUSE_NS);

    if (!event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, on_resume, listener,
                         &pause))
        evconnlistener_disable(listener);
}

int tcp_listen(struct evconnlistener **listener, struct event_base *events,
               const struct addrinfo *address, bool is_v6_only, uint16_t *port)
{
    unsigned flags = LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE |
                     (is_v6_only ? LEV_OPT_BIND_IPV6ONLY : 0);
    struct sockaddr_in6 bound = {0}; /* the port has the same offset in IPv4 */

    memcpy(&bound, address->ai_addr, MIN(address->ai_addrlen, sizeof(bound)));
    bound.sin6_port = htons(*port);
    *listener = evconnlistener_new_bind(events, NULL, NULL, flags, SOMAXCONN,
                                        (struct sockaddr *)&bound, (int)address->ai_addrlen);
    if (!*listener)
        return -errno;
    evconnlistener_set_error_cb(*listener, on_accept_error);
    getsockname(evconnlistener_get_fd(*listener), (void *)&bound, &(socklen_t){sizeof(bound)});
    *port = ntohs(bound.sin6_port);
    return 0;
}
