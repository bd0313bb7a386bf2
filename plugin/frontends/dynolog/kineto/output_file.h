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
     * Set if the requester is not the trainer's user; otherwise empty. `path` must then be new and
     * lie under this folder, with no link on the way and no folder that a third user could replace.
     */
    char confined_to[1024];
    bool is_written_in_place; /* rather than as PATH.tmp */

    int result; /* of kineto_output_check() */
    error_text error;
    bool is_inaccessible; /* the monitor may not look at the trainer's files */
    bool is_reserved;     /* we made an empty file, so that nobody can put a link in its place */
    bool shares_our_root;
    int64_t changed_ns; /* from kineto_output_stat(); 0 if it is missing, empty or another user's */
};

static inline tenant_id kineto_output_tenant(const struct kineto_output *file)
{
    return tenant_of(file->uid, &file->container);
}

void kineto_output_init(struct kineto_output *file, const struct proc_ancestry *process,
                        const struct kineto_options *options);
/* Run these only as background tasks: they may block, and the thread keeps the trainer's rights. */
void kineto_output_check(void *file);
void kineto_output_stat(void *file);

/* Removes the reserved file in the background, if still empty. Kineto must be done with it. */
void kineto_output_release(const struct kineto_output *file, struct event_base *events);
