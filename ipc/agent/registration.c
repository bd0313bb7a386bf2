/* Registers the process and its ring with the monitor. */
#include "ipc/agent/registration.h"

#include "ipc/agent/rpc.h"
#include "ipc/agent/writer.h"
#include "ipc/ring/handover.h"

#include <poll.h>

#define DEFERRED_RETRY_MS 200

static struct {
    uint64_t requested;           /* the number of the latest request, counted from 1 */
    uint64_t attempted, answered; /* the last request that was tried; that got a final result */
    int result;
    error_text error;
    bool ever_succeeded, was_worker;
} * state;
WIPED_ON_FORK(state)

static struct identity current;

const struct identity *registration_identity(void)
{
    return &current;
}

void registration_request(const struct identity *identity)
{
    current = *identity;
    state->requested++;
}

bool registration_is_outdated(void)
{
    return state->attempted != state->requested;
}

bool registration_ever_succeeded(void)
{
    return state->ever_succeeded;
}

int registration_result(error_text *error)
{
    return state->result ? fail(error, state->result, "%s", state->error.text) : 0;
}

static int fail_timeout(error_text *error)
{
    return fail(error, -ETIMEDOUT, "the monitor at %s has not answered yet", rpc_path());
}

int registration_wait(int64_t deadline_ns, error_text *error)
{
    while (state->answered != state->requested)
        if (agent_wait_until(deadline_ns))
            return fail_timeout(error);
    return registration_result(error);
}

/* Whether a monitor may be there, although an attempt to reach it has given `result`. */
static bool may_be_listening(int result)
{
    if (result == -EMFILE || result == -ENFILE)
        return !access(rpc_path(), F_OK);
    return !result || result == -EAGAIN || result == -ETIMEDOUT;
}

void registration_probe_monitor(void)
{
    ring_set_recording(may_be_listening(rpc_connect(NULL)));
}

/* The message points into `identity` and `share_error`. */
static void fill_message(Rankscope__V1__Register *message, struct identity *identity,
                         error_text *share_error)
{
    message->job = identity->job;
    message->attempt = identity->attempt;
    message->rank = identity->rank;
    message->local_rank = identity->local_rank;
    message->world_size = identity->world_size;
    message->automatic = identity->automatic;
    message->forked = identity->forked;
    message->was_worker = state->was_worker;
    message->rank_is_default = identity->rank_is_default;
    message->ring_is_closed = !owned_fd_is_ours(ring_memfd());
    if (ring_share_result(share_error))
        message->ring_error = share_error->text;
    if (identity->has_device) {
        message->device_case = RANKSCOPE__V1__REGISTER__DEVICE_DEVICE_ID;
        message->device_id = identity->device_id;
    }
    if (identity->has_environment_rank) {
        message->environment_case = RANKSCOPE__V1__REGISTER__ENVIRONMENT_ENVIRONMENT_RANK;
        message->environment_rank = identity->environment_rank;
    }
    if (!message->ring_is_closed) {
        message->ring_case = RANKSCOPE__V1__REGISTER__RING_RING_FD;
        message->ring_fd = (uint32_t)ring_memfd()->number;
    }
}

int registration_attempt(struct arena *arena, bool may_sleep, error_text *error)
{
    Rankscope__V1__Register message = RANKSCOPE__V1__REGISTER__INIT;
    Rankscope__V1__Request request = RPC_REQUEST(REGISTER_TRAINER, .register_trainer = &message);
    const Rankscope__V1__Response *response;
    struct identity identity = current;
    error_text share_error;
    int result = rpc_connect(error);

    state->attempted = state->requested;
    if (result)
        return result;
    error_format(error, "the monitor at %s closed the connection", rpc_path());
    fill_message(&message, &identity, &share_error);
    result = rpc_call(&request, arena, &response);
    while (!result && response->result_case == RANKSCOPE__V1__RESPONSE__RESULT_ERROR) {
        if (response->error->code != RANKSCOPE__V1__ERROR__CODE__TRY_AGAIN)
            return fail(error, -EPERM, "the monitor refused: %s", response->error->message);
        if (!may_sleep)
            return fail(error, -EAGAIN, "%s", response->error->message);
        agent_unlock();
        poll(NULL, 0, DEFERRED_RETRY_MS);
        agent_lock();
        result = rpc_call(&request, arena, &response);
    }
    if (result)
        return result == -ETIMEDOUT ? fail_timeout(error) : result;
    if (response->result_case != RANKSCOPE__V1__RESPONSE__RESULT_REGISTERED)
        return -ECONNRESET;
    state->was_worker = response->registered->worker;
    if (!response->registered->hand_over_ring)
        return 0;
    /* Unlock: even a non-blocking send may wait while Linux garbage-collects passed descriptors. */
    int ring_fd = ring_memfd()->number;
    agent_unlock();
    result = handover_send(rpc_path(), ring_fd);
    agent_lock();
    if (result)
        return fail(error, result, "cannot hand the ring to the monitor: %s", strerror(-result));
    return 0;
}

/*
 * After one successful registration, recording goes on even with no monitor. The next monitor then
 * finds the records from the time between, or a count of those that were lost.
 */
void registration_publish(int result, const error_text *error)
{
    state->error = *error;
    state->result = result ? result : ring_share_result(&state->error);
    state->ever_succeeded |= !result;
    if (result == -EAGAIN || registration_is_outdated())
        return;
    state->answered = state->attempted;
    ring_set_recording(state->ever_succeeded || may_be_listening(result));
    agent_broadcast();
}
