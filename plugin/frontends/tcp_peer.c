/* Looks up the other end's socket through Linux's sock_diag interface. */
#include "plugin/frontends/tcp_peer.h"

#include "plugin/core/config.h"
#include "plugin/core/containers.h"
#include "plugin/core/proc.h"

#include <ifaddrs.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct endpoint {
    uint8_t family;
    uint16_t port;
    uint32_t address[4], interface;
    bool is_loopback;
};

/* An IPv4 address that is mapped into IPv6 becomes a plain one. */
static struct endpoint endpoint_of(const void *address)
{
    const struct sockaddr_in *four = address;
    const struct sockaddr_in6 *six = address;
    struct endpoint end = {.family = AF_INET, .port = four->sin_port};

    if (four->sin_family == AF_INET) {
        end.address[0] = four->sin_addr.s_addr;
    } else if (IN6_IS_ADDR_V4MAPPED(&six->sin6_addr)) {
        end.address[0] = six->sin6_addr.s6_addr32[3];
    } else {
        end.family = AF_INET6;
        end.interface = six->sin6_scope_id;
        memcpy(end.address, &six->sin6_addr, sizeof(end.address));
    }
    end.is_loopback = end.family == AF_INET ? ntohl(end.address[0]) >> 24 == IN_LOOPBACKNET
                                            : IN6_IS_ADDR_LOOPBACK(&six->sin6_addr);
    return end;
}

bool tcp_address_is_loopback(const void *address)
{
    return endpoint_of(address).is_loopback;
}

static bool find_socket(const struct endpoint *theirs, const struct endpoint *ours,
                        struct inet_diag_msg *found)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        {.nlmsg_len = sizeof(request),
         .nlmsg_type = SOCK_DIAG_BY_FAMILY,
         .nlmsg_flags = NLM_F_REQUEST},
        {.sdiag_family = theirs->family,
         .sdiag_protocol = IPPROTO_TCP,
         .idiag_states = ~0U,
         .id = {.idiag_sport = theirs->port,
                .idiag_dport = ours->port,
                .idiag_if = theirs->interface,
                .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}},
    };
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } reply = {0};
    int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);

    if (fd < 0)
        return false;
    memcpy(request.body.id.idiag_src, theirs->address, sizeof(theirs->address));
    memcpy(request.body.id.idiag_dst, ours->address, sizeof(ours->address));
    bool has_reply = send(fd, &request, sizeof(request), 0) > 0 &&
                     recv(fd, &reply, sizeof(reply), 0) == (ssize_t)sizeof(reply);
    close(fd);
    *found = reply.body;
    /* If there is no such connection, Linux returns the port's listening socket, so check dport. */
    return has_reply && reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
           reply.body.id.idiag_dport == ours->port;
}

/* Whether the address is one of this host's. Also true if the host's addresses cannot be listed. */
static bool is_of_this_host(const struct endpoint *end)
{
    struct ifaddrs *addresses;
    bool is_found = false;

    if (end->is_loopback || getifaddrs(&addresses))
        return true;
    for (const struct ifaddrs *each = addresses; each && !is_found; each = each->ifa_next)
        if (each->ifa_addr && each->ifa_addr->sa_family == end->family)
            is_found =
                !memcmp(endpoint_of(each->ifa_addr).address, end->address, sizeof(end->address));
    freeifaddrs(addresses);
    return is_found;
}

int tcp_peer_identify(int fd, struct tcp_peer *peer)
{
    struct sockaddr_in6 local = {0}, remote = {0}; /* an IPv4 address fits too */
    struct inet_diag_msg found;

    if (getsockname(fd, (struct sockaddr *)&local, &(socklen_t){sizeof(local)}) ||
        getpeername(fd, (struct sockaddr *)&remote, &(socklen_t){sizeof(remote)}))
        return -ENOTCONN;
    struct endpoint ours = endpoint_of(&local);
    struct endpoint theirs = endpoint_of(&remote);
    /* A missing socket does not prove that the peer is remote: a local peer can choose its address,
     * and can hide from the look-up by binding to a network device. */
    if (!find_socket(&theirs, &ours, &found))
        return ours.is_loopback || is_of_this_host(&theirs) ? -ENOENT : -EREMOTE;
    /* A socket that has been closed has no inode, and reads as root's. */
    if (!found.idiag_inode)
        return -ENOTCONN;
    *peer = (struct tcp_peer){.peer = {.uid = found.idiag_uid, .gid = NO_GROUP},
                              .inode = found.idiag_inode};
    return 0;
}

void tcp_peer_find_process(void *tcp_peer)
{
    struct tcp_peer *wanted = tcp_peer;
    struct buffer pids = {0};
    char link[32];
    uid_t uid;
    gid_t gid;

    snprintf(link, sizeof(link), "socket:[%u]", wanted->inode);
    proc_list(0, &pids);
    /* Search from the highest pid, as a client has usually just started. Skip the monitor itself,
     * which may hold the socket because a client passed it the descriptor. */
    for (size_t i = BUFFER_COUNT(&pids, pid_t); i-- && !wanted->peer.pid;) {
        pid_t pid = ((const pid_t *)pids.data)[i];

        if (pid != getpid() && proc_is_dumpable_by(pid, wanted->peer.uid) &&
            proc_has_descriptor(pid, link) && proc_ids(pid, &uid, &gid) && uid == wanted->peer.uid)
            wanted->peer = (struct peer){.pid = pid, .uid = uid, .gid = gid};
    }
    buffer_free(&pids);
    wanted->is_on_host = !wanted->peer.pid && !containers_may_share_our_network();
}
