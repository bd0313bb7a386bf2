/* Sets the service up, and tells each agent what the traces want of it. */
#include "plugin/service/private.h"

/* Called at a trainer's first step. At registration it would be too early: a launcher may look like
 * a rank, and a rank may not have given its number yet. */
static void warn_of_shared_rank(const struct trainer *trainer)
{
    LIST_EACH(const struct trainer, other, trainer->registry->trainers) {
        if (other == trainer || other->exited_ns || !other->step_times.steps)
            continue;
        if (other->identity.rank != trainer->identity.rank || !trainer_is_same_job(other, trainer))
            continue;
        log_warning_for(trainer->registry->log, trainer->tenant,
                        "pids %d and %d are both job %s rank %u, so their metrics are mixed; give "
                        "each job its own RANKSCOPE_JOB, and each process its RANK",
                        other->pid, trainer->pid, trainer->identity.job, trainer->identity.rank);
        return;
    }
}

static void on_step(void *service, struct trainer *trainer, const activity_t *step)
{
    if (trainer->step_times.steps == 1)
        warn_of_shared_rank(trainer);
    traces_on_step(service, trainer, step);
}

void service_init(struct service *service, struct registry *registry, struct collector *collector,
                  struct event_base *events)
{
    *service = (struct service){
        .registry = registry,
        .collector = collector,
        .kernel = collector_kernel(collector),
        .events = events,
        .observer = {.state_size = sizeof(struct agent_control),
                     .on_step = on_step,
                     .context = service},
    };
    registry_add_observer(registry, &service->observer);
}

void service_start(struct service *service)
{
    service->started_ns = monotonic_ns();
}

/* Logs that exited trainers' records are dropped. A private monitor's trace has saved them. */
void service_stop(const struct service *service)
{
    unsigned exited = 0;

    LIST_EACH(const struct trainer, trainer, service->registry->trainers)
        exited += trainer->exited_ns != 0;
    if (exited && !service->registry->config->is_private)
        log_info(service->registry->log,
                 "stopping, which drops the records of %u exited trainer(s)", exited);
}

void service_set_feature(struct service *service, const struct service_feature *feature)
{
    service->feature = feature;
}

void service_on_agents_changed(struct service *service, void (*call)(void *context), void *context)
{
    service->on_agents_changed = call;
    service->agents_context = context;
}

void service_notify_agents(const struct service *service)
{
    if (service->on_agents_changed)
        service->on_agents_changed(service->agents_context);
}

Rankscope__V1__AgentState service_agent_state(const struct service *service,
                                              const struct peer *peer)
{
    Rankscope__V1__AgentState state = RANKSCOPE__V1__AGENT_STATE__INIT;
    const struct trainer *trainer = process_trainer(collector_peek(service->collector, peer->pid));
    const struct agent_control *control = trainer ? control_of(service, trainer) : NULL;

    if (control && control->sample_windows)
        state.sample_period_ms = TRACE_SAMPLE_PERIOD_NS / MS_NS;
    if (control && trainer->pid == peer->pid) {
        state.device = (Rankscope__V1__DeviceReport__Source)control->device.requested;
        state.device_is_ending = control->device.is_ending;
        state.device_serial = control->device.serial;
    }
    /* Any number will do that changes whenever the state does. */
    state.generation = 1 + state.sample_period_ms + (state.device_serial << 16);
    return state;
}

static void on_drain_due(evutil_socket_t fd, short what, void *context)
{
    struct service *service = context;

    service->is_drain_due = false;
    collector_drain(service->collector, DRAIN_ROUTINE);
}

/* One drain serves all who have asked. With one each, busy agents would keep clients waiting. */
void service_drain(struct service *service, const struct peer *peer)
{
    if (service->is_drain_due || !collector_peek(service->collector, peer->pid))
        return;
    service->is_drain_due =
        !event_base_once(service->events, -1, EV_TIMEOUT, on_drain_due, service, NULL);
}
