/* Chooses each trainer's live device source, asks its agent for it, and takes the reports. */
#include "plugin/service/private.h"
#include "proto/util/text.h"

const char *const device_source_names[LIVE_SOURCE_COUNT] = {LIVE_SOURCE_WORDS};

const struct trainer_device *devices_of(const struct service *service,
                                        const struct trainer *trainer)
{
    return &control_of(service, trainer)->device;
}

static void send_request(struct service *service, struct trainer_device *device, bool is_ending)
{
    device->is_ending = is_ending;
    device->serial++;
    service_notify_agents(service);
}

/* A trainer runs one source at a time. One chosen by name, not "auto", stays while it is wanted. */
static enum live_source choose_source(const struct service *service,
                                      const struct trainer_device *device)
{
    enum live_source configured = service->registry->config->device;

    if (configured > LIVE_AUTO)
        return configured;
    if (device->requested > LIVE_AUTO && device->windows[device->requested])
        return device->requested;
    for (enum live_source source = LIVE_SOURCE_COUNT - 1; source > LIVE_NONE; source--)
        if (device->windows[source])
            return source;
    return configured;
}

void devices_on_register(struct service *service, struct trainer *trainer)
{
    struct trainer_device *device = &control_of(service, trainer)->device;

    device->has_agent = true;
    device->state = LIVE_OFF;
    collector_set_device_failed(service->collector, trainer, false);
    device->requested = choose_source(service, device);
    if (device->requested)
        send_request(service, device, false);
}

void devices_want(struct service *service, struct trainer *trainer, enum live_source source,
                  int change)
{
    struct trainer_device *device = &control_of(service, trainer)->device;
    enum live_source before = device->requested;

    if (!source)
        return;
    device->windows[source] += (unsigned)change;
    device->requested = choose_source(service, device);
    if (device->requested != before)
        send_request(service, device, false);
}

void devices_flush(struct service *service, struct trainer *trainer, enum live_source source)
{
    struct trainer_device *device = &control_of(service, trainer)->device;
    unsigned windows = 0;

    for (size_t i = 0; i < LIVE_SOURCE_COUNT; i++)
        windows += device->windows[i];
    if (device->state == LIVE_ON && device->requested)
        send_request(service, device, source && windows == 1 && !service->registry->config->device);
}

bool device_state_is_failure(enum live_state state)
{
    return state == LIVE_BUSY || state == LIVE_FAILED;
}

static void log_state(const struct trainer *trainer, const struct trainer_device *device)
{
    bool was_turned_off = device->state == LIVE_OFF && device->previous_state == LIVE_ON;

    if (device_state_is_failure(device->state))
        trainer_log_warning(trainer, " gives no device records: %s", device->reason);
    else if (device->state == LIVE_ON || was_turned_off)
        trainer_log_info(trainer, ": the device source (%s) is %s",
                         device_source_names[device->source], was_turned_off ? "off" : "on");
}

int service_report_device(struct service *service, const struct peer *peer,
                          const Rankscope__V1__DeviceReport *report, error_text *error)
{
    struct trainer *trainer = process_trainer(collector_peek(service->collector, peer->pid));
    enum live_source source = (enum live_source)report->source;
    enum live_state state = (enum live_state)report->state;

    if (!trainer || trainer->pid != peer->pid || peer_has_ended(peer))
        return fail(error, -ENOENT, "only a registered trainer has a device source");
    if ((unsigned)source >= LIVE_SOURCE_COUNT || (unsigned)state >= LIVE_STATE_COUNT)
        return fail(error, -EINVAL, "the report names an unknown source or state");
    struct trainer_device *device = &control_of(service, trainer)->device;
    device->answered_serial = report->serial;
    if (*report->reason)
        text_printable(device->reason, sizeof(device->reason), report->reason);
    if (device->state != state || device->source != source) {
        device->previous_state = device->state;
        device->state = state;
        device->source = source;
        device->since_ns = monotonic_ns();
        collector_set_device_failed(service->collector, trainer, state == LIVE_FAILED);
        log_state(trainer, device);
    }
    kernel_add_devices(service->kernel, trainer, report->devices);
    traces_on_device_report(service);
    return 0;
}

bool devices_describe(const struct service *service, const struct viewer *viewer, error_text *line)
{
    const struct trainer *example = NULL;
    unsigned on = 0, failed = 0;

    LIST_EACH(const struct trainer, trainer, service->registry->trainers) {
        if (trainer->exited_ns || !viewer_sees(viewer, trainer))
            continue;
        on += devices_of(service, trainer)->state == LIVE_ON;
        if (device_state_is_failure(devices_of(service, trainer)->state) && !failed++)
            example = trainer;
    }
    if (example)
        error_format(line, "on in %u trainer(s), and not in %u, such as job %s rank %u: %s", on,
                     failed, example->identity.job, example->identity.rank,
                     devices_of(service, example)->reason);
    else
        error_format(line, "on in %u trainer(s); the setting \"device\" is %s", on,
                     device_source_names[service->registry->config->device]);
    return !example;
}
