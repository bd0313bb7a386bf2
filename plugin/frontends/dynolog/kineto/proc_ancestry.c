/* Reads a process's environment and command line, which may be anything that its user likes. */
#include "plugin/frontends/dynolog/kineto/proc_ancestry.h"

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
static void read_command(struct lineage *lineage, char *text)
{
    const char *end = text + proc_read(lineage->pid, 0, "cmdline", text, 16 * KIB);
    const char *program = text + strlen(text) + 1;

    while (program < end && *program == '-')
        program += strlen(program) + 1;
    if (program >= end)
        program = text;
    lineage->runs_launcher = is_launcher(program);
    lineage->runs_compiler = strstr(program, "_inductor/compile_worker");
}

void lineage_read(void *data)
{
    struct lineage *lineage = data;
    char *text = malloc(MAX_ENVIRONMENT_BYTES);
    struct proc_stat stat;
    pid_t pid = lineage->pid;
    size_t size;

    for (size_t i = 0; i < LINEAGE_DEPTH && pid > 0 && proc_stat(pid, pid, &stat); i++) {
        pid_t own = proc_own_thread_id(pid, 0);

        lineage->pids[i] = pid;
        lineage->own_pids[i] = own ? own : pid;
        pid = stat.parent;
    }
    if (!text)
        return;
    size = proc_read(lineage->pid, 0, "environ", text, MAX_ENVIRONMENT_BYTES);
    identity_resolve_of(&lineage->identity, NULL, lineage->pid, text, size);
    lineage->has_environment = size;
    read_command(lineage, text);
    lineage->has_agent = proc_has_descriptor(lineage->pid, "/memfd:" RING_MEMFD_NAME);
    free(text);
}
