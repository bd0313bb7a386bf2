/* The environment variables of torchrun, Slurm, Open MPI, Ascend and Kubernetes. */
#include "ipc/identity.h"

#include "proto/text.h"

#include <stdlib.h>

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Variables, each ended by a NUL. With no text, those of this process. */
struct environment {
    const char *text;
    size_t size;
};

static const char *look_up(const struct environment *environment, const char *name)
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

static bool first_number(const struct environment *environment, const char *const *names,
                         uint32_t *value)
{
    for (; *names; names++) {
        const char *text = look_up(environment, *names);
        uint64_t number;

        if (text && text_to_number(text, INT32_MAX, &number)) {
            *value = (uint32_t)number;
            return true;
        }
    }
    return false;
}

static const char *job_from(const struct environment *environment)
{
    const char *const names[] = {
        "RANKSCOPE_JOB",  "SLURM_JOB_ID",
        "SLURM_JOB_NAME", "TORCHELASTIC_RUN_ID",
        "POD_NAME",       look_up(environment, "KUBERNETES_SERVICE_HOST") ? "HOSTNAME" : "POD_NAME",
    };

    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *job = look_up(environment, names[i]);

        /* "none" is torchrun's id for a run that was given none. */
        if (job && *job && (i == 0 || strcmp(job, "none") != 0))
            return job;
    }
    return DEFAULT_JOB;
}

void identity_resolve_in(struct identity *identity, const struct rankscope_identity *given,
                         const char *variables, size_t size)
{
    const struct environment environment = {variables, size};

    memset(identity, 0, sizeof(*identity));
    text_repair(identity->job, sizeof(identity->job),
                given && given->job && *given->job ? given->job : job_from(&environment));
    identity->has_environment_rank =
        first_number(&environment, NAMES("RANK", "RANK_ID", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"),
                     &identity->environment_rank);
    identity->rank = identity->environment_rank;
    first_number(&environment,
                 NAMES("RANKSCOPE_ATTEMPT", "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"),
                 &identity->attempt);
    first_number(&environment,
                 NAMES("LOCAL_RANK", "DEVICE_ID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"),
                 &identity->local_rank);
    first_number(&environment,
                 NAMES("WORLD_SIZE", "RANK_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS"),
                 &identity->world_size);
    identity->has_device = first_number(&environment, NAMES("DEVICE_ID"), &identity->device_id);
    identity->automatic = !given;
    identity->rank_is_default =
        !identity->has_environment_rank && !(given && (given->given & RANKSCOPE_GIVEN_RANK));
    if (!given)
        return;
    if (given->given & RANKSCOPE_GIVEN_RANK)
        identity->rank = given->rank;
    if (given->given & RANKSCOPE_GIVEN_ATTEMPT)
        identity->attempt = given->attempt;
    if (given->given & RANKSCOPE_GIVEN_LOCAL_RANK)
        identity->local_rank = given->local_rank;
    if (given->given & RANKSCOPE_GIVEN_WORLD_SIZE)
        identity->world_size = given->world_size;
    if (given->given & RANKSCOPE_GIVEN_DEVICE_ID) {
        identity->device_id = given->device_id;
        identity->has_device = true;
    }
}

void identity_resolve(struct identity *identity, const struct rankscope_identity *given)
{
    identity_resolve_in(identity, given, NULL, 0);
}

bool identity_equals(const struct identity *a, const struct identity *b)
{
    return !strcmp(a->job, b->job) && a->rank == b->rank && a->attempt == b->attempt &&
           a->local_rank == b->local_rank && a->world_size == b->world_size &&
           a->has_device == b->has_device && a->device_id == b->device_id &&
           a->automatic == b->automatic && a->rank_is_default == b->rank_is_default;
}
