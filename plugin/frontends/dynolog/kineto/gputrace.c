/*
 * Sends the config to the selected processes one by one. dyno prints a file name for each pid in
 * "processesMatched", so we list there only the processes whose config was queued.
 */
#include "plugin/frontends/dynolog/kineto/gputrace.h"

#include "plugin/core/events.h"
#include "plugin/frontends/dynolog/background_task.h"
#include "plugin/frontends/dynolog/kineto/selection.h"

#include <stdio.h>
#include <sys/random.h>

#define RETRY_NS (5 * MS_NS)
#define TIMEOUT_NS (3 * SECOND_NS)
#define MAX_OUTCOMES 1024
#define MAX_LINES_BYTES (KINETO_MAX_CONFIG_BYTES + sizeof("\n"))
#define FOLDER_TIMEOUT_TEXT "the file's folder did not answer within 3 s"

/* One call that has no reply yet. */
struct gputrace {
    struct gputrace *prev, *next;
    struct gputraces *owner;
    struct service *service;
    struct pollers *pollers;
    struct rpc_call *call;
    struct selection selection;
    struct kineto_options options;
    char log_file[PATH_MAX];
    /* The config, in two parts. The lines that name the file are sent first, because Kineto stops
     * at a line that it refuses, and still acts on the lines before it. */
    char file_lines[MAX_LINES_BYTES], other_lines[MAX_LINES_BYTES];
    error_text owner_only_reason; /* why other users' trainers may not get this config, or "" */
    error_text warning;           /* why some versions of Kineto would drop this config, or "" */
    bool has_trace_id;

    struct buffer candidates;
    size_t at; /* the candidate that is being checked */
    struct event *timer;
    struct background_task *check;
    int64_t deadline_ns, shared_start_ns;
    uint64_t polls_before; /* polls answered before this call, which must be processed first */
    tenant_id checked_tenant;
    struct table stuck_users; /* users whose folder timed out, by tenant_id */

    json_object *reply;
    int64_t triggered, counted, busy, over_limit, refused;
    error_text first_refusal;
};

static void free_gputrace(struct gputrace *gputrace)
{
    DL_DELETE(gputrace->owner->pending, gputrace);
    background_task_cancel(gputrace->check);
    event_destroy(gputrace->timer);
    buffer_free(&gputrace->selection.pids);
    buffer_free(&gputrace->candidates);
    table_clear(&gputrace->stuck_users);
    json_object_put(gputrace->reply);
    free(gputrace);
}

void gputraces_close(struct gputraces *gputraces)
{
    struct gputrace *gputrace, *next;

    DL_FOREACH_SAFE(gputraces->pending, gputrace, next)
        free_gputrace(gputrace);
}

static void finish(struct gputrace *gputrace, const char *reason)
{
    rpc_add_number(gputrace->reply, "activityProfilersBusy", gputrace->busy);
    if (*reason) {
        rpc_add_text(gputrace->reply, "reason", reason);
        log_info_for(gputrace->service->registry->log, viewer_tenant(&gputrace->selection.viewer),
                     "dynolog: user %d asks for job id %lld, and %lld are triggered: %s",
                     (int)gputrace->selection.viewer.uid, (long long)gputrace->selection.job_id,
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
                 (long long)gputrace->over_limit, (long long)gputrace->selection.limit);
    if (gputrace->refused)
        snprintf(refused, sizeof(refused), "; %lld refused: ", (long long)gputrace->refused);
    snprintf(reason, sizeof(reason), "%s%s%s%s%s%s", busy, limit, refused,
             gputrace->first_refusal.text, *gputrace->warning.text ? "; " : "",
             gputrace->warning.text);
    finish(gputrace, reason + strspn(reason, "; "));
}

static const struct candidate *current(const struct gputrace *gputrace)
{
    return (const struct candidate *)gputrace->candidates.data + gputrace->at;
}

static void skip(struct gputrace *gputrace, const char *state, const char *note)
{
    const struct candidate *candidate = current(gputrace);

    if (gputrace->at < MAX_OUTCOMES)
        rpc_append(gputrace->reply, "outcomes",
                   kineto_outcome_new(candidate->pid, candidate->rank, state, note));
    gputrace->at++;
}

static void refuse(struct gputrace *gputrace, const char *why)
{
    if (!gputrace->refused++)
        error_format(&gputrace->first_refusal, "%s", why);
    skip(gputrace, "refused", why);
}

static int64_t next_poll_unix_ns(const struct poller *poller)
{
    int64_t due_ns = poller->polled_ns + (poller->period_ns ?: DEFAULT_POLL_PERIOD_NS);

    return clock_ns(CLOCK_REALTIME) + MAX(due_ns - monotonic_ns(), 0);
}

/* For another user's trainer, the file must lie under `dynolog_dir`. */
static int confine(const struct gputrace *gputrace, struct kineto_output *file, error_text *error)
{
    const struct config *config = gputrace->service->registry->config;
    char path[PATH_MAX];

    if (*gputrace->owner_only_reason.text)
        return fail(error, -EPERM, "%s", gputrace->owner_only_reason.text);
    int result = recording_locate(config, file->pid, config->dynolog_dir, path, error);
    snprintf(file->confined_to, sizeof(file->confined_to), "%.1023s", path);
    if (!result)
        result = recording_locate(config, file->pid, file->path, path, error);
    memcpy(file->path, path, sizeof(path));
    return result;
}

/* The checks that need no access to the file system. Fills in `file`. */
static int prepare(const struct gputrace *gputrace, const struct poller *poller,
                   struct kineto_output *file, error_text *error)
{
    const struct rpc_caller *caller = rpc_call_caller(gputrace->call);
    const struct kineto_options *options = &gputrace->options;

    if (!poller)
        return fail(error, -ESRCH, "the process has ended");
    if (poller_is_silent(poller))
        return fail(error, -ETIMEDOUT, "the process has not polled for %lld s; is it stopped?",
                    (long long)((monotonic_ns() - poller->polled_ns) / SECOND_NS));
    int64_t poll_ns = next_poll_unix_ns(poller);
    if (kineto_options_are_late(options, poll_ns))
        return fail(
            error, -ETIME,
            "Kineto would drop this start time, which must follow its next poll and its "
            "warm-up; give 0, or a time at least %lld s from now, in Unix milliseconds",
            (long long)((poll_ns - clock_ns(CLOCK_REALTIME) + options->warmup_ns) / SECOND_NS + 3));
    if (gputrace->triggered && options->log_file && !strstr(options->log_file, ".json"))
        return fail(error, -EEXIST,
                    "every process would write the same file; end its name in .json");
    kineto_output_init(file, &poller->ancestry, options);
    return caller->is_known && caller->peer.uid == file->uid ? 0 : confine(gputrace, file, error);
}

static int trigger(struct gputrace *gputrace, const struct kineto_output *file, error_text *error)
{
    const struct poller *poller = pollers_find(gputrace->pollers, file->pid);
    const struct candidate *candidate = current(gputrace);
    struct kineto_request_params params = {poller, &gputrace->options, file,
                                           gputrace->shared_start_ns,
                                           .note = gputrace->warning.text};
    struct kineto_request *request;
    char id[48] = "", name[96] = "", *text;
    uint64_t number = 0;

    if (!poller || poller->ancestry.uid != file->uid ||
        kineto_requests_is_busy(gputrace->owner->requests, poller))
        return fail(error, -EBUSY, "the process has just ended, or taken another request");
    if (!gputrace->has_trace_id && getrandom(&number, sizeof(number), GRND_NONBLOCK) > 0)
        snprintf(id, sizeof(id), "REQUEST_TRACE_ID=%llu\n", (unsigned long long)number);
    /* A Kineto without memory snapshots would write to the config's file name, which was not
     * checked. So override that name with the checked path. */
    if (*file->confined_to && !gputrace->options.log_file && gputrace->options.is_memory_snapshot)
        snprintf(name, sizeof(name), "ACTIVITIES_LOG_FILE=%.64s\n", file->path);
    if (asprintf(&text, "%s%s%s%s", gputrace->file_lines, name, gputrace->other_lines, id) < 0)
        return fail_memory(error);
    if (file->is_inaccessible)
        params.note = "the monitor may not check that the folder can be written";
    int result = fabric_submit(gputrace->owner->fabric, params, text, &request, error);
    free(text);
    if (result)
        return result;
    gputrace->triggered++;
    gputrace->counted += candidate->is_counted;
    rpc_append(gputrace->reply, "processesMatched", json_object_new_int(candidate->own_pid));
    rpc_append(gputrace->reply, "activityProfilersTriggered",
               json_object_new_int(candidate->own_pid));
    rpc_append(gputrace->reply, "outcomes", kineto_request_outcome(request));
    gputrace->at++;
    return 0;
}

/* Skips this user's processes only, as the folder that hangs may be that user's own mount. */
static void give_up_on_user(struct gputrace *gputrace)
{
    table_add(&gputrace->stuck_users, &gputrace->checked_tenant, sizeof(tenant_id),
              sizeof(struct entry));
    refuse(gputrace, FOLDER_TIMEOUT_TEXT);
    gputrace->deadline_ns = monotonic_ns() + TIMEOUT_NS;
}

static bool is_stuck(const struct gputrace *gputrace, const struct poller *poller)
{
    tenant_id tenant = proc_ancestry_tenant(&poller->ancestry);

    return table_find(&gputrace->stuck_users, &tenant, sizeof(tenant));
}

static void on_checked(void *context, const void *data)
{
    struct gputrace *gputrace = context;
    const struct kineto_output *file = data;
    error_text error;

    gputrace->check = NULL;
    if (!file) {
        give_up_on_user(gputrace);
    } else if (file->result || trigger(gputrace, file, &error)) {
        refuse(gputrace, file->result ? file->error.text : error.text);
        kineto_output_release(file, gputrace->service->events);
    }
    gputrace->deadline_ns = monotonic_ns() + TIMEOUT_NS;
    timer_add(gputrace->timer, 0);
}

static void check_candidate(struct gputrace *gputrace)
{
    const struct poller *poller = pollers_find(gputrace->pollers, current(gputrace)->pid);
    struct kineto_output file;
    error_text error;

    if (poller && kineto_requests_is_busy(gputrace->owner->requests, poller)) {
        gputrace->busy++;
        skip(gputrace, "busy", "");
    } else if (poller && is_stuck(gputrace, poller)) {
        refuse(gputrace, FOLDER_TIMEOUT_TEXT);
    } else if (prepare(gputrace, poller, &file, &error)) {
        refuse(gputrace, error.text);
    } else {
        gputrace->checked_tenant = kineto_output_tenant(&file);
        gputrace->check = background_task_start(
            gputrace->service->events,
            &(struct background_task_options){kineto_output_check, &file, sizeof(file), on_checked,
                                              gputrace, gputrace->checked_tenant});
        if (gputrace->check)
            return;
        if (monotonic_ns() > gputrace->deadline_ns)
            give_up_on_user(gputrace);
        timer_add(gputrace->timer, RETRY_NS);
        return;
    }
    timer_add(gputrace->timer, 0);
}

/* Picks the earliest start time that the last process to poll can still meet. */
static void choose_shared_start(struct gputrace *gputrace)
{
    const struct kineto_options *options = &gputrace->options;
    const struct table *pollers = pollers_table(gputrace->pollers);
    int64_t last_ns = 0;

    if (options->start_unix_ns || options->iterations || options->is_memory_snapshot ||
        gputrace->candidates.size == sizeof(struct candidate))
        return;
    BUFFER_EACH(const struct candidate, candidate, &gputrace->candidates) {
        int64_t poll_ns = next_poll_unix_ns(table_find(pollers, &candidate->pid, sizeof(pid_t)));

        last_ns = MAX(last_ns, poll_ns);
    }
    gputrace->shared_start_ns = (last_ns + options->warmup_ns + KINETO_SLACK_NS) / MS_NS * MS_NS;
}

/* Checks one process in each turn of the event loop, so that other events are handled meanwhile. */
static void advance(evutil_socket_t fd, short what, void *context)
{
    struct gputrace *gputrace = context;
    const struct selection *selection = &gputrace->selection;
    error_text error;

    if (!gputrace->candidates.size) {
        bool has_backlog = fabric_polls_processed(gputrace->owner->fabric) < gputrace->polls_before;
        bool is_ready = !has_backlog && selection_is_ready(selection, gputrace->pollers);

        if (!is_ready && monotonic_ns() < gputrace->deadline_ns) {
            timer_add(gputrace->timer, RETRY_NS);
            return;
        }
        if (selection_list(selection, gputrace->pollers, &gputrace->candidates, &error)) {
            finish(gputrace, error.text);
            return;
        }
        gputrace->deadline_ns = monotonic_ns() + TIMEOUT_NS;
        choose_shared_start(gputrace);
    }
    while (gputrace->at < BUFFER_COUNT(&gputrace->candidates, struct candidate)) {
        bool has_room = gputrace->counted < selection->limit || !current(gputrace)->is_counted;

        if (selection->limit && has_room) {
            check_candidate(gputrace);
            return;
        }
        gputrace->over_limit++;
        skip(gputrace, "over-limit", "");
    }
    summarize(gputrace);
}

/* Sets `reason` if the config is unsafe for another user's trainer. The file's name must be
 * predictable, but Kineto's versions differ on where the pid goes unless it ends in plain .json. */
static void check_owner_only(const struct kineto_config *config, error_text *reason)
{
    const char *key = kineto_config_unknown_key(config);
    const char *name = kineto_config_get(config, "ACTIVITIES_LOG_FILE");
    const char *suffix = name ? strstr(name, ".json") : NULL;

    if (key)
        error_format(reason, "only the trainer's own user may set %.64s", key);
    else if (name && (*name != '/' || !suffix || strcmp(suffix, ".json") != 0))
        error_format(
            reason,
            "for another user's trainer, the file must begin with / and end in its only .json");
    else if (name && strstr(name, ".pt.trace.json"))
        error_format(reason,
                     "for another user's trainer, the file may not end in .pt.trace.json, where "
                     "versions of Kineto differ in the name that they write; end it in .json");
}

/* The text is written anew from what was parsed, so Kineto reads only what has been checked. */
static int read_config(struct gputrace *gputrace, const struct kineto_config *config,
                       error_text *error)
{
    int result = kineto_options_read(&gputrace->options, config, error);

    if (!result)
        result = kineto_config_check_effect(config, &gputrace->warning, error);
    if (result)
        return result;
    if (gputrace->options.log_file) {
        snprintf(gputrace->log_file, sizeof(gputrace->log_file), "%s", gputrace->options.log_file);
        gputrace->options.log_file = gputrace->log_file;
    }
    gputrace->has_trace_id = kineto_config_get(config, "REQUEST_TRACE_ID");
    check_owner_only(config, &gputrace->owner_only_reason);
    BUFFER_EACH(const struct kineto_line, line, &config->lines) {
        bool names_file =
            !strcmp(line->key, "ACTIVITIES_LOG_FILE") || !strcmp(line->key, "PROFILE_MEMORY");
        char *text = names_file ? gputrace->file_lines : gputrace->other_lines;
        size_t used = strlen(text);

        /* The fabric thread adds the start time. */
        if (strcmp(line->key, "PROFILE_START_TIME") != 0)
            snprintf(text + used, MAX_LINES_BYTES - used, "%s=%s\n", line->key, line->value);
    }
    return 0;
}

void gputrace_start(struct gputraces *gputraces, struct rpc_call *call, json_object *request,
                    const struct kineto_config *config)
{
    struct gputrace *gputrace = calloc(1, sizeof(*gputrace));
    error_text error;

    if (!gputrace) {
        rpc_fail(call, "out of memory");
        return;
    }
    gputrace->owner = gputraces;
    gputrace->service = gputraces->requests->service;
    gputrace->pollers = gputraces->requests->pollers;
    gputrace->call = call;
    gputrace->polls_before = fabric_polls_answered(gputraces->fabric);
    gputrace->deadline_ns = monotonic_ns() + TIMEOUT_NS;
    gputrace->timer = evtimer_new(gputrace->service->events, advance, gputrace);
    gputrace->reply = json_tokener_parse(
        "{\"activityProfilersBusy\":0,\"activityProfilersTriggered\":[],\"eventProfilersBusy\":0,"
        "\"eventProfilersTriggered\":[],\"processesMatched\":[],\"outcomes\":[]}");
    DL_APPEND(gputraces->pending, gputrace);
    int result = selection_read(&gputrace->selection, rpc_call_caller(call), request, &error);
    if (!result)
        result = read_config(gputrace, config, &error);
    if (!result && !(gputrace->timer && gputrace->reply))
        result = fail_memory(&error);
    if (result) {
        rpc_fail(call, error.text);
        free_gputrace(gputrace);
    } else {
        timer_add(gputrace->timer, 0);
    }
}
