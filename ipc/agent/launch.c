/* Tells a trainer that has just been started from the launchers, shells and helpers around it. */
#include "ipc/agent/state.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_COMMAND_BYTES 4096
#define MAX_ENVIRONMENT_BYTES MIB
#define PRELOAD_NAME "librankscope-preload"

/* Programs, and Python modules, that only start others. Each name stands between spaces. */
static const char launchers[] =
    " torchrun torch.distributed.run torch.distributed.launch accelerate accelerate-launch"
    " accelerate.commands.launch deepspeed deepspeed.launcher.launch deepspeed.launcher.runner"
    " horovodrun msrun paddle.distributed.launch srun slurmstepd mpirun mpiexec mpiexec.hydra"
    " hydra_pmi_proxy orterun orted prterun prted rankscope sh ash bash dash ksh zsh env sudo"
    " nice nohup numactl setsid stdbuf taskset time timeout conda micromamba poetry uv ";

/* `out` holds a NUL after the bytes, whose number is returned. */
static size_t read_of(pid_t pid, const char *name, char *out, size_t size)
{
    char path[64];
    size_t used = 0;
    ssize_t count;
    int fd;

    snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
    fd = open(path, O_RDONLY | O_CLOEXEC);
    while (fd >= 0 && (count = read(fd, out + used, size - 1 - used)) > 0)
        used += (size_t)count;
    if (fd >= 0)
        close(fd);
    out[used] = '\0';
    return used;
}

static bool is_launcher(pid_t pid)
{
    char command[MAX_COMMAND_BYTES], word[64];
    const char *at = command, *end = command + read_of(pid, "cmdline", command, sizeof(command));

    if (!strncmp(basename(at), "python", strlen("python")))
        do
            at += strlen(at) + 1;
        while (at < end && *at == '-');
    snprintf(word, sizeof(word), " %.60s ", at < end ? basename(at) : "");
    return strstr(launchers, word);
}

/* Whether the parent had the same reason to register, so that this is one of its helpers. */
static bool takes_after_parent(void)
{
    char *variables = is_launcher(getppid()) ? NULL : malloc(MAX_ENVIRONMENT_BYTES);
    struct identity own, parent;
    size_t size;
    bool alike;

    if (!variables)
        return false;
    size = read_of(getppid(), "environ", variables, MAX_ENVIRONMENT_BYTES);
    identity_resolve(&own, NULL);
    identity_resolve_in(&parent, NULL, variables, size);
    alike = own.has_environment_rank
                ? parent.has_environment_rank && parent.rank == own.rank
                : memmem(variables, size, PRELOAD_NAME, strlen(PRELOAD_NAME)) != NULL;
    free(variables);
    return alike;
}

bool rankscope_register_if_trainer(void)
{
    int saved = errno;
    bool is_trainer = !is_launcher(getpid()) && !takes_after_parent() && agent_is_started();

    errno = saved;
    return is_trainer;
}
