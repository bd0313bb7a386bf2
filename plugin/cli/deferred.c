/*
 * Loads the client and monitor libraries at their first call. They bring in eight more, whose
 * loading would be a quarter of the time that a command takes on a small file.
 *
 * The command is still linked with both, as needed: a function that is missing here only costs
 * that.
 */
#include "plugin/cli/common/cli.h"

#include <dlfcn.h>
#include <limits.h>
#include <rankscope/agent.h>
#include <rankscope/client.h>
#include <rankscope/monitor.h>
#include <stdio.h>
#include <string.h>

/* For when dlopen() is wrapped, as by a sanitizer, and so does not use the command's run path. */
static void *open_beside_agent(const char *library)
{
    char path[PATH_MAX];
    Dl_info agent;
    const char *slash = dladdr(rankscope_flush, &agent) ? strrchr(agent.dli_fname, '/') : NULL;

    snprintf(path, sizeof(path), "%.*s%s", slash ? (int)(slash + 1 - agent.dli_fname) : 0,
             slash ? agent.dli_fname : "", library);
    return dlopen(path, RTLD_NOW);
}

static void *find(const char *library, const char *name)
{
    void *handle = dlopen(library, RTLD_NOW), *function;

    if (!handle)
        handle = open_beside_agent(library);
    function = handle ? dlsym(handle, name) : NULL;
    if (!function)
        cli_die("%s; install rankscope and the libraries that it needs", dlerror());
    return function;
}

#define CLIENT(function) ((typeof(function) *)find("librankscope-client.so.1", #function))
#define MONITOR(function) ((typeof(function) *)find("librankscope-monitor.so.1", #function))

int rankscope_client_open(struct rankscope_client **client,
                          const struct rankscope_client_options *options, error_text *error)
{
    return CLIENT(rankscope_client_open)(client, options, error);
}

void rankscope_client_close(struct rankscope_client *client)
{
    CLIENT(rankscope_client_close)(client);
}

int rankscope_client_troubles(struct rankscope_client *client,
                              void (*visit)(void *context, const char *line), void *context,
                              error_text *error)
{
    return CLIENT(rankscope_client_troubles)(client, visit, context, error);
}

int rankscope_client_list(struct rankscope_client *client,
                          void (*visit)(void *context, const struct rankscope_trainer_status *),
                          void *context, error_text *error)
{
    return CLIENT(rankscope_client_list)(client, visit, context, error);
}

int rankscope_client_features(struct rankscope_client *client,
                              void (*visit)(void *context, const struct rankscope_feature *),
                              void *context, error_text *error)
{
    return CLIENT(rankscope_client_features)(client, visit, context, error);
}

int rankscope_client_attach(struct rankscope_client *client,
                            const struct rankscope_attachment *attachment, error_text *error)
{
    return CLIENT(rankscope_client_attach)(client, attachment, error);
}

int rankscope_trace_start(struct rankscope_client *client,
                          const struct rankscope_trace_request *request, error_text *error)
{
    return CLIENT(rankscope_trace_start)(client, request, error);
}

int rankscope_trace_next(struct rankscope_client *client, const struct rankscope_page **page,
                         error_text *error)
{
    return CLIENT(rankscope_trace_next)(client, page, error);
}

int rankscope_trace_stop(struct rankscope_client *client, error_text *error)
{
    return CLIENT(rankscope_trace_stop)(client, error);
}

int rankscope_page_read(const struct rankscope_page *page, rankscope_activity_fn visit,
                        void *context, error_text *error)
{
    return CLIENT(rankscope_page_read)(page, visit, context, error);
}

int rankscope_monitor_start(struct rankscope_monitor **monitor,
                            const struct rankscope_monitor_options *options, error_text *error)
{
    return MONITOR(rankscope_monitor_start)(monitor, options, error);
}

void rankscope_monitor_stop(struct rankscope_monitor *monitor)
{
    MONITOR(rankscope_monitor_stop)(monitor);
}
