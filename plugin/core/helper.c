/* Starts and ends helpers, without a SIGCHLD handler: another program may host the monitor. */
#include "plugin/core/helper.h"

#include "proto/util/spawn.h"

#include <grp.h>
#include <linux/capability.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

int helper_start(const char *name, unsigned first, unsigned second, int type, pid_t *pid,
                 int *socket)
{
    char path[PATH_MAX], first_text[16], second_text[16];
    int pair[2], result = spawn_find_program(path, name);

    *pid = 0;
    *socket = -1;
    if (result)
        return result;
    if (socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, pair))
        return -errno;
    snprintf(first_text, sizeof(first_text), "%u", first);
    snprintf(second_text, sizeof(second_text), "%u", second);
    result = spawn_program((char *[]){path, first_text, second_text, NULL}, (char *[]){NULL},
                           pair[1], false, pid);
    close(pair[1]);
    if (result)
        close(pair[0]);
    else
        *socket = pair[0];
    return result;
}

void helper_kill(pid_t pid, struct buffer *killed)
{
    /* A host daemon may have reaped it, and then the pid is no longer ours to signal. */
    if (pid && !waitpid(pid, NULL, WNOHANG)) {
        kill(pid, SIGKILL);
        buffer_append(killed, &pid, sizeof(pid));
    }
}

void helpers_reap(struct buffer *killed, int timeout_ms)
{
    pid_t *pids = killed->data;
    size_t count = BUFFER_COUNT(killed, pid_t);

    for (int attempt = 0; count && attempt <= timeout_ms; attempt++) {
        poll(NULL, 0, attempt > 0);
        for (size_t i = count; i-- > 0;)
            if (waitpid(pids[i], NULL, WNOHANG))
                pids[i] = pids[--count];
    }
    killed->size = count * sizeof(pid_t);
    if (!count)
        buffer_free(killed);
}

int helper_drop_privileges(uid_t uid, gid_t gid, const gid_t *groups, size_t group_count)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    bool has_changed =
        !setgroups(group_count, groups) && !setresgid(gid, gid, gid) && !setresuid(uid, uid, uid);

    /* A monitor without privileges cannot change its groups, and need not for its own user. */
    if (!has_changed && uid != geteuid())
        return -EPERM;
    if (syscall(SYS_capset, &header, none) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        return -errno;
    return prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) ? -errno : 0;
}
