/* Reads a process's ancestors, environment and command line. The last two are untrusted. */
#include "plugin/frontends/dynolog/proc_ancestry.h"

#include "ipc/ring/ring.h"
#include "plugin/core/proc.h"

#include <stdlib.h>
#include <string.h>

#define MAX_ENVIRONMENT_BYTES MIB

static bool is_launcher(const char *program)
{
    static const char *const names[] = {
        "torchrun",   "torch.distributed.run",      "torch.distributed.launch",
        "accelerate", "accelerate.commands.launch", "accelerate-launch",
        "deepspeed",  "deepspeed.launcher.launch",  "deepspeed.launcher.runner",
    };

    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (!strcmp(basename(program), names[i]))
            return true;
    return false;
}

/* The script or module is the interpreter's first argument that is no option. */
static void read_command(struct proc_ancestry *ancestry, char *text)
{
    const char *end = text + proc_read(ancestry->pid, 0, "cmdline", text, 16 * KIB);
    const char *program = text + strlen(text) + 1;

    while (program < end && *program == '-')
        program += strlen(program) + 1;
    if (program >= end)
        program = text;
    ancestry->runs_launcher = is_launcher(program);
    ancestry->runs_compiler = strstr(program, "_inductor/compile_worker");
}

size_t proc_ancestry_list(pid_t pid, pid_t *pids, size_t max)
{
    size_t count = 0;

    while (pid > 0 && count < max) {
        pids[count++] = pid;
        pid = proc_parent(pid);
    }
    return count;
}

void proc_ancestry_read(void *data)
{
    struct proc_ancestry *ancestry = data;
    char *text = malloc(MAX_ENVIRONMENT_BYTES);
    pid_t pids[PROC_ANCESTRY_DEPTH];
    size_t count = proc_ancestry_list(ancestry->pid, pids, COUNT_OF(pids));
    struct proc_stat stat;

    for (size_t i = 0; i < count && proc_stat(pids[i], pids[i], &stat); i++) {
        ancestry->pids[i] = pids[i];
        ancestry->own_pids[i] = proc_own_thread_id(pids[i], 0) ?: pids[i];
    }
    if (!text)
        return;
    size_t size = proc_read(ancestry->pid, 0, "environ", text, MAX_ENVIRONMENT_BYTES);
    identity_resolve_of(&ancestry->identity, NULL, ancestry->pid, text, size);
    ancestry->has_environment = size;
    read_command(ancestry, text);
    ancestry->has_agent = proc_has_descriptor(ancestry->pid, "/memfd:" RING_MEMFD_NAME);
    free(text);
}
