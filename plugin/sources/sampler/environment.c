/* Reads what `diff` compares of two runs: the script, versions, limits and some variables. */
#include "plugin/sources/sampler/private.h"
#include "proto/util/small_file.h"
#include "proto/util/text.h"

#include <sched.h>
#include <stdio.h>
#include <sys/sysinfo.h>
#include <sys/utsname.h>

#define MAX_ENVIRONMENT_BYTES (256 * KIB)
#define MAX_VALUE_BYTES 256

/* These change a job's speed, and none holds a secret, an address or a path. */
/* clang-format off */
static const char *const variables[] = {
    "OMP_NUM_THREADS", "OMP_PROC_BIND", "OMP_WAIT_POLICY", "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS", "TOKENIZERS_PARALLELISM", "MALLOC_ARENA_MAX",
    "PYTHONDEVMODE", "PYTHONMALLOC", "PYTHONOPTIMIZE", "PYTHONTRACEMALLOC",
    "CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_MODULE_LOADING",
    "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE",
    "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TORCH_DISTRIBUTED_DEBUG", "TORCH_NCCL_BLOCKING_WAIT", "TORCHDYNAMO_DISABLE",
    "TORCH_COMPILE_DISABLE",
    "NCCL_ALGO", "NCCL_PROTO", "NCCL_DEBUG", "NCCL_BUFFSIZE", "NCCL_IB_DISABLE", "NCCL_IB_HCA",
    "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE", "NCCL_NET_GDR_LEVEL",
    "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME",
    "ASCEND_LAUNCH_BLOCKING", "TASK_QUEUE_ENABLE", "HCCL_ALGO", "HCCL_BUFFSIZE",
    "HCCL_DETERMINISTIC", "PYTORCH_NPU_ALLOC_CONF",
};
/* clang-format on */

void emit_fact(const char *name, const char *text, activity_sink sink, void *context)
{
    char value[MAX_VALUE_BYTES];
    int64_t now_ns = monotonic_ns();

    sink(context, &(activity_t){.kind = RANKSCOPE_FACT,
                                .start_ns = now_ns,
                                .end_ns = now_ns,
                                .name = name,
                                .text = text_repair(value, sizeof(value), text)});
}

error_text text_of_python(const struct python *python)
{
    unsigned major = python->version >> 24, minor = python->version >> 16 & 0xff;
    error_text text = {"before 3.9"};

    if (major == 3 && minor < 11)
        error_format(&text, "%u.%u", major, minor);
    else if (major)
        error_format(&text, "%u.%u.%u%s", major, minor, python->version >> 8 & 0xff,
                     python->is_free_threaded ? " free-threaded" : "");
    return text;
}

/* The first argument that is no option of Python's. The later ones may be secrets. */
static const char *find_script(const char *arguments, size_t size)
{
    const char *end = arguments + size;

    for (const char *at = arguments + strlen(arguments) + 1; at < end; at += strlen(at) + 1) {
        if (*at != '-')
            return at;
        if (!at[1] || (at[1] != '-' && !strchr("WX", at[1]) && strchr(at, 'c')))
            return NULL;
        if (!strcmp(at, "-W") || !strcmp(at, "-X"))
            at += strlen(at) + 1;
        if (at >= end)
            break;
    }
    return NULL;
}

static void read_variables(const char *all, size_t size, activity_sink sink, void *context)
{
    for (const char *at = all; at < all + size; at += strlen(at) + 1) {
        size_t length = strcspn(at, "=");

        for (size_t i = 0; at[length] && i < COUNT_OF(variables); i++)
            if (strlen(variables[i]) == length && !memcmp(at, variables[i], length))
                emit_fact(variables[i], at + length + 1, sink, context);
    }
}

static void read_limits(char *table, activity_sink sink, void *context)
{
    static const char *const names[][2] = {{"Max open files", "ulimit -n"},
                                           {"Max locked memory", "ulimit -l"},
                                           {"Max address space", "ulimit -v"}};

    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *line = strstr(table, names[i][0]);
        char soft[32];

        if (line && sscanf(line + strlen(names[i][0]), "%31s", soft) == 1)
            emit_fact(names[i][1], soft, sink, context);
    }
}

/* Each line is "NUMBER:CONTROLLERS:PATH". Version 2 has no controllers there. */
static void read_cgroup(char *lines, activity_sink sink, void *context)
{
    static const char *const files[][2] = {{"", "cpu.max"},
                                           {"", "memory.max"},
                                           {"cpu", "cpu.cfs_quota_us"},
                                           {"cpu,cpuacct", "cpu.cfs_quota_us"},
                                           {"memory", "memory.limit_in_bytes"}};

    for (char *line; (line = strsep(&lines, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");

        for (size_t i = 0; line && i < COUNT_OF(files); i++) {
            char path[PATH_MAX], value[64];

            if (strcmp(controllers, files[i][0]) != 0)
                continue;
            snprintf(path, sizeof(path), "/sys/fs/cgroup/%s%s/%s", controllers, line, files[i][1]);
            if (small_file_read("", path, value, sizeof(value), NULL, NULL) <= 0)
                continue;
            value[strcspn(value, "\n")] = '\0';
            emit_fact(files[i][1], value, sink, context);
        }
    }
}

static void read_machine(pid_t pid, activity_sink sink, void *context)
{
    struct utsname system;
    cpu_set_t cpus;
    char count[16];

    if (!uname(&system))
        emit_fact("linux", system.release, sink, context);
    if (sched_getaffinity(pid, sizeof(cpus), &cpus))
        return;
    snprintf(count, sizeof(count), "%d", CPU_COUNT(&cpus));
    emit_fact(FACT_CPUS, count, sink, context);
    if (CPU_COUNT(&cpus) != 1 || get_nprocs() == 1)
        return;
    int cpu = 0;
    while (!CPU_ISSET(cpu, &cpus))
        cpu++;
    snprintf(count, sizeof(count), "%d", cpu);
    emit_fact(FACT_ONLY_CPU, count, sink, context);
}

void environment_read(const struct target *target, activity_sink sink, void *context)
{
    char *text = malloc(MAX_ENVIRONMENT_BYTES);

    if (!text)
        return;
    emit_fact("python", text_of_python(&target->python).text, sink, context);
    read_machine(target->pid, sink, context);

    size_t size = target_read_file(target, "cmdline", text, MAX_ENVIRONMENT_BYTES);
    /* A process that has set its own title has no arguments left. */
    const char *script = find_script(text, size);
    if (script && *script && target_is_alive(target))
        emit_fact(FACT_SCRIPT, script, sink, context);
    size = target_read_file(target, "environ", text, MAX_ENVIRONMENT_BYTES);
    if (target_is_alive(target))
        read_variables(text, size, sink, context);
    target_read_file(target, "limits", text, MAX_ENVIRONMENT_BYTES);
    read_limits(text, sink, context);
    target_read_file(target, "cgroup", text, MAX_ENVIRONMENT_BYTES);
    read_cgroup(text, sink, context);
    free(text);
}
