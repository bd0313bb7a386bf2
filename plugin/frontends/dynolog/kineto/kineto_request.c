/* Kineto sends no result back, so the outcome is read from its file, its polls and its process. */
#include "plugin/frontends/dynolog/kineto/kineto_request.h"

#include "plugin/frontends/dynolog/background_task.h"
#include "plugin/frontends/dynolog/recording/recording.h"

#include <stdio.h>

#define MAX_OPEN 1024
#define MAX_OPEN_OF_USER 256
#define MAX_KEPT 1024
#define MAX_KEPT_OF_USER 256
#define LOOK_NS (250 * MS_NS)
#define FIRST_LOOKS_NS SECOND_NS
#define MAX_STEPS_WAIT_NS (600 * SECOND_NS)
#define MAX_BUSY_WAIT_NS (60 * SECOND_NS)
#define WRITING_NS (10 * SECOND_NS)
#define MAX_WRITING_NS (900 * SECOND_NS)
#define TRACE_SUFFIX ".rankscope.pb"

const char *delivery_state_name(enum delivery_state state)
{
    static const char *const names[] = {
        [DELIVERY_WAITING] = "waiting",   [DELIVERY_DELIVERED] = "delivered",
        [DELIVERY_ARRIVED] = "arrived",   [DELIVERY_DIED] = "died",
        [DELIVERY_TOO_LATE] = "too-late", [DELIVERY_NEVER_POLLED] = "never-polled",
        [DELIVERY_NO_FILE] = "no-file",   [DELIVERY_UNSEEN] = "unseen",
    };

    return names[state];
}

static bool is_open(const struct delivery *delivery)
{
    return delivery->state <= DELIVERY_DELIVERED || delivery->recording;
}

static void free_delivery(struct delivery *delivery)
{
    DL_DELETE(delivery->service->deliveries, delivery);
    if (delivery->recording)
        recording_detach(delivery->recording);
    errand_cancel(delivery->look);
    if (delivery->timer)
        event_free(delivery->timer);
    free(delivery);
}

void deliveries_free(struct service *service)
{
    struct delivery *delivery, *next;

    DL_FOREACH_SAFE(service->deliveries, delivery, next)
        free_delivery(delivery);
}

struct delivery *delivery_of(const struct poller *poller)
{
    struct delivery *delivery, *latest = NULL;

    if (!poller->has_deliveries)
        return NULL;
    DL_FOREACH(poller->pollers->service->deliveries, delivery)
        if (delivery->file.pid == poller->lineage.pid &&
            delivery->start_ticks == poller->lineage.start_ticks)
            latest = delivery;
    return latest;
}

static void set_state(struct delivery *delivery, enum delivery_state state)
{
    delivery->state = state;
    delivery->since_ns = monotonic_ns();
    log_for(delivery->service->registry->log, kineto_file_tenant(&delivery->file),
            state <= DELIVERY_ARRIVED ? RANKSCOPE_LOG_INFO : RANKSCOPE_LOG_WARNING,
            "Kineto trace of job id %lld rank %u (pid %d): %s: %s%s%s", (long long)delivery->job_id,
            delivery->rank, delivery->file.pid, delivery_state_name(state), delivery->file.path,
            *delivery->note.text ? "; " : "", delivery->note.text);
}

void delivery_end(struct delivery *delivery, enum delivery_state state, const char *note)
{
    if (note)
        error_format(&delivery->note, "%s", note);
    if (delivery->state == DELIVERY_WAITING)
        delivery->trace_state = "none";
    set_state(delivery, state);
    event_del(delivery->timer);
    errand_cancel(delivery->look);
    delivery->look = NULL;
    if (!delivery->may_yet_write)
        kineto_file_release(&delivery->file, delivery->service->collector->events);
    if (delivery->recording && delivery->request.iterations)
        recording_stop(delivery->recording);
}

static struct poller *poller_of(const struct delivery *delivery)
{
    struct poller *poller = pollers_find(delivery->service, delivery->file.pid);

    return poller && poller->lineage.start_ticks == delivery->start_ticks ? poller : NULL;
}

static void on_looked(void *context, const void *file)
{
    struct delivery *delivery = context;
    const struct poller *poller = poller_of(delivery);
    int64_t now_ns = monotonic_ns();
    bool is_idle = poller && poller->is_free && poller->polled_ns > delivery->end_ns + WRITING_NS;
    bool is_overdue = is_idle || now_ns > delivery->end_ns + MAX_WRITING_NS;

    delivery->look = NULL;
    delivery->may_yet_write = is_overdue && poller && !is_idle;
    if (file)
        delivery->file = *(const struct kineto_file *)file;
    /* Kineto needs a second at least, so only a late first look can have found the new file. */
    if (file && delivery->former_change_ns < 0)
        delivery->former_change_ns =
            now_ns - delivery->since_ns < FIRST_LOOKS_NS ? delivery->file.changed_ns : 0;
    if (delivery->file.changed_ns && delivery->file.changed_ns != delivery->former_change_ns)
        delivery_end(delivery, DELIVERY_ARRIVED, NULL);
    else if (delivery->has_died)
        delivery_end(delivery, DELIVERY_DIED, "the process ended before its file was seen");
    else if (is_overdue && (!file || delivery->file.is_unseen))
        delivery_end(delivery, DELIVERY_UNSEEN, "the monitor cannot look into that folder");
    else if (is_overdue)
        delivery_end(delivery, DELIVERY_NO_FILE,
                     "Kineto wrote nothing; the trainer's log may say why");
    /* One more look, since it may have written the file after this one. */
    delivery->has_died = !poller;
}

static void look(struct delivery *delivery)
{
    delivery->look = errand_start(
        delivery->service->collector->events,
        &(struct errand_order){kineto_file_look, &delivery->file, sizeof(delivery->file), on_looked,
                               delivery, kineto_file_tenant(&delivery->file)});
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
    struct delivery *delivery = context;
    const struct poller *poller;
    const char *why = NULL;

    if (delivery->state == DELIVERY_DELIVERED) {
        if (!delivery->look)
            look(delivery);
        return;
    }
    poller = poller_of(delivery);
    if (!poller)
        why = "the process ended before it polled again";
    else if (poller_is_silent(poller))
        why = "the process is stopped, or no longer polls";
    else if (monotonic_ns() - delivery->since_ns > MAX_BUSY_WAIT_NS + poller->period_ns)
        why = "its profiler stayed busy for a minute";
    if (why && delivery->withdraw(delivery->withdraw_context, delivery))
        delivery_end(delivery, poller ? DELIVERY_NEVER_POLLED : DELIVERY_DIED, why);
}

static void go_without_trace(struct delivery *delivery)
{
    delivery->trace_state = "none";
    log_info_for(delivery->service->registry->log, kineto_file_tenant(&delivery->file),
                 "pid %d gets no rankscope trace: %s", delivery->file.pid,
                 delivery->trace_note.text);
}

/* The name must not end in .json, which HolisticTraceAnalysis would take for a rank. */
static struct trainer *plan_trace(struct delivery *delivery, const struct poller *poller)
{
    struct trainer *trainer = poller ? poller_trainer(poller) : NULL;
    const char *name = basename(delivery->file.path), *suffix = strstr(name, ".json");
    char path[PATH_MAX];

    if (suffix)
        snprintf(path, sizeof(path), "%.*s" TRACE_SUFFIX, (int)(suffix - delivery->file.path),
                 delivery->file.path);
    else
        snprintf(path, sizeof(path), "%.4000s" TRACE_SUFFIX, delivery->file.path);
    if (delivery->request.is_memory_snapshot)
        error_format(&delivery->trace_note, "a memory snapshot has no timeline");
    else if (!trainer || trainer->exited_ns)
        error_format(&delivery->trace_note, "it has no agent, and %s",
                     delivery->service->collector->kernel.probes ? "is not followed as a rank"
                                                                 : "the monitor has no probes");
    else if (!recording_locate(delivery->service->registry->config, delivery->file.pid, path,
                               delivery->trace_path, &delivery->trace_note)) {
        *delivery->trace_note.text = '\0';
        return trainer;
    }
    return NULL;
}

static void on_trace_ready(void *context, const char *path)
{
    struct delivery *delivery = context;

    delivery->trace_state = "recording";
}

static void on_trace_done(void *context, const struct recording_outcome *outcome)
{
    struct delivery *delivery = context;

    delivery->recording = NULL;
    delivery->trace_state = recording_end_name(outcome->end);
    delivery->has_trace_file = outcome->end == RECORDING_DONE ||
                               (outcome->end == RECORDING_TRAINER_GONE && outcome->records);
    if (outcome->end != RECORDING_DONE || outcome->lost)
        error_format(&delivery->trace_note, "%s", outcome->text);
}

/* A trainer's trace has its children too. */
static bool is_covered(struct delivery *delivery, const struct trainer *trainer)
{
    const struct delivery *other;

    DL_FOREACH(delivery->service->deliveries, other)
        if (other->recording && other->recorded_pid == trainer->pid &&
            trainer->pid != delivery->file.pid &&
            other->request.start_unix_ns == delivery->request.start_unix_ns) {
            error_format(&delivery->trace_note, "its records are in %.400s", other->trace_path);
            return true;
        }
    return false;
}

/* Kineto's steps are its own count, which nobody is told. Our window lasts until its file comes. */
void delivery_begin(struct delivery *delivery, int64_t unix_ns)
{
    const struct kineto_request *asked = &delivery->request;
    struct recording_request request = {
        .trainer = plan_trace(delivery, poller_of(delivery)),
        .path = delivery->trace_path,
        .duration_ns = asked->iterations ? MAX_STEPS_WAIT_NS : MAX(asked->duration_ns, MS_NS),
        .on_ready = on_trace_ready,
        .on_done = on_trace_done,
        .context = delivery,
    };
    int64_t now_ns = clock_ns(CLOCK_REALTIME);

    if (!asked->iterations)
        request.start_unix_ns =
            asked->start_unix_ns ?: unix_ns + asked->warmup_ns + KINETO_SLACK_NS;
    delivery->end_ns =
        monotonic_ns() + MAX(request.start_unix_ns - now_ns, 0) + request.duration_ns;
    if (asked->is_memory_snapshot)
        delivery->end_ns += MAX_STEPS_WAIT_NS;
    set_state(delivery, DELIVERY_DELIVERED);
    look(delivery);
    if (!request.trainer || is_covered(delivery, request.trainer) ||
        recording_start(delivery->service->recorder, &request, &delivery->recording,
                        &delivery->trace_note)) {
        go_without_trace(delivery);
        return;
    }
    delivery->trace_state = "planned";
    delivery->recorded_pid = request.trainer->pid;
}

static int make_room(struct service *service, tenant_id tenant, error_text *error)
{
    struct delivery *delivery, *next;
    unsigned open = 0, own = 0, kept = 0, own_kept = 0;

    DL_FOREACH(service->deliveries, delivery) {
        open += is_open(delivery);
        own += is_open(delivery) && kineto_file_tenant(&delivery->file) == tenant;
        kept += !is_open(delivery);
        own_kept += !is_open(delivery) && kineto_file_tenant(&delivery->file) == tenant;
    }
    DL_FOREACH_SAFE(service->deliveries, delivery, next) {
        bool is_own = kineto_file_tenant(&delivery->file) == tenant;

        if (!is_open(delivery) && (own_kept > MAX_KEPT_OF_USER ? is_own : kept > MAX_KEPT)) {
            free_delivery(delivery);
            kept--;
            own_kept -= is_own;
        }
    }
    if (open >= MAX_OPEN || own >= MAX_OPEN_OF_USER)
        return fail(error, -EDQUOT, "at most %d Kineto traces may be under way, and %d of one user",
                    MAX_OPEN, MAX_OPEN_OF_USER);
    return 0;
}

int delivery_new(struct delivery **out, struct poller *poller, const struct kineto_request *request,
                 const struct kineto_file *file, error_text *error)
{
    const struct timeval period = timeval_of(LOOK_NS);
    struct service *service = poller->pollers->service;
    struct delivery *delivery;
    int result = make_room(service, kineto_file_tenant(file), error);

    if (result)
        return result;
    delivery = malloc(sizeof(*delivery));
    if (!delivery)
        return fail_memory(error);
    *delivery = (struct delivery){
        .service = service,
        .start_ticks = poller->lineage.start_ticks,
        .job_id = poller->job_id,
        .rank = poller->lineage.identity.rank,
        .request = *request,
        .file = *file,
        .since_ns = monotonic_ns(),
        .former_change_ns = -1,
        .timer = event_new(service->collector->events, -1, EV_PERSIST, on_timer, delivery),
    };
    delivery->request.log_file = NULL;
    DL_APPEND(service->deliveries, delivery);
    if (!delivery->timer || event_add(delivery->timer, &period)) {
        free_delivery(delivery);
        return fail_memory(error);
    }
    delivery->trace_state = plan_trace(delivery, poller) ? "planned" : "none";
    poller->has_deliveries = true;
    *out = delivery;
    return 0;
}

int deliveries_on_config(struct service *service, pid_t pid, const char *text, size_t size,
                         int64_t unix_ns, error_text *error)
{
    struct poller *poller = pollers_find(service, pid);
    struct kineto_request request;
    struct kineto_config config;
    struct delivery *delivery;
    int result;

    if (!poller)
        return fail(error, -ENOENT, "process %d has ended, or has not polled", pid);
    result = kineto_config_parse(&config, text, size, error);
    if (!result)
        result = kineto_request_read(&request, &config, error);
    if (!result) {
        struct kineto_file file = {
            .pid = pid, .uid = poller->lineage.uid, .container = poller->lineage.container};

        kineto_request_file(&request, poller->lineage.own_pids[0], file.path);
        result = delivery_new(&delivery, poller, &request, &file, error);
    }
    kineto_config_free(&config);
    if (result)
        return result;
    if (kineto_request_is_late(&request, unix_ns))
        delivery_end(delivery, DELIVERY_TOO_LATE, KINETO_TOO_LATE);
    else
        delivery_begin(delivery, unix_ns);
    return 0;
}
