/* Derives an identity from variables of torchrun, Slurm, Open MPI, Ray, Ascend and Kubernetes. */
#include "ipc/identity.h"

#include "proto/util/text.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})
#define DIGITS "0123456789"
#define MAX_ANCESTORS 8
#define MAX_COMMAND_BYTES 4096
#define RENDEZVOUS_PORT "29400" /* torchrun's, for an endpoint that names none */

/* A job's name, or a part of it. Empty if there is none. */
struct name {
    char text[MAX_JOB_BYTES + 1];
};

/* A process's environment, with a NUL after each entry. If `text` is NULL, our own is used. */
struct environment {
    const char *text;
    size_t size;
    pid_t pid; /* 0 if it is not known */
};

static const char *get_variable(const struct environment *environment, const char *name)
{
    size_t length = strlen(name);

    if (!environment->text)
        return secure_getenv(name);
    for (const char *at = environment->text; at < environment->text + environment->size;
         at += strlen(at) + 1)
        if (!strncmp(at, name, length) && at[length] == '=')
            return at + length + 1;
    return NULL;
}

/* Sets `value` from the first of the variables that holds a number. False if none does. */
static bool find_number(const struct environment *environment, const char *const *names,
                        uint32_t *value)
{
    for (; *names; names++) {
        const char *text = get_variable(environment, *names);
        uint64_t number;

        if (text && text_to_number(text, INT32_MAX, &number)) {
            *value = (uint32_t)number;
            return true;
        }
    }
    return false;
}

/* NULL if the variable is unset, empty or "none", which is torchrun's default run id. */
static const char *get_value(const struct environment *environment, const char *variable)
{
    const char *text = get_variable(environment, variable);

    return text && *text && strcmp(text, "none") != 0 ? text : NULL;
}

static struct name name_of(const char *text)
{
    struct name name;

    text_repair(name.text, sizeof(name.text), text ? text : "");
    return name;
}

/* Just `first` if `second` is empty. */
static struct name join(const char *first, char separator, const char *second)
{
    char text[2 * sizeof(struct name)];

    if (!*second)
        return name_of(first);
    snprintf(text, sizeof(text), "%.255s%c%.255s", first, separator, second);
    return name_of(text);
}

static const char *pod_name(const struct environment *environment)
{
    const char *name = get_value(environment, "POD_NAME");

    if (!name && get_variable(environment, "KUBERNETES_SERVICE_HOST"))
        return get_value(environment, "HOSTNAME");
    return name;
}

static bool means_this_host(const char *host)
{
    static const char *const names[] = {
        "localhost", "localhost.localdomain", "0.0.0.0", "::", "::1", "[::]", "[::1]",
    };

    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (!strcasecmp(host, names[i]))
            return true;
    return !strncmp(host, "127.", strlen("127."));
}

/* Loopback is the same address on every node, so the host's name takes its place. */
static struct name address_name(const struct environment *environment, const char *host,
                                const char *port)
{
    char own[HOST_NAME_MAX + 1] = "";

    if (!host || !port)
        return name_of(NULL);
    if (!means_this_host(host))
        return join(host, ':', port);
    if (pod_name(environment))
        return join(pod_name(environment), ':', port);
    gethostname(own, sizeof(own) - 1);
    return join(own, ':', port);
}

size_t identity_read_proc(pid_t pid, const char *file, char *out, size_t size)
{
    char path[64];
    size_t used = 0;
    ssize_t count;

    snprintf(path, sizeof(path), "/proc/%d/%s", pid, file);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    while (fd >= 0 && (count = read(fd, out + used, size - 1 - used)) > 0)
        used += (size_t)count;
    close_if_open(fd);
    out[used] = '\0';
    return used;
}

/* Returns 0 if the process has no parent that we can see. */
static pid_t parent_of(pid_t pid)
{
    char stat[128];

    identity_read_proc(pid, "stat", stat, sizeof(stat));
    const char *after_name = strrchr(stat, ')');
    if (!after_name || strlen(after_name) < strlen(") S 1"))
        return 0;
    return (pid_t)strtol(after_name + strlen(") S "), NULL, 10);
}

static struct name endpoint_in_command(pid_t pid)
{
    const size_t length = strlen("--rdzv-endpoint");
    char command[MAX_COMMAND_BYTES];
    const char *end = command + identity_read_proc(pid, "cmdline", command, sizeof(command));

    for (const char *at = command; at < end; at += strlen(at) + 1) {
        if (strncmp(at, "--rdzv-endpoint", length) != 0 &&
            strncmp(at, "--rdzv_endpoint", length) != 0)
            continue;
        /* The value follows an equals sign, or the argument's NUL. */
        if (at + length < end)
            return name_of(at + length + 1);
    }
    return name_of(NULL);
}

/*
 * Names a job by torchrun's rendezvous endpoint, since MASTER_ADDR and MASTER_PORT may change at a
 * restart. torchrun does not pass the endpoint to the ranks, so look in its command line.
 */
static struct name rendezvous_name(const struct environment *environment)
{
    struct name endpoint = {""};
    pid_t launcher = environment->pid;
    char process[32];

    for (int i = 0; i < MAX_ANCESTORS && launcher && !*endpoint.text; i++) {
        launcher = parent_of(launcher);
        endpoint = endpoint_in_command(launcher);
    }
    if (!*endpoint.text) {
        endpoint = name_of(get_value(environment, "PET_RDZV_ENDPOINT"));
        launcher = 0;
    }
    if (!*endpoint.text)
        return endpoint;
    char *colon = strrchr(endpoint.text, ':');
    if (!colon || strchr(colon, ']'))
        return address_name(environment, endpoint.text, RENDEZVOUS_PORT);
    *colon = '\0';
    if (strcmp(colon + 1, "0") != 0)
        return address_name(environment, endpoint.text, colon + 1);
    /* Port 0 means any free port, so the job has just one launcher, whose pid can name it. */
    snprintf(process, sizeof(process), "pid%d", launcher);
    return address_name(environment, endpoint.text, launcher ? process : NULL);
}

static bool is_under_torchrun(const struct environment *environment)
{
    return get_variable(environment, "TORCHELASTIC_RUN_ID");
}

static bool is_under_mpirun(const struct environment *environment)
{
    return get_variable(environment, "OMPI_COMM_WORLD_RANK");
}

/* What the ranks of a job with no id have in common: the address that they connect to. */
static struct name coordinator_name(const struct environment *environment)
{
    const char *mpi_job = get_value(environment, "PMIX_NAMESPACE");
    struct name name = {""};

    if (is_under_torchrun(environment))
        name = rendezvous_name(environment);
    if (!*name.text)
        name = address_name(environment, get_value(environment, "MASTER_ADDR"),
                            get_value(environment, "MASTER_PORT"));
    if (!*name.text)
        name = address_name(environment, get_value(environment, "MS_SCHED_HOST"),
                            get_value(environment, "MS_SCHED_PORT"));
    if (!*name.text && mpi_job && is_under_mpirun(environment))
        name = join("mpi", '-', mpi_job);
    return name;
}

/* Whether all the ranks are in this process's Slurm step. */
static bool step_holds_job(const struct environment *environment)
{
    uint32_t step, tasks, members = 0;

    /* salloc's shell has a step id near 2^32, which find_number() rejects as too large. */
    if (!find_number(environment, NAMES("SLURM_STEP_ID"), &step))
        return false;
    /* mpirun makes a Slurm step only for the other nodes, and Ray makes a step for each node. */
    if (is_under_mpirun(environment) || get_variable(environment, "RAY_JOB_ID"))
        return false;
    if (!find_number(environment, NAMES("SLURM_STEP_NUM_TASKS"), &tasks))
        return true;
    /* A script may start each node's torchrun, or each rank, with an srun of its own. */
    find_number(environment, NAMES("GROUP_WORLD_SIZE", "WORLD_SIZE"), &members);
    return members <= tasks;
}

/* The Slurm job's id, then a suffix that tells this training from others in the allocation. */
static struct name slurm_name(const struct environment *environment, const char *job_id)
{
    const char *run_id = get_value(environment, "TORCHELASTIC_RUN_ID");
    bool has_step = step_holds_job(environment);
    struct name name =
        join(job_id, '.', has_step ? get_variable(environment, "SLURM_STEP_ID") : "");
    uint32_t tasks = 0;

    if (run_id)
        return join(name.text, '.', strcmp(run_id, job_id) != 0 ? run_id : "");
    /* A step of one task may be a shell, in which several jobs are started. */
    find_number(environment, NAMES("SLURM_STEP_NUM_TASKS"), &tasks);
    if (!has_step || (tasks == 1 && is_under_torchrun(environment)))
        return join(name.text, '.', coordinator_name(environment).text);
    return name;
}

static struct name job_from(const struct environment *environment)
{
    const char *chosen = get_variable(environment, "RANKSCOPE_JOB");
    const char *slurm_id = get_value(environment, "SLURM_JOB_ID");

    if (chosen && *chosen)
        return name_of(chosen);
    if (slurm_id)
        return slurm_name(environment, slurm_id);
    struct name name = name_of(get_value(environment, "SLURM_JOB_NAME"));
    if (!*name.text)
        name = name_of(get_value(environment, "TORCHELASTIC_RUN_ID"));
    if (!*name.text)
        name = coordinator_name(environment);
    if (!*name.text)
        name = name_of(pod_name(environment));
    return *name.text ? name : name_of(DEFAULT_JOB);
}

/* torchrun counts from 0 again when Slurm has requeued the job, so the two counts add up. */
static uint32_t attempt_from(const struct environment *environment)
{
    uint32_t chosen, restarts = 0, requeues = 0;

    if (find_number(environment, NAMES("RANKSCOPE_ATTEMPT"), &chosen))
        return chosen;
    find_number(environment, NAMES("TORCHELASTIC_RESTART_COUNT"), &restarts);
    find_number(environment, NAMES("SLURM_RESTART_COUNT"), &requeues);
    return MIN(restarts + requeues, INT32_MAX);
}

void identity_resolve_of(struct identity *identity, const struct rankscope_identity *given,
                         pid_t pid, const char *variables, size_t size)
{
    const struct environment environment = {variables, size, pid};
    const uint32_t given_bits = given ? given->given : 0;
    const bool has_job = given && given->job && *given->job;

    memset(identity, 0, sizeof(*identity));
    text_repair(identity->job, sizeof(identity->job),
                has_job ? given->job : job_from(&environment).text);
    identity->has_environment_rank =
        find_number(&environment, NAMES("RANK", "RANK_ID", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"),
                    &identity->environment_rank);
    identity->rank = identity->environment_rank;
    identity->attempt = attempt_from(&environment);
    find_number(&environment,
                NAMES("LOCAL_RANK", "DEVICE_ID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"),
                &identity->local_rank);
    find_number(&environment,
                NAMES("WORLD_SIZE", "RANK_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS"),
                &identity->world_size);
    identity->has_device = find_number(&environment, NAMES("DEVICE_ID"), &identity->device_id);
    identity->automatic = !given;
    identity->rank_is_default =
        !identity->has_environment_rank && !(given_bits & RANKSCOPE_GIVEN_RANK);
    if (given_bits & RANKSCOPE_GIVEN_RANK)
        identity->rank = given->rank;
    if (given_bits & RANKSCOPE_GIVEN_ATTEMPT)
        identity->attempt = given->attempt;
    if (given_bits & RANKSCOPE_GIVEN_LOCAL_RANK)
        identity->local_rank = given->local_rank;
    if (given_bits & RANKSCOPE_GIVEN_WORLD_SIZE)
        identity->world_size = given->world_size;
    if (given_bits & RANKSCOPE_GIVEN_DEVICE_ID) {
        identity->device_id = given->device_id;
        identity->has_device = true;
    }
}

void identity_resolve(struct identity *identity, const struct rankscope_identity *given)
{
    int saved = errno;

    identity_resolve_of(identity, given, getpid(), NULL, 0);
    errno = saved;
}

bool job_name_has_parts(const char *name)
{
    return strspn(name, DIGITS) && !name[strspn(name, DIGITS ".")];
}

bool job_name_selects(const char *wanted, const char *job)
{
    size_t length = strlen(wanted);

    if (strncmp(job, wanted, length) != 0)
        return false;
    return !job[length] || (job[length] == '.' && job_name_has_parts(wanted));
}

bool job_name_adds_address(const char *job, const char *earlier)
{
    const char *colon = strrchr(job, ':');
    size_t length = strlen(earlier), slurm_id = strspn(earlier, DIGITS);
    uint64_t port;

    if (!colon || !text_to_number(colon + 1, UINT16_MAX, &port))
        return false;
    if (!strcmp(earlier, DEFAULT_JOB))
        return true;
    if (job_name_has_parts(earlier))
        return !strncmp(job, earlier, slurm_id) && job[slurm_id] == '.';
    /* Otherwise `earlier` is a pod's name, and `job` must be that name with ":PORT" added. */
    return !strncmp(job, earlier, length) && job + length == colon;
}

bool identity_equals(const struct identity *a, const struct identity *b)
{
    return !strcmp(a->job, b->job) && a->rank == b->rank && a->attempt == b->attempt &&
           a->local_rank == b->local_rank && a->world_size == b->world_size &&
           a->has_device == b->has_device && a->device_id == b->device_id &&
           a->automatic == b->automatic && a->rank_is_default == b->rank_is_default;
}
