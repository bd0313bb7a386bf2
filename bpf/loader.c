/* Feature detection, loading and attaching. */
#include "bpf/loader.h"

#include "bpf/shared.h"

#include <bpf/bpf.h>
#include <bpf/btf.h>
#include <bpf/libbpf.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The kernel gives the first PID namespace this inode. */
#define HOST_PID_NAMESPACE 0xeffffffcU
#define REQUIRED_HOOKS 2

__asm__(".pushsection .rodata\n.balign 8\nprobes_object:\n.incbin \"" PROBES_OBJECT "\"\n"
        "probes_object_end:\n.popsection");
extern const char probes_object[] __attribute__((visibility("hidden")));
extern const char probes_object_end[] __attribute__((visibility("hidden")));

/* Ends come before their begins, so that no span is opened that nothing would close. */
static const struct {
    const char *name;
    enum hook_class group;
    const char *programs[4];
} hook_table[HOOK_COUNT] = {
    {"processes", HOOKS_CORE, {"rs_exit", "rs_exec", "rs_fork"}},
    {"off-CPU", HOOKS_CORE, {"rs_migrate", "rs_wakeup", "rs_waking", "rs_switch"}},
    {"hard interrupts", HOOKS_CORE, {"rs_irq_exit", "rs_irq_entry"}},
    {"soft interrupts", HOOKS_CORE, {"rs_soft_exit", "rs_soft_entry"}},
    {"timer interrupts", HOOKS_CORE, {"rs_timer_exit", "rs_timer_entry"}},
    {"page faults and swap",
     HOOKS_MEMORY,
     {"rs_minor_end", "rs_major_end", "rs_major_end_rb", "rs_fault_begin"}},
    {"compaction", HOOKS_MEMORY, {"rs_compact_end", "rs_compact_begin"}},
    {"direct reclaim", HOOKS_MEMORY, {"rs_reclaim_end", "rs_reclaim_begin"}},
    {"cgroup reclaim", HOOKS_MEMORY, {"rs_memcg_end", "rs_memcg_begin"}},
};

/* libbpf has one printer for the whole process, so we borrow it only while we call libbpf. */
static pthread_mutex_t printer_lock = PTHREAD_MUTEX_INITIALIZER; /* guards `printer` */
static struct {
    void (*log)(void *context, const char *line);
    void *context;
    libbpf_print_fn_t before;
} printer;

PRINTF_LIKE(2, 0)
static int print_for_libbpf(enum libbpf_print_level level, const char *format, va_list arguments)
{
    char *text, *rest, *line;

    if (level != LIBBPF_WARN || !printer.log || vasprintf(&text, format, arguments) < 0)
        return 0;
    for (rest = text; (line = strsep(&rest, "\n"));)
        if (*line)
            printer.log(printer.context, line);
    free(text);
    return 0;
}

static void borrow_printer(void (*log)(void *context, const char *line), void *context)
{
    pthread_mutex_lock(&printer_lock);
    printer.log = log;
    printer.context = context;
    printer.before = libbpf_set_print(print_for_libbpf);
}

static void return_printer(void)
{
    libbpf_set_print(printer.before);
    pthread_mutex_unlock(&printer_lock);
}

static struct bpf_program *program_of(const struct loader *loader, size_t hook, size_t index)
{
    const char *name =
        index < COUNT_OF(hook_table[0].programs) ? hook_table[hook].programs[index] : NULL;

    return name ? bpf_object__find_program_by_name(loader->object, name) : NULL;
}

static void choose_programs(struct loader *loader, const struct btf *kernel)
{
    bool has_find_vma = btf__find_by_name_kind(kernel, "bpf_find_vma", BTF_KIND_FUNC) > 0;
    struct bpf_program *program;

    for (size_t i = 0; i < HOOK_COUNT; i++) {
        struct hook *hook = &loader->hooks[i];

        *hook = (struct hook){.name = hook_table[i].name, .works = true};
        for (size_t p = 0; (program = program_of(loader, i, p)); p++) {
            const char *tracepoint = strchr(bpf_program__section_name(program), '/');
            char type[64];

            snprintf(type, sizeof(type), "btf_trace_%s", tracepoint ? tracepoint + 1 : "");
            if (tracepoint && btf__find_by_name_kind(kernel, type, BTF_KIND_TYPEDEF) < 0) {
                hook->works = false;
                snprintf(hook->reason, sizeof(hook->reason), "this kernel has no tracepoint %s",
                         tracepoint + 1);
            }
        }
        for (size_t p = 0; (program = program_of(loader, i, p)); p++)
            bpf_program__set_autoload(program, hook->works);
#ifndef __x86_64__
        /* Elsewhere the timer is an ordinary hard interrupt, so nothing is missing. */
        hook->works |= !strcmp(hook->name, "timer interrupts");
#endif
    }
    program = bpf_object__find_program_by_name(loader->object,
                                               has_find_vma ? "rs_major_end_rb" : "rs_major_end");
    bpf_program__set_autoload(program, false);
}

static void size_maps(struct loader *loader, size_t ring_bytes)
{
    struct bpf_map *map = NULL;

    while ((map = bpf_object__next_map(loader->object, map))) {
        if (bpf_map__type(map) == BPF_MAP_TYPE_RINGBUF)
            bpf_map__set_max_entries(map, (__u32)ring_bytes);
        else if (!strcmp(bpf_map__name(map), "history_map"))
            bpf_map__set_max_entries(map, (__u32)libbpf_num_possible_cpus());
    }
}

static int load(struct loader *loader, size_t ring_bytes, error_text *error)
{
    LIBBPF_OPTS(bpf_object_open_opts, options, .object_name = "rankscope");
    int result = bpf_map_create(BPF_MAP_TYPE_RINGBUF, NULL, 0, 0, (__u32)getpagesize(), NULL);
    struct btf *kernel;

    if (result >= 0) {
        close(result);
        kernel = btf__load_vmlinux_btf();
        if (!kernel)
            return fail(error, -ENOTSUP, "this kernel has no BTF; it needs CONFIG_DEBUG_INFO_BTF");
        loader->object = bpf_object__open_mem(
            probes_object, (size_t)(probes_object_end - probes_object), &options);
        if (loader->object) {
            choose_programs(loader, kernel);
            size_maps(loader, ring_bytes);
        }
        btf__free(kernel);
        result = loader->object ? bpf_object__load(loader->object) : -ENOMEM;
    }
    if (result == -EPERM || result == -ENOSYS)
        return fail(error, result,
                    "no right to use BPF; run as root, or with CAP_BPF and CAP_PERFMON");
    if (result)
        return fail(error, result,
                    "this kernel refused the probes (%s); they need Linux 5.10, and "
                    "`rankscope serve --log-level debug` shows more",
                    strerror(-result));
    return 0;
}

static int keep_link(struct buffer *links, struct bpf_link *link)
{
    if (!link)
        return -errno;
    if (buffer_append(links, &link, sizeof(void *)))
        return 0;
    bpf_link__destroy(link);
    return -ENOMEM;
}

/* One counter fires as a fault begins, and one of two others as it ends. */
static int attach_to_faults(struct buffer *links, const struct bpf_program *program)
{
    const char *name = bpf_program__name(program);
    struct perf_event_attr counter = {
        .type = PERF_TYPE_SOFTWARE,
        .size = sizeof(counter),
        .config = strstr(name, "major")   ? PERF_COUNT_SW_PAGE_FAULTS_MAJ
                  : strstr(name, "minor") ? PERF_COUNT_SW_PAGE_FAULTS_MIN
                                          : PERF_COUNT_SW_PAGE_FAULTS,
        .sample_period = 1,
        .sample_type = PERF_SAMPLE_ADDR,
        .disabled = 1,
    };
    int result = 0;

    for (int cpu = 0; !result && cpu < libbpf_num_possible_cpus(); cpu++) {
        int fd = (int)syscall(SYS_perf_event_open, &counter, -1, cpu, -1, PERF_FLAG_FD_CLOEXEC);
        struct bpf_link *link;

        if (fd < 0) {
            result = errno == ENODEV ? 0 : -errno; /* the CPU is offline */
            continue;
        }
        link = bpf_program__attach_perf_event(program, fd);
        result = keep_link(links, link);
        if (!link)
            close(fd);
    }
    return result;
}

static void detach(struct buffer *links)
{
    for (size_t i = BUFFER_COUNT(links, void *); i-- > 0;)
        bpf_link__destroy(((struct bpf_link **)links->data)[i]);
    buffer_free(links);
}

static void attach(struct loader *loader, size_t index)
{
    struct hook *hook = &loader->hooks[index];
    struct buffer *links = &loader->links[index];
    struct bpf_program *program;
    int result = 0;

    for (size_t p = 0; !result && (program = program_of(loader, index, p)); p++) {
        if (!bpf_program__autoload(program))
            continue;
        result = bpf_program__type(program) == BPF_PROG_TYPE_PERF_EVENT
                     ? attach_to_faults(links, program)
                     : keep_link(links, bpf_program__attach(program));
    }
    if (result) {
        detach(links);
        hook->works = false;
        snprintf(hook->reason, sizeof(hook->reason), "the kernel refused the hook: %s",
                 strerror(-result));
    }
}

void loader_set_attached(struct loader *loader, enum hook_class group, bool attached)
{
    if (loader->attached[group] == attached)
        return;
    loader->attached[group] = attached;
    borrow_printer(NULL, NULL);
    for (size_t i = 0; i < HOOK_COUNT; i++) {
        if (hook_table[i].group != group || !loader->hooks[i].works)
            continue;
        if (attached)
            attach(loader, i);
        else
            detach(&loader->links[i]);
    }
    return_printer();
}

int loader_open(struct loader *loader, size_t ring_bytes,
                void (*log)(void *context, const char *line), void *context, error_text *error)
{
    struct stat own;
    int result;

    *loader = (struct loader){0};
    /* The probes see the host's pids, so a pid from another namespace would be a stranger's. */
    if (!stat("/proc/self/ns/pid", &own) && own.st_ino != HOST_PID_NAMESPACE)
        return fail(
            error, -ENOTSUP,
            "the monitor is not in the host's PID namespace; run it there (hostPID, --pid=host)");
    borrow_printer(log, context);
    result = load(loader, ring_bytes, error);
    return_printer();
    /* Try each hook now, so that what is missing is known before a trainer comes. */
    for (enum hook_class group = HOOKS_CORE; !result && group <= HOOKS_MEMORY; group++) {
        loader_set_attached(loader, group, true);
        loader_set_attached(loader, group, false);
    }
    for (size_t i = 0; !result && i < REQUIRED_HOOKS; i++)
        if (!loader->hooks[i].works)
            result =
                fail(error, -ENOTSUP, "%s: %s", loader->hooks[i].name, loader->hooks[i].reason);
    if (result)
        loader_close(loader);
    return result;
}

void loader_close(struct loader *loader)
{
    for (size_t i = 0; i < HOOK_COUNT; i++)
        detach(&loader->links[i]);
    bpf_object__close(loader->object);
    loader->object = NULL;
}

int loader_map_fd(const struct loader *loader, const char *name)
{
    return bpf_object__find_map_fd_by_name(loader->object, name);
}

int loader_program_fd(const struct loader *loader, const char *name)
{
    return bpf_program__fd(bpf_object__find_program_by_name(loader->object, name));
}
