/* The monitor's side of the live device sources. */
#include "plugin/service/private.h"
#include "plugin/service/trace.h"
#include "proto/util/text.h"

#include <strings.h>

#define DEVICE_ONLY_KINDS                                                                          \
    (KIND_BIT(RANKSCOPE_KERNEL) | KIND_BIT(RANKSCOPE_DEVICE_TASK) |                                \
     KIND_BIT(RANKSCOPE_DEVICE_BLOCK))
#define DEVICE_KINDS                                                                               \
    (DEVICE_ONLY_KINDS | KIND_BIT(RANKSCOPE_API) | KIND_BIT(RANKSCOPE_COMMUNICATION))

static const char *const source_words[LIVE_SOURCE_COUNT] = {LIVE_SOURCE_WORDS};

int device_demand_parse(struct device_demand *demand, const struct selection *selection,
                        const Rankscope__V1__StartTrace *request, error_text *error)
{
    bool is_past = request->window_case == RANKSCOPE__V1__START_TRACE__WINDOW_LAST_NS;

    *demand = (struct device_demand){.is_past = is_past};
    if (!*request->device) {
        demand->lacks_option = request->n_kinds && selection->kinds & DEVICE_ONLY_KINDS;
        return 0;
    }
    while (strcasecmp(request->device, source_words[demand->source]) != 0)
        if (++demand->source == LIVE_SOURCE_COUNT)
            return fail(error, -EINVAL,
                        "the device source must be " LIVE_SOURCE_CHOICES ", not \"%.64s\"",
                        request->device);
    if (is_past && demand->source)
        return fail(error, -EINVAL,
                    "a device source cannot be started in the past; trace the future, or set the "
                    "monitor's \"device\"");
    return 0;
}

const struct trainer_device *devices_of(const struct service *service,
                                        const struct trainer *trainer)
{
    return &control_of(service, trainer)->device;
}

static void ask(struct service *service, struct trainer_device *device, bool is_ending)
{
    device->is_ending = is_ending;
    device->serial++;
    service_notify_agents(service);
}

/* There is one source at a time, and one that was named stays for as long as it is wanted. */
static enum live_source choose_source(const struct service *service,
                                      const struct trainer_device *device)
{
    enum live_source configured = service->registry->config->device;

    if (configured > LIVE_AUTO)
        return configured;
    if (device->asked > LIVE_AUTO && device->wanted[device->asked])
        return device->asked;
    for (enum live_source source = LIVE_MSPTI; source > LIVE_NONE; source--)
        if (device->wanted[source])
            return source;
    return configured;
}

void devices_meet(struct service *service, struct trainer *trainer)
{
    struct trainer_device *device = &control_of(service, trainer)->device;

    device->has_agent = true;
    device->state = LIVE_OFF;
    collector_set_device_failed(service->collector, trainer, false);
    device->asked = choose_source(service, device);
    if (device->asked)
        ask(service, device, false);
}

void devices_want(struct service *service, struct trainer *trainer, enum live_source source,
                  int change)
{
    struct trainer_device *device = &control_of(service, trainer)->device;
    enum live_source before = device->asked;

    if (!source)
        return;
    device->wanted[source] += (unsigned)change;
    device->asked = choose_source(service, device);
    if (device->asked != before)
        ask(service, device, false);
}

void devices_flush(struct service *service, struct trainer *trainer, enum live_source own)
{
    struct trainer_device *device = &control_of(service, trainer)->device;
    unsigned windows = 0;

    for (size_t source = 0; source < LIVE_SOURCE_COUNT; source++)
        windows += device->wanted[source];
    if (device->state == LIVE_ON && device->asked)
        ask(service, device, own && windows == 1 && !service->registry->config->device);
}

bool devices_are_awaited(const struct service *service, const struct trainer *trainer,
                         uint64_t serial)
{
    const struct trainer_device *device = devices_of(service, trainer);

    return device->has_agent && device->asked && !trainer->exited_ns && device->answered < serial;
}

static bool is_trouble(enum live_state state)
{
    return state == LIVE_BUSY || state == LIVE_FAILED;
}

static void log_state(const struct trainer *trainer, const struct trainer_device *device)
{
    const struct identity *identity = &trainer->identity;

    if (is_trouble(device->state))
        log_warning_for(trainer->registry->log, trainer->tenant,
                        "job %s rank %u gives no device records: %s", identity->job, identity->rank,
                        device->reason);
    else if (device->state == LIVE_ON || device->state == LIVE_OFF)
        log_info_for(trainer->registry->log, trainer->tenant,
                     "job %s rank %u: the device source (%s) is %s", identity->job, identity->rank,
                     source_words[device->source], device->state == LIVE_ON ? "on" : "off");
}

int service_report_device(struct service *service, const struct peer *peer,
                          const Rankscope__V1__DeviceReport *report, error_text *error)
{
    const struct process *process = collector_peek(service->collector, peer->pid);
    struct trainer *trainer = process_trainer(process);
    struct trainer_device *device;

    if (!trainer || trainer->pid != peer->pid || peer_has_ended(peer))
        return fail(error, -ENOENT, "only a registered trainer has a device source");
    if ((unsigned)report->source >= LIVE_SOURCE_COUNT ||
        (unsigned)report->state >= LIVE_STATE_COUNT)
        return fail(error, -EINVAL, "the report names an unknown source or state");
    device = &control_of(service, trainer)->device;
    device->answered = report->serial;
    if (*report->reason)
        text_printable(device->reason, sizeof(device->reason), report->reason);
    if (device->state != (enum live_state)report->state ||
        device->source != (enum live_source)report->source) {
        bool is_news = report->state || device->state == LIVE_ON;

        device->before = device->state;
        device->state = (enum live_state)report->state;
        device->source = (enum live_source)report->source;
        device->since_ns = monotonic_ns();
        collector_set_device_failed(service->collector, trainer, device->state == LIVE_FAILED);
        if (is_news)
            log_state(trainer, device);
    }
    kernel_add_devices(service->kernel, trainer, report->devices);
    traces_on_device_report(service);
    return 0;
}

static void add(struct device_note *note, const struct trainer *trainer, const error_text *what)
{
    if (!note->trainers++)
        error_format(&note->text, "job %s rank %u %s", trainer->identity.job,
                     trainer->identity.rank, what->text);
}

static void note_no_source(const struct service *service, struct device_notes *notes,
                           const struct trainer *trainer, const struct device_demand *demand)
{
    error_text what;

    /* A program may hand its device's buffers to the agent itself. */
    if (devices_of(service, trainer)->state == LIVE_ON ||
        collector_has_decoder(service->collector, trainer))
        return;
    error_format(&what, "has no live device source on; %s",
                 demand->is_past
                     ? "for device records of the past, run `rankscope serve --device auto`"
                     : "for its device records, add --device (in Python, device=True)");
    add(&notes->missing, trainer, &what);
}

void devices_note(const struct service *service, struct device_notes *notes,
                  const struct trainer *trainer, const struct device_demand *demand,
                  const struct selection *selection, int64_t from_ns, bool is_unflushed)
{
    const struct trainer_device *device = devices_of(service, trainer);
    const struct short_text offset = text_of_duration(MAX(device->since_ns - from_ns, 0));
    bool was_named = demand->source != LIVE_NONE;
    bool has_changed = device->since_ns > from_ns;
    struct device_note *note = &notes->missing;
    error_text what;

    if (demand->lacks_option && !trainer->registry->config->device)
        note_no_source(service, notes, trainer, demand);
    if (!demand->source && !(trainer->registry->config->device && selection->kinds & DEVICE_KINDS))
        return;
    if (device->state == LIVE_ON && is_unflushed) {
        note = &notes->unflushed;
        error_format(&what, "did not flush its device source, so its last records may be missing");
    } else if (device->state == LIVE_ON && has_changed) {
        note = &notes->late;
        error_format(&what, "has had its device source (%s) on since %s into the window%s%s",
                     source_words[device->source], offset.text,
                     is_trouble(device->before) ? "; before that, " : "",
                     is_trouble(device->before) ? device->reason : "");
    } else if (device->state == LIVE_ON && demand->source > LIVE_AUTO &&
               demand->source != device->source) {
        note = &notes->late;
        error_format(&what, "gives its device records through %s, which was asked for first",
                     source_words[device->source]);
    } else if (is_trouble(device->state) && has_changed && device->before == LIVE_ON) {
        error_format(&what, "gives no device records from %s into the window: %s", offset.text,
                     device->reason);
    } else if (is_trouble(device->state) || device->state == LIVE_WAITING ||
               (device->state == LIVE_ABSENT && was_named)) {
        error_format(&what, "gives no device records: %s", device->reason);
    } else if (device->state == LIVE_OFF && was_named) {
        error_format(&what, "gives no device records: %s",
                     device->has_agent ? "its agent did not answer" : "it has no agent");
    } else {
        return;
    }
    add(note, trainer, &what);
}

bool devices_describe(const struct service *service, const struct viewer *viewer, error_text *line)
{
    const struct trainer *trainer, *example = NULL;
    unsigned on = 0, troubled = 0;

    DL_FOREACH(service->registry->trainers, trainer) {
        if (trainer->exited_ns || !viewer_sees(viewer, trainer))
            continue;
        on += devices_of(service, trainer)->state == LIVE_ON;
        if (is_trouble(devices_of(service, trainer)->state) && !troubled++)
            example = trainer;
    }
    if (example)
        error_format(line, "on in %u trainer(s), and not in %u, such as job %s rank %u: %s", on,
                     troubled, example->identity.job, example->identity.rank,
                     devices_of(service, example)->reason);
    else
        error_format(line, "on in %u trainer(s); the setting \"device\" is %s", on,
                     source_words[service->registry->config->device]);
    return !example;
}
