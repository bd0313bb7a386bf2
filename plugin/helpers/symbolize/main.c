/*
 * `symbolize UID GID` resolves addresses to symbols for the monitor on its standard input. It is a
 * separate program so that users' ELF files are parsed with their rights, and never with root's.
 */
#include "plugin/core/helper.h"
#include "plugin/sources/symbolizer_messages.h"
#include "proto/util/table.h"
#include "proto/util/text.h"

#include <elfutils/libdwfl.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_PROCESSES 32

char *__cxa_demangle(const char *name, char *buffer, size_t *size, int *status);

struct process {
    struct entry entry;
    Dwfl *modules;
};

/* The root directory of the process being asked about, since its paths may be a container's. */
static int root_fd = -1;

static int open_module(Dwfl_Module *module, void **data, const char *name, Dwarf_Addr base,
                       char **path, Elf **elf)
{
    int fd = name[0] == '/' ? openat(root_fd, name + 1, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
    struct stat status;

    if (fd >= 0 && (fstat(fd, &status) || !S_ISREG(status.st_mode))) {
        close(fd);
        return -1;
    }
    return fd;
}

static Dwfl *modules_of(struct table *processes, pid_t pid, FILE *maps)
{
    static const Dwfl_Callbacks callbacks = {.find_elf = open_module,
                                             .find_debuginfo = dwfl_build_id_find_debuginfo};
    struct process *process = table_find(processes, &pid, sizeof(pid));

    if (!process && table_count(processes) >= MAX_PROCESSES) {
        dwfl_end(((struct process *)table_oldest(processes))->modules);
        table_remove(processes, table_oldest(processes));
    }
    process = table_get(processes, &pid, sizeof(pid), sizeof(*process), SIZE_MAX);
    if (process && !process->modules)
        process->modules = dwfl_begin(&callbacks);
    if (!process || !process->modules || !maps)
        return NULL;
    /* Modules that are still mapped keep the symbols that have been read. */
    dwfl_report_begin(process->modules);
    dwfl_linux_proc_maps_report(process->modules, maps);
    dwfl_report_end(process->modules, NULL, NULL);
    return process->modules;
}

static void name_address(Dwfl *modules, uint64_t address, char out[SYMBOL_BYTES])
{
    Dwfl_Module *module = modules ? dwfl_addrmodule(modules, address) : NULL;
    Dwarf_Addr start, end;
    GElf_Off offset;
    GElf_Sym symbol;

    *out = '\0';
    const char *file =
        module ? dwfl_module_info(module, NULL, &start, &end, NULL, NULL, NULL, NULL) : NULL;
    if (!file || address < start || address >= end)
        return;
    const char *name = dwfl_module_addrinfo(module, address, &offset, &symbol, NULL, NULL, NULL);
    /* In a stripped file, the nearest symbol before an address is some other function's. */
    if (!name || offset >= symbol.st_size) {
        snprintf(out, SYMBOL_BYTES, "%.120s+0x%" PRIx64, basename(file), address - start);
        return;
    }
    char *readable = strncmp(name, "_Z", 2) ? NULL : __cxa_demangle(name, NULL, NULL, NULL);
    name = readable ? readable : name;
    snprintf(out, SYMBOL_BYTES, "%.*s", (int)strcspn(name, "@"), name);
    free(readable);
}

/* Fails once the monitor has hung up. */
static int answer_one(struct table *processes)
{
    union symbolizer_descriptors control;
    struct symbolizer_request question;
    struct msghdr message = {
        .msg_iov = &(struct iovec){&question, sizeof(question)},
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof(control),
    };
    char names[SYMBOLIZER_FRAMES * SYMBOL_BYTES], *at = names;
    int fds[2];

    if (recvmsg(STDIN_FILENO, &message, 0) != sizeof(question))
        return -EPIPE;
    if (!CMSG_FIRSTHDR(&message) || message.msg_flags & MSG_CTRUNC)
        return -EPROTO;
    memcpy(fds, CMSG_DATA(&control.header), sizeof(fds));
    FILE *maps = fdopen(fds[0], "r");
    root_fd = fds[1];
    Dwfl *modules = modules_of(processes, question.pid, maps);
    for (size_t i = 0; i < MIN(question.count, SYMBOLIZER_FRAMES); i++) {
        name_address(modules, question.addresses[i], at);
        at += strlen(at) + 1;
    }
    if (maps)
        fclose(maps);
    close(root_fd);
    return send(STDIN_FILENO, names, (size_t)(at - names), MSG_NOSIGNAL) > 0 ? 0 : -EPIPE;
}

int main(int argc, char **argv)
{
    struct table processes = {0};
    uint64_t uid, gid;

    if (argc != 3 || !text_to_number(argv[1], UINT32_MAX - 1, &uid) ||
        !text_to_number(argv[2], UINT32_MAX - 1, &gid))
        return 2;
    if (helper_drop_privileges((uid_t)uid, (gid_t)gid, NULL, 0))
        return 2;
    while (!answer_one(&processes))
        continue;
    /* Exit without freeing what libdw has mapped, since Linux unmaps it faster. */
    _exit(0);
}
