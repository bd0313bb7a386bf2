/* The file that a trainer's Kineto is to write, seen with that trainer's rights and mounts. */
#pragma once

#include "plugin/frontends/dynolog/kineto/config.h"
#include "plugin/frontends/dynolog/proc_ancestry.h"

#include <event2/event.h>

struct kineto_output {
    pid_t pid;
    uid_t uid;
    struct container container;
    char path[PATH_MAX]; /* made absolute by the first check or stat */
    /*
     * For another user's request: `path` must be new, and lie in this folder, reached through no
     * link and no folder that a third user could swap. Empty for the owner's request.
     */
    char confined_to[1024];
    bool is_written_in_place; /* rather than as PATH.tmp */

    int result; /* of kineto_output_check() */
    error_text error;
    bool is_inaccessible; /* to the monitor */
    bool is_reserved;     /* an empty file of the trainer's keeps links from taking the name */
    bool shares_our_root;
    int64_t changed_ns; /* from kineto_output_stat(); 0 if it is missing, empty or another user's */
};

static inline tenant_id kineto_output_tenant(const struct kineto_output *file)
{
    return tenant_of(file->uid, &file->container);
}

void kineto_output_init(struct kineto_output *file, const struct proc_ancestry *process,
                        const struct kineto_options *options);
/* Only for background tasks: they may block, and leave the thread with the trainer's rights. */
void kineto_output_check(void *file);
void kineto_output_stat(void *file);

/* Removes the reservation in the background, if it is still empty. Kineto must be done with it. */
void kineto_output_release(const struct kineto_output *file, struct event_base *events);
