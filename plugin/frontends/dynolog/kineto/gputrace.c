/* dyno prints a file name for every pid in "processesMatched", so that lists only the triggered. */
#include "plugin/frontends/dynolog/kineto/gputrace.h"

#include "plugin/frontends/dynolog/background_task.h"
#include "plugin/frontends/dynolog/kineto/outcomes.h"
#include "plugin/frontends/dynolog/kineto/selection.h"
#include "plugin/frontends/dynolog/recording/recording.h"

#include <stdio.h>
#include <sys/random.h>

#define RETRY_NS (5 * MS_NS)
#define PATIENCE_NS (3 * SECOND_NS)
#define MAX_OUTCOMES 1024
#define STUCK "the file's folder did not answer within 3 s"

struct gputrace {
    struct gputrace *prev, *next;
    struct gputraces *owner;
    struct rpc_call *call;
    struct choice choice;
    struct kineto_options request;
    char log_file[PATH_MAX];
    /* Kineto acts on what it has read before a line that it refuses, so the file is named first. */
    struct buffer naming, text;
    error_text only_for_owner; /* why it may not go to another's trainer, if so */
    error_text doubt;          /* why some versions of Kineto would drop it, if so */
    bool has_trace_id;

    struct buffer candidates;
    size_t at; /* the candidate that is being checked */
    struct event *timer;
    struct background_task *check;
    int64_t patient_until_ns, shared_start_ns;
    uint64_t polls_before;
    tenant_id checked_tenant;
    struct table stuck_users; /* whose folder has not answered, by tenant_id */

    json_object *reply;
    int64_t triggered, counted, busy, over_limit, refused;
    error_text first_refusal;
};

static void free_gputrace(struct gputrace *gputrace)
{
    DL_DELETE(gputrace->owner->open, gputrace);
    background_task_cancel(gputrace->check);
    if (gputrace->timer)
        event_free(gputrace->timer);
    buffer_free(&gputrace->choice.pids);
    buffer_free(&gputrace->naming);
    buffer_free(&gputrace->text);
    buffer_free(&gputrace->candidates);
    table_clear(&gputrace->stuck_users);
    json_object_put(gputrace->reply);
    free(gputrace);
}

void gputraces_close(struct gputraces *gputraces)
{
    struct gputrace *gputrace, *next;

    DL_FOREACH_SAFE(gputraces->open, gputrace, next)
        free_gputrace(gputrace);
}

static void finish(struct gputrace *gputrace, const char *reason)
{
    rpc_add_number(gputrace->reply, "activityProfilersBusy", gputrace->busy);
    if (*reason) {
        rpc_add_text(gputrace->reply, "reason", reason);
        log_info_for(gputrace->owner->service->registry->log,
                     viewer_tenant(&gputrace->choice.viewer),
                     "dynolog: user %d asks for job id %lld, and %lld are triggered: %s",
                     (int)gputrace->choice.viewer.uid, (long long)gputrace->choice.job_id,
                     (long long)gputrace->triggered, reason);
    }
    rpc_reply(gputrace->call, json_object_get(gputrace->reply));
    free_gputrace(gputrace);
}

static void summarize(struct gputrace *gputrace)
{
    char busy[96] = "", limit[96] = "", refused[32] = "", reason[2048];

    if (gputrace->busy)
        snprintf(busy, sizeof(busy), "; %lld busy with another trace, see `dyno status`",
                 (long long)gputrace->busy);
    if (gputrace->over_limit)
        snprintf(limit, sizeof(limit), "; %lld left out by --process-limit %lld",
                 (long long)gputrace->over_limit, (long long)gputrace->choice.limit);
    if (gputrace->refused)
        snprintf(refused, sizeof(refused), "; %lld refused: ", (long long)gputrace->refused);
    snprintf(reason, sizeof(reason), "%s%s%s%s%s%s", busy, limit, refused,
             gputrace->first_refusal.text, *gputrace->doubt.text ? "; " : "", gputrace->doubt.text);
    finish(gputrace, reason + strspn(reason, "; "));
}

static const struct candidate *current(const struct gputrace *gputrace)
{
    return (const struct candidate *)gputrace->candidates.data + gputrace->at;
}

static void pass_over(struct gputrace *gputrace, const char *state, const char *note)
{
    if (gputrace->at < MAX_OUTCOMES)
        rpc_append(json_object_object_get(gputrace->reply, "outcomes"),
                   outcome_new(current(gputrace)->pid, current(gputrace)->rank, state, note));
    gputrace->at++;
}

static void refuse(struct gputrace *gputrace, const char *why)
{
    if (!gputrace->refused++)
        error_format(&gputrace->first_refusal, "%s", why);
    pass_over(gputrace, "refused", why);
}

/* Its last poll may be older than the news. */
static bool is_busy(const struct gputrace *gputrace, const struct poller *poller)
{
    const struct kineto_request *last = kineto_request_of(gputrace->owner->requests, poller);

    if (!last ||
        (last->state > KINETO_REQUEST_DELIVERED && poller->polled_ns > last->since_ns + SECOND_NS))
        return poller->is_busy;
    if (last->state != KINETO_REQUEST_DELIVERED)
        return last->state == KINETO_REQUEST_WAITING;
    return !last->request.iterations || poller->is_busy || poller->polled_ns <= last->since_ns;
}

static int64_t next_poll_unix_ns(const struct poller *poller)
{
    int64_t due_ns = poller->polled_ns + (poller->period_ns ?: DEFAULT_POLL_PERIOD_NS);

    return clock_ns(CLOCK_REALTIME) + MAX(due_ns - monotonic_ns(), 0);
}

static int confine(const struct gputrace *gputrace, struct kineto_file *file, error_text *error)
{
    const struct config *config = gputrace->owner->service->registry->config;
    char path[PATH_MAX];
    int result;

    if (*gputrace->only_for_owner.text)
        return fail(error, -EPERM, "%s", gputrace->only_for_owner.text);
    result = recording_locate(config, file->pid, config->dynolog_dir, path, error);
    snprintf(file->confined_to, sizeof(file->confined_to), "%.1023s", path);
    if (!result)
        result = recording_locate(config, file->pid, file->path, path, error);
    memcpy(file->path, path, sizeof(path));
    return result;
}

/* All that can be told without looking at a file. */
static int prepare(const struct gputrace *gputrace, const struct poller *poller,
                   struct kineto_file *file, error_text *error)
{
    const struct rpc_caller *caller = rpc_call_caller(gputrace->call);
    const struct kineto_options *request = &gputrace->request;
    int64_t poll_ns;

    if (!poller)
        return fail(error, -ESRCH, "the process has ended");
    if (poller_is_silent(poller))
        return fail(error, -ETIMEDOUT, "the process has not polled for %lld s; is it stopped?",
                    (long long)((monotonic_ns() - poller->polled_ns) / SECOND_NS));
    poll_ns = next_poll_unix_ns(poller);
    if (kineto_options_are_late(request, poll_ns))
        return fail(
            error, -ETIME,
            "Kineto would drop this start time, which must follow its next poll and its "
            "warm-up; give 0, or a time at least %lld s from now, in Unix milliseconds",
            (long long)((poll_ns - clock_ns(CLOCK_REALTIME) + request->warmup_ns) / SECOND_NS + 3));
    if (gputrace->triggered && request->log_file && !strstr(request->log_file, ".json"))
        return fail(error, -EEXIST,
                    "every process would write the same file; end its name in .json");
    *file = (struct kineto_file){.pid = poller->ancestry.pid,
                                 .uid = poller->ancestry.uid,
                                 .container = poller->ancestry.container,
                                 .is_written_in_place = request->is_memory_snapshot};
    kineto_options_file(request, poller->ancestry.own_pids[0], file->path);
    return caller->is_known && caller->peer.uid == file->uid ? 0 : confine(gputrace, file, error);
}

static int trigger(struct gputrace *gputrace, const struct kineto_file *file, error_text *error)
{
    struct poller *poller = pollers_find(gputrace->owner->requests->pollers, file->pid);
    struct kineto_request *kineto_request;
    char id[48] = "", name[96] = "", *text;
    uint64_t number = 0;
    int result;

    if (!poller || poller->ancestry.uid != file->uid || is_busy(gputrace, poller))
        return fail(error, -EBUSY, "the process has just ended, or taken another request");
    if (!gputrace->has_trace_id && getrandom(&number, sizeof(number), GRND_NONBLOCK) > 0)
        snprintf(id, sizeof(id), "REQUEST_TRACE_ID=%llu\n", (unsigned long long)number);
    /* A Kineto that knows no snapshots would use the config's name, which was not the one checked.
     */
    if (*file->confined_to && !gputrace->request.log_file && gputrace->request.is_memory_snapshot)
        snprintf(name, sizeof(name), "ACTIVITIES_LOG_FILE=%.64s\n", file->path);
    if (asprintf(&text, "%s%s%s%s", (const char *)gputrace->naming.data, name,
                 (const char *)gputrace->text.data, id) < 0)
        return fail_memory(error);
    result = kineto_request_new(&kineto_request, gputrace->owner->requests, poller,
                                &gputrace->request, file, error);
    if (!result) {
        kineto_request->shared_start_ns = gputrace->shared_start_ns;
        if (!fabric_offer(gputrace->owner->fabric, kineto_request, text)) {
            result = fail_memory(error);
            kineto_request->file.is_reserved = false; /* the caller releases it */
            kineto_request_end(kineto_request, KINETO_REQUEST_NO_FILE, error->text);
        }
    }
    free(text);
    if (result)
        return result;
    kineto_request->note = gputrace->doubt;
    if (file->is_unseen)
        error_format(&kineto_request->note,
                     "the monitor may not check that the folder can be written");
    gputrace->triggered++;
    gputrace->counted += current(gputrace)->is_counted;
    rpc_append(json_object_object_get(gputrace->reply, "processesMatched"),
               json_object_new_int(current(gputrace)->own_pid));
    rpc_append(json_object_object_get(gputrace->reply, "activityProfilersTriggered"),
               json_object_new_int(current(gputrace)->own_pid));
    rpc_append(json_object_object_get(gputrace->reply, "outcomes"), outcome_of(kineto_request));
    gputrace->at++;
    return 0;
}

static void resume_in(struct gputrace *gputrace, int64_t delay_ns)
{
    const struct timeval delay = timeval_of(delay_ns);

    event_add(gputrace->timer, &delay);
}

/* The folder may be that user's own mount, so other users' trainers are still tried. */
static void give_up_on_user(struct gputrace *gputrace)
{
    table_add(&gputrace->stuck_users, &gputrace->checked_tenant, sizeof(tenant_id),
              sizeof(struct entry));
    refuse(gputrace, STUCK);
    gputrace->patient_until_ns = monotonic_ns() + PATIENCE_NS;
}

static bool is_stuck(const struct gputrace *gputrace, const struct poller *poller)
{
    tenant_id tenant = proc_ancestry_tenant(&poller->ancestry);

    return table_find(&gputrace->stuck_users, &tenant, sizeof(tenant));
}

static void on_checked(void *context, const void *data)
{
    struct gputrace *gputrace = context;
    const struct kineto_file *file = data;
    error_text error;

    gputrace->check = NULL;
    if (!file) {
        give_up_on_user(gputrace);
    } else if (file->result || trigger(gputrace, file, &error)) {
        refuse(gputrace, file->result ? file->error.text : error.text);
        kineto_file_release(file, gputrace->owner->service->events);
    }
    gputrace->patient_until_ns = monotonic_ns() + PATIENCE_NS;
    resume_in(gputrace, 0);
}

static void consider(struct gputrace *gputrace)
{
    struct service *service = gputrace->owner->service;
    const struct poller *poller =
        pollers_find(gputrace->owner->requests->pollers, current(gputrace)->pid);
    struct kineto_file file;
    error_text error;

    if (poller && is_busy(gputrace, poller)) {
        gputrace->busy++;
        pass_over(gputrace, "busy", "");
    } else if (poller && is_stuck(gputrace, poller)) {
        refuse(gputrace, STUCK);
    } else if (prepare(gputrace, poller, &file, &error)) {
        refuse(gputrace, error.text);
    } else {
        gputrace->checked_tenant = kineto_file_tenant(&file);
        gputrace->check = background_task_start(
            service->events,
            &(struct background_task_options){kineto_file_check, &file, sizeof(file), on_checked,
                                              gputrace, gputrace->checked_tenant});
        if (gputrace->check)
            return;
        if (monotonic_ns() > gputrace->patient_until_ns)
            give_up_on_user(gputrace);
        resume_in(gputrace, RETRY_NS);
        return;
    }
    resume_in(gputrace, 0);
}

/* The first time that the last of them to poll can still keep. */
static void share_start(struct gputrace *gputrace)
{
    const struct kineto_options *request = &gputrace->request;
    int64_t last_ns = 0;

    if (request->start_unix_ns || request->iterations || request->is_memory_snapshot ||
        gputrace->candidates.size == sizeof(struct candidate))
        return;
    BUFFER_EACH(const struct candidate, candidate, &gputrace->candidates) {
        int64_t poll_ns = next_poll_unix_ns(
            table_find(&gputrace->owner->requests->pollers->table, &candidate->pid, sizeof(pid_t)));

        last_ns = MAX(last_ns, poll_ns);
    }
    gputrace->shared_start_ns = (last_ns + request->warmup_ns + KINETO_SLACK_NS) / MS_NS * MS_NS;
}

/* One process a turn of the loop, so that polls are answered meanwhile. */
static void advance(evutil_socket_t fd, short what, void *context)
{
    struct gputrace *gputrace = context;
    const struct pollers *pollers = gputrace->owner->requests->pollers;
    error_text error;

    if (!gputrace->candidates.size) {
        if (monotonic_ns() < gputrace->patient_until_ns &&
            (fabric_polls_told(gputrace->owner->fabric) < gputrace->polls_before ||
             !choice_is_ready(&gputrace->choice, pollers))) {
            resume_in(gputrace, RETRY_NS);
            return;
        }
        if (choice_list(&gputrace->choice, pollers, &gputrace->candidates, &error)) {
            finish(gputrace, error.text);
            return;
        }
        gputrace->patient_until_ns = monotonic_ns() + PATIENCE_NS;
        share_start(gputrace);
    }
    while (gputrace->at < BUFFER_COUNT(&gputrace->candidates, struct candidate)) {
        if (gputrace->choice.limit &&
            (gputrace->counted < gputrace->choice.limit || !current(gputrace)->is_counted)) {
            consider(gputrace);
            return;
        }
        gputrace->over_limit++;
        pass_over(gputrace, "over-limit", "");
    }
    summarize(gputrace);
}

/* Versions of Kineto differ in where they put the pid, but not in a name that only ends in .json.
 */
static void note_owners_rights(struct gputrace *gputrace, const struct kineto_config *config)
{
    const char *key = kineto_config_unknown_key(config);
    const char *name = kineto_config_get(config, "ACTIVITIES_LOG_FILE");
    const char *suffix = name ? strstr(name, ".json") : NULL;

    if (key)
        error_format(&gputrace->only_for_owner, "only the trainer's own user may set %.64s", key);
    else if (name && (*name != '/' || !suffix || strcmp(suffix, ".json") != 0))
        error_format(
            &gputrace->only_for_owner,
            "for another user's trainer, the file must begin with / and end in its only .json");
    else if (name && strstr(name, ".pt.trace.json"))
        error_format(&gputrace->only_for_owner,
                     "for another user's trainer, the file may not end in .pt.trace.json, where "
                     "versions of Kineto differ in the name that they write; end it in .json");
}

/* The text is written anew from what was parsed, so Kineto reads only what has been checked. */
static int read_config(struct gputrace *gputrace, const struct kineto_config *config,
                       error_text *error)
{
    int result = kineto_options_read(&gputrace->request, config, error);

    if (!result)
        result = kineto_config_check_effect(config, &gputrace->doubt, error);
    if (result)
        return result;
    if (gputrace->request.log_file) {
        snprintf(gputrace->log_file, sizeof(gputrace->log_file), "%s", gputrace->request.log_file);
        gputrace->request.log_file = gputrace->log_file;
    }
    gputrace->has_trace_id = kineto_config_get(config, "REQUEST_TRACE_ID");
    note_owners_rights(gputrace, config);
    BUFFER_EACH(const struct kineto_line, line, &config->lines) {
        bool names_file =
            !strcmp(line->key, "ACTIVITIES_LOG_FILE") || !strcmp(line->key, "PROFILE_MEMORY");
        struct buffer *text = names_file ? &gputrace->naming : &gputrace->text;

        if (strcmp(line->key, "PROFILE_START_TIME") != 0 &&
            !(buffer_append(text, line->key, strlen(line->key)) && buffer_append(text, "=", 1) &&
              buffer_append(text, line->value, strlen(line->value)) &&
              buffer_append(text, "\n", 1)))
            return fail_memory(error);
    }
    return buffer_append(&gputrace->naming, "", 1) && buffer_append(&gputrace->text, "", 1)
               ? 0
               : fail_memory(error);
}

void gputrace_start(struct gputraces *gputraces, struct rpc_call *call, json_object *request,
                    const struct kineto_config *config)
{
    struct gputrace *gputrace = calloc(1, sizeof(*gputrace));
    error_text error;
    int result;

    if (!gputrace) {
        rpc_fail(call, "out of memory");
        return;
    }
    gputrace->owner = gputraces;
    gputrace->call = call;
    gputrace->polls_before = fabric_polls_answered(gputraces->fabric);
    gputrace->patient_until_ns = monotonic_ns() + PATIENCE_NS;
    gputrace->timer = evtimer_new(gputraces->service->events, advance, gputrace);
    gputrace->reply = json_tokener_parse(
        "{\"activityProfilersBusy\":0,\"activityProfilersTriggered\":[],\"eventProfilersBusy\":0,"
        "\"eventProfilersTriggered\":[],\"processesMatched\":[],\"outcomes\":[]}");
    DL_APPEND(gputraces->open, gputrace);
    result = choice_read(&gputrace->choice, rpc_call_caller(call), request, &error);
    if (!result)
        result = read_config(gputrace, config, &error);
    if (!result && !(gputrace->timer && gputrace->reply))
        result = fail_memory(&error);
    if (result) {
        rpc_fail(call, error.text);
        free_gputrace(gputrace);
    } else {
        resume_in(gputrace, 0);
    }
}
