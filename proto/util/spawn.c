/* Finds and starts helper programs. It needs only libc, since it also runs inside dynolog. */
#include "proto/util/spawn.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int spawn_find_program(char path[PATH_MAX], const char *name)
{
    static const char anchor;
    Dl_info library;

    if (!dladdr(&anchor, &library))
        return -ENOENT;
    if (!realpath(library.dli_fname, path))
        return -errno;
    char *file = basename(path);
    snprintf(file, PATH_MAX - (size_t)(file - path), "rankscope/%s", name);
    return 0;
}

int spawn_program(char *const argv[], char *const environment[], int stdin_fd, bool is_service,
                  pid_t *pid)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;

    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    if (is_service)
        posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_init(&actions);
    int result = posix_spawn_file_actions_adddup2(&actions, stdin_fd, STDIN_FILENO);
    if (!result)
        result =
            posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    if (!result && !is_service)
        result = posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    if (!result)
        result = posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
    if (!result)
        result = posix_spawn(pid, argv[0], &actions, &attributes, argv, environment);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return -result;
}
