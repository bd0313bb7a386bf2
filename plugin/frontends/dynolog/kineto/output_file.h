/* The file that a trainer's Kineto is to write, seen with that trainer's rights and mounts. */
#pragma once

#include "proto/util/base.h"
#include "proto/util/tenant.h"

#include <event2/event.h>
#include <limits.h>
#include <sys/types.h>

struct kineto_file {
    pid_t pid;
    uid_t uid;
    struct container container;
    char path[PATH_MAX]; /* made absolute by the first look */
    /*
     * For a request that is not the owner's: the folder in which `path` lies, through no link and
     * no folder that another user could swap. `path` must be new. Empty for the owner's.
     */
    char confined_to[1024];
    bool is_written_in_place; /* rather than as PATH.tmp */

    int result;
    error_text error;
    bool is_unseen;   /* the monitor may not look there */
    bool is_reserved; /* an empty file of the trainer's holds the name against links */
    bool shares_our_root;
    int64_t changed_ns; /* of the file; 0 if it is missing, empty or another's */
};

static inline tenant_id kineto_file_tenant(const struct kineto_file *file)
{
    return tenant_of(file->uid, &file->container);
}

/* Each may block, so run it as a background task: it also leaves its thread with the trainer's
 * rights. */
void kineto_file_check(void *file);
void kineto_file_look(void *file);

/* Has a background task remove what was reserved, if that is still empty. Kineto must be done with
 * it. */
void kineto_file_release(const struct kineto_file *file, struct event_base *events);
