/* Tells a trainer that has just been started from the launchers, shells and helpers around it. */
#include "ipc/agent/agent.h"
#include "ipc/identity.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_COMMAND_BYTES 4096
#define MAX_ENVIRONMENT_BYTES MIB
#define PRELOAD_NAME "librankscope-preload"

/* Programs, and Python modules, that only start others. Each name has a space on both sides. */
static const char launchers[] =
    " torchrun torch.distributed.run torch.distributed.launch accelerate accelerate-launch"
    " accelerate.commands.launch deepspeed deepspeed.launcher.launch deepspeed.launcher.runner"
    " horovodrun msrun paddle.distributed.launch srun slurmstepd mpirun mpiexec mpiexec.hydra"
    " hydra_pmi_proxy orterun orted prterun prted rankscope sh ash bash dash ksh zsh env sudo"
    " nice nohup numactl setsid stdbuf taskset time timeout conda micromamba poetry uv ";

static bool is_launcher(pid_t pid)
{
    char command[MAX_COMMAND_BYTES], word[64];
    const char *end = command + identity_read_proc(pid, "cmdline", command, sizeof(command));
    const char *at = command;

    if (!strncmp(basename(at), "python", strlen("python")))
        do
            at += strlen(at) + 1;
        while (at < end && *at == '-');
    snprintf(word, sizeof(word), " %.60s ", at < end ? basename(at) : "");
    return strstr(launchers, word);
}

/*
 * Whether this process is a helper that a trainer started: its parent is not a launcher, and has
 * the same rank. If this process has no rank, the test is whether the parent has our preload
 * library.
 */
static bool is_helper_of_parent(void)
{
    char *variables = is_launcher(getppid()) ? NULL : malloc(MAX_ENVIRONMENT_BYTES);
    struct identity own, parent;

    if (!variables)
        return false;
    size_t size = identity_read_proc(getppid(), "environ", variables, MAX_ENVIRONMENT_BYTES);
    identity_resolve(&own, NULL);
    identity_resolve_of(&parent, NULL, 0, variables, size);
    bool has_preload = memmem(variables, size, PRELOAD_NAME, strlen(PRELOAD_NAME));
    free(variables);
    if (own.has_environment_rank)
        return parent.has_environment_rank && parent.rank == own.rank;
    return has_preload;
}

bool rankscope_register_if_trainer(void)
{
    int saved = errno;
    bool is_trainer = !is_launcher(getpid()) && !is_helper_of_parent() && agent_is_started();

    errno = saved;
    return is_trainer;
}
