/* Who may see what. */
#include "plugin/core/proc.h"
#include "plugin/service/service.h"

struct viewer viewer_of(const struct service *service, const struct peer *peer)
{
    gid_t group = service->registry->config->group;
    /* The pid speaks for the peer only while it is still that user's. */
    bool is_there = peer->uid && peer->pid > 0 && proc_belongs_to(peer->pid, peer->uid);
    bool sees_all = !peer->uid || peer_is_remote(peer) ||
                    (group != NO_GROUP &&
                     (peer->gid == group || (is_there && proc_is_in_group(peer->pid, group))));

    return (struct viewer){
        .uid = peer->uid,
        .sees_all = sees_all,
        .sees_foreign_names = sees_all || (is_there && !proc_hides_others_from(peer->pid)),
    };
}
