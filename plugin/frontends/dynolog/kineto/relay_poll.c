/* Checks the relay's report of a poll, and tracks the config that dynolog gave in answer. */
#include "plugin/frontends/dynolog/kineto/relay_poll.h"

#include "plugin/core/proc.h"

#include <unistd.h>

#define MAX_AGE_NS (600 * SECOND_NS)
/* A monitor that has just started needs this long to know the trainers; agents take 2 s. */
#define STARTUP_NS (4 * SECOND_NS)
#define LEAD_NS (500 * MS_NS)

static bool may_report(const struct service *service, const struct peer *peer, pid_t pid)
{
    if (container_is_host(&peer->container) &&
        (peer->uid == geteuid() || peer->uid == service->registry->config->dynolog_user))
        return true;
    return peer_may_watch(peer, pid);
}

/* The pid may have been reused while the report was on its way. */
static bool existed_at_poll(pid_t pid, int64_t age_ns)
{
    int64_t tick_ns = SECOND_NS / sysconf(_SC_CLK_TCK);
    struct proc_stat stat;

    return proc_stat(pid, pid, &stat) && !stat.has_ended &&
           (int64_t)stat.start_ticks * tick_ns <= clock_ns(CLOCK_BOOTTIME) - age_ns + tick_ns;
}

/* The latest time at which a trace can begin and still cover Kineto's window. */
static int64_t deadline_unix_ns(const struct kineto_options *options, int64_t unix_ns)
{
    /* A start time that Kineto refuses is reported as too late, and not as a missed deadline. */
    if (options->iterations || kineto_options_are_late(options, unix_ns))
        return unix_ns + KINETO_SLACK_NS;
    return options->start_unix_ns ?: unix_ns + KINETO_SLACK_NS + options->warmup_ns;
}

static int track_request(struct kineto_requests *requests, const struct poller *poller,
                         const struct kineto_options *options, int64_t unix_ns, error_text *error)
{
    struct kineto_output file;
    const struct kineto_request_params params = {
        .poller = poller, .options = options, .file = &file};
    int64_t now_ns = clock_ns(CLOCK_REALTIME), deadline_ns = deadline_unix_ns(options, unix_ns);
    struct kineto_request *request;

    if (now_ns > deadline_ns)
        return fail(error, -EINVAL, "its window had begun before the monitor heard of it");
    if (!poller->is_classified && !poller_trainer(poller) &&
        now_ns < MIN(deadline_ns - LEAD_NS, unix_ns + STARTUP_NS))
        return fail(error, -EAGAIN, "the monitor does not yet know its rank");
    kineto_output_init(&file, &poller->ancestry, options);
    int result = kineto_request_new(&request, requests, &params, error);
    if (result)
        return result;
    if (kineto_options_are_late(options, unix_ns))
        kineto_request_on_too_late(request);
    else
        kineto_request_on_delivered(request, unix_ns, options->start_unix_ns, NULL);
    return 0;
}

int relay_poll_handle(struct kineto_requests *requests, const struct peer *peer,
                      const Rankscope__V1__DynologPoll *message, error_text *error)
{
    int64_t now_ns = clock_ns(CLOCK_REALTIME);
    int64_t unix_ns = message->unix_ns ? MIN(message->unix_ns, now_ns) : now_ns;
    pid_t pid = (pid_t)MIN(message->pid, INT32_MAX);
    /* The relay reports a poll that got a config twice, first without the config. That first report
     * may have gone to an earlier monitor. */
    const struct poll_event poll = {pid, message->job_id, monotonic_ns(),
                                    .is_busy = !(message->mask & POLL_PROFILER_IS_FREE),
                                    .is_repeat = message->config.len};
    struct poller *poller;

    if (!peer->pid || proc_own_thread_id(peer->pid, 0))
        return fail(error, -EPERM,
                    "dynolog's pids mean other processes to the monitor; run both in one PID "
                    "namespace");
    if (unix_ns < now_ns - MAX_AGE_NS)
        return fail(error, -EINVAL, "the poll is more than ten minutes old");
    if (!pid || !existed_at_poll(pid, now_ns - unix_ns))
        return fail(error, -ENOENT, "process %d has ended", pid);
    if (!may_report(requests->service, peer, pid))
        return fail(error, -EPERM,
                    "user %u may not speak for another's process; give the monitor "
                    "--dynolog-user %u if that is dynolog's user",
                    peer->uid, peer->uid);
    int result = pollers_on_poll(requests->pollers, &poll, &poller, error);
    if (result || !message->config.len)
        return result;

    struct kineto_options options;
    struct kineto_config config;
    result = kineto_config_parse(&config, (char *)message->config.data, message->config.len, error);
    if (!result)
        result = kineto_options_read(&options, &config, error);
    if (!result)
        result = track_request(requests, poller, &options, unix_ns, error);
    kineto_config_free(&config);
    return result;
}
