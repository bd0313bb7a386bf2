/* Detects the kernel's features, loads the programs that suit it, and attaches them. */
#include "bpf/probes_private.h"

#include <bpf/bpf.h>
#include <bpf/btf.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* The kernel gives the first PID namespace this inode. */
#define HOST_PID_NAMESPACE 0xeffffffcU
#define REQUIRED_HOOKS 2 /* the first rows of `hook_table`; loading fails without them */

/* libbpf has one printer for the whole process, so we borrow it only while we call libbpf. */
static pthread_mutex_t printer_lock = PTHREAD_MUTEX_INITIALIZER; /* guards the two below */
static const struct probes_options *printer_options;
static libbpf_print_fn_t printer_before;

PRINTF_LIKE(2, 0)
static int print_for_libbpf(enum libbpf_print_level level, const char *format, va_list arguments)
{
    char *text, *rest, *line;

    if (level != LIBBPF_WARN || !printer_options->log || vasprintf(&text, format, arguments) < 0)
        return 0;
    for (rest = text; (line = strsep(&rest, "\n"));)
        if (*line)
            printer_options->log(printer_options->log_context, line);
    free(text);
    return 0;
}

static void borrow_printer(const struct probes_options *options)
{
    pthread_mutex_lock(&printer_lock);
    printer_options = options;
    printer_before = libbpf_set_print(print_for_libbpf);
}

static void return_printer(void)
{
    libbpf_set_print(printer_before);
    pthread_mutex_unlock(&printer_lock);
}

/* Loads a hook's programs only if the kernel has all their tracepoints. */
static void check_tracepoints(struct hook *hook, struct bpf_program *const *programs,
                              const struct btf *kernel)
{
    for (size_t i = 0; programs[i]; i++) {
        const char *slash = strchr(bpf_program__section_name(programs[i]), '/');
        char type[64];

        if (!slash)
            continue;
        snprintf(type, sizeof(type), "btf_trace_%s", slash + 1);
        if (btf__find_by_name_kind(kernel, type, BTF_KIND_TYPEDEF) < 0) {
            hook->works = false;
            snprintf(hook->reason, sizeof(hook->reason), "this kernel has no tracepoint %s",
                     slash + 1);
        }
    }
    for (size_t i = 0; programs[i]; i++)
        bpf_program__set_autoload(programs[i], hook->works);
}

static void choose_programs(struct probes *probes, const struct btf *kernel)
{
    bool has_find_vma = btf__find_by_name_kind(kernel, "bpf_find_vma", BTF_KIND_FUNC) > 0;
    const __auto_type p = &probes->skeleton->progs;
    /* Each end program attaches before its begin program, so every opened span gets closed. */
    const struct hook_programs table[HOOK_COUNT] = {
        {"processes", HOOKS_CORE, {p->rs_exit, p->rs_exec, p->rs_fork}},
        {"off-CPU", HOOKS_CORE, {p->rs_migrate, p->rs_wakeup, p->rs_waking, p->rs_switch}},
        {"hard interrupts", HOOKS_CORE, {p->rs_irq_exit, p->rs_irq_entry}},
        {"soft interrupts", HOOKS_CORE, {p->rs_soft_exit, p->rs_soft_entry}},
        {"timer interrupts", HOOKS_CORE, {p->rs_timer_exit, p->rs_timer_entry}},
        {"page faults and swap",
         HOOKS_MEMORY,
         {p->rs_minor_end, p->rs_major_end, p->rs_major_end_rb, p->rs_fault_begin}},
        {"compaction", HOOKS_MEMORY, {p->rs_compact_end, p->rs_compact_begin}},
        {"direct reclaim", HOOKS_MEMORY, {p->rs_reclaim_end, p->rs_reclaim_begin}},
        {"cgroup reclaim", HOOKS_MEMORY, {p->rs_memcg_end, p->rs_memcg_begin}},
    };

    memcpy(probes->hook_table, table, sizeof(table));
    for (size_t i = 0; i < HOOK_COUNT; i++) {
        probes->hooks[i] = (struct hook){.name = table[i].name, .works = true};
        check_tracepoints(&probes->hooks[i], table[i].programs, kernel);
#ifndef __x86_64__
        /* Elsewhere the timer is an ordinary hard interrupt, so nothing is missing. */
        probes->hooks[i].works |= table[i].programs[0] == p->rs_timer_exit;
#endif
    }
    bpf_program__set_autoload(has_find_vma ? p->rs_major_end_rb : p->rs_major_end, false);
}

static int load_skeleton(struct probes *probes, const struct btf *kernel)
{
    struct bpf_map *map = NULL;

    probes->skeleton = rankscope_bpf__open();
    if (!probes->skeleton)
        return -ENOMEM;
    choose_programs(probes, kernel);
    while ((map = bpf_object__next_map(probes->skeleton->obj, map)))
        if (bpf_map__type(map) == BPF_MAP_TYPE_RINGBUF)
            bpf_map__set_max_entries(map, (__u32)probes->options.ring_bytes);
    bpf_map__set_max_entries(probes->skeleton->maps.history_map, (__u32)libbpf_num_possible_cpus());
    return rankscope_bpf__load(probes->skeleton);
}

static int load(struct probes *probes, error_text *error)
{
    int result = bpf_map_create(BPF_MAP_TYPE_RINGBUF, NULL, 0, 0, (__u32)getpagesize(), NULL);

    if (result >= 0) {
        struct btf *kernel = btf__load_vmlinux_btf();

        close(result);
        if (!kernel)
            return fail(error, -ENOTSUP, "this kernel has no BTF; it needs CONFIG_DEBUG_INFO_BTF");
        result = load_skeleton(probes, kernel);
        btf__free(kernel);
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

static int attach_to_counter(const struct probes *probes, struct buffer *links,
                             const struct bpf_program *program)
{
    struct perf_event_attr counter = {
        .type = PERF_TYPE_SOFTWARE,
        .size = sizeof(counter),
        .config = PERF_COUNT_SW_PAGE_FAULTS_MAJ,
        .sample_period = 1,
        .sample_type = PERF_SAMPLE_ADDR,
        .disabled = 1,
    };
    int result = 0;

    /* PAGE_FAULTS fires as a fault begins, and PAGE_FAULTS_MIN or _MAJ as it ends. */
    if (program == probes->skeleton->progs.rs_fault_begin)
        counter.config = PERF_COUNT_SW_PAGE_FAULTS;
    else if (program == probes->skeleton->progs.rs_minor_end)
        counter.config = PERF_COUNT_SW_PAGE_FAULTS_MIN;
    for (int cpu = 0; !result && cpu < libbpf_num_possible_cpus(); cpu++) {
        int fd = (int)syscall(SYS_perf_event_open, &counter, -1, cpu, -1, PERF_FLAG_FD_CLOEXEC);

        if (fd < 0) {
            result = errno == ENODEV ? 0 : -errno; /* the CPU is offline */
            continue;
        }
        struct bpf_link *link = bpf_program__attach_perf_event(program, fd);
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

static void attach(struct probes *probes, size_t index)
{
    struct hook *hook = &probes->hooks[index];
    struct buffer *links = &probes->links[index];
    int result = 0;

    for (struct bpf_program **at = probes->hook_table[index].programs; *at && !result; at++) {
        if (!bpf_program__autoload(*at))
            continue;
        if (bpf_program__type(*at) == BPF_PROG_TYPE_PERF_EVENT)
            result = attach_to_counter(probes, links, *at);
        else
            result = keep_link(links, bpf_program__attach(*at));
    }
    if (result) {
        detach(links);
        hook->works = false;
        snprintf(hook->reason, sizeof(hook->reason), "the kernel refused the hook: %s",
                 strerror(-result));
    }
}

void hooks_set_attached(struct probes *probes, enum hook_class group, bool attached)
{
    static const struct probes_options silent;

    if (probes->attached[group] == attached)
        return;
    probes->attached[group] = attached;
    borrow_printer(&silent);
    for (size_t i = 0; i < HOOK_COUNT; i++) {
        if (probes->hook_table[i].group != group || !probes->hooks[i].works)
            continue;
        if (attached)
            attach(probes, i);
        else
            detach(&probes->links[i]);
    }
    return_printer();
}

int hooks_load(struct probes *probes, error_text *error)
{
    struct stat own;

    /* The probes see the host's pids, which name other processes in any other namespace. */
    if (!stat("/proc/self/ns/pid", &own) && own.st_ino != HOST_PID_NAMESPACE)
        return fail(
            error, -ENOTSUP,
            "the monitor is not in the host's PID namespace; run it there (hostPID, --pid=host)");
    borrow_printer(&probes->options);
    int result = load(probes, error);
    return_printer();
    if (result)
        return result;
    /* Try each hook now, so that what is missing is known before a trainer comes. */
    for (enum hook_class group = 0; group < HOOK_CLASS_COUNT; group++) {
        hooks_set_attached(probes, group, true);
        hooks_set_attached(probes, group, false);
    }
    for (size_t i = 0; i < REQUIRED_HOOKS; i++)
        if (!probes->hooks[i].works)
            return fail(error, -ENOTSUP, "%s: %s", probes->hooks[i].name, probes->hooks[i].reason);
    return 0;
}
