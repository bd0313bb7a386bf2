/* Runs the helpers of lib/rankscope, which access a user's files with that user's rights. */
#pragma once

#include "proto/util/buffer.h"

#include <sys/types.h>

/*
 * Starts the helper `name` with two numbers as its arguments. Its standard input is the other end
 * of `*socket`, a socket of `type`, and it inherits nothing else. On failure `*pid` is 0 and
 * `*socket` is -1.
 */
int helper_start(const char *name, unsigned first, unsigned second, int type, pid_t *pid,
                 int *socket);
/* Kills a helper and adds it to `killed`, an array of pid_t, unless it has already exited. */
void helper_kill(pid_t pid, struct buffer *killed);
/* Reaps for up to about `timeout_ms`. A helper stuck on a dead file system stays in `killed`. */
void helpers_reap(struct buffer *killed, int timeout_ms);

/* The helper itself calls this to drop privileges. It keeps no capability, even as root. */
int helper_drop_privileges(uid_t uid, gid_t gid, const gid_t *groups, size_t group_count);
