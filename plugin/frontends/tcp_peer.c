/* Asks sock_diag for the other end's socket. */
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

struct end {
    uint8_t family;
    uint16_t port;
    uint32_t address[4], interface;
    bool is_loopback;
};

static bool read_end(int fd, bool is_ours, struct end *end)
{
    union {
        struct sockaddr any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    } name = {.six = {0}};
    socklen_t size = sizeof(name);

    if (is_ours ? getsockname(fd, &name.any, &size) : getpeername(fd, &name.any, &size))
        return false;
    *end = (struct end){.family = AF_INET, .port = name.four.sin_port};
    if (name.any.sa_family == AF_INET) {
        end->address[0] = name.four.sin_addr.s_addr;
    } else if (IN6_IS_ADDR_V4MAPPED(&name.six.sin6_addr)) {
        end->address[0] = name.six.sin6_addr.s6_addr32[3];
    } else {
        end->family = AF_INET6;
        end->interface = name.six.sin6_scope_id;
        memcpy(end->address, &name.six.sin6_addr, sizeof(end->address));
    }
    end->is_loopback = end->family == AF_INET ? ntohl(end->address[0]) >> 24 == IN_LOOPBACKNET
                                              : IN6_IS_ADDR_LOOPBACK(&name.six.sin6_addr);
    return true;
}

static bool look_up(const struct end *theirs, const struct end *ours, struct inet_diag_msg *found)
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
    bool has_reply;

    if (fd < 0)
        return false;
    memcpy(request.body.id.idiag_src, theirs->address, sizeof(theirs->address));
    memcpy(request.body.id.idiag_dst, ours->address, sizeof(ours->address));
    has_reply = send(fd, &request, sizeof(request), 0) > 0 &&
                recv(fd, &reply, sizeof(reply), 0) == (ssize_t)sizeof(reply);
    close(fd);
    *found = reply.body;
    /* Without such a connection, the kernel gives whoever listens on that port. */
    return has_reply && reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
           reply.body.id.idiag_dport == ours->port;
}

/* Also if that cannot be told. */
static bool is_of_this_host(const struct end *end)
{
    struct ifaddrs *addresses;
    bool is_found = false;

    if (end->is_loopback || getifaddrs(&addresses))
        return true;
    for (const struct ifaddrs *each = addresses; each && !is_found; each = each->ifa_next) {
        const void *name = each->ifa_addr;

        if (!name || each->ifa_addr->sa_family != end->family)
            continue;
        is_found = end->family == AF_INET
                       ? ((const struct sockaddr_in *)name)->sin_addr.s_addr == end->address[0]
                       : !memcmp(&((const struct sockaddr_in6 *)name)->sin6_addr, end->address,
                                 sizeof(end->address));
    }
    freeifaddrs(addresses);
    return is_found;
}

int tcp_peer_identify(int fd, struct tcp_peer *peer)
{
    struct inet_diag_msg found;
    struct end ours, theirs;

    if (!read_end(fd, true, &ours) || !read_end(fd, false, &theirs))
        return -ENOTCONN;
    /* A local caller can choose its address, and hide from the look-up by binding to a device. */
    if (!look_up(&theirs, &ours, &found))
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
    /* A client has most often just started. The monitor may hold a socket that was sent to it. */
    for (size_t i = BUFFER_COUNT(&pids, pid_t); i-- && !wanted->peer.pid;) {
        pid_t pid = ((const pid_t *)pids.data)[i];

        if (pid != getpid() && proc_is_dumpable_by(pid, wanted->peer.uid) &&
            proc_has_descriptor(pid, link) && proc_ids(pid, &uid, &gid) && uid == wanted->peer.uid)
            wanted->peer = (struct peer){.pid = pid, .uid = uid, .gid = gid};
    }
    buffer_free(&pids);
    wanted->is_on_host = !wanted->peer.pid && !containers_may_share_our_network();
}
