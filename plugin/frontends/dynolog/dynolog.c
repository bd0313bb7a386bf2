/* The calls that dyno makes, and what they are wired to. */
#include "plugin/frontends/dynolog/dynolog.h"

#include "plugin/frontends/dynolog/kineto/gputrace.h"
#include "plugin/frontends/dynolog/kineto/outcomes.h"
#include "plugin/frontends/dynolog/msmonitor/msmonitor.h"

struct dynolog_frontend {
    struct service *service;
    struct rpc_server *rpc;
    struct msmonitor *msmonitor;
    struct fabric *fabric;
    struct gputraces gputraces;
};

static void get_status(void *context, struct rpc_call *call, json_object *request)
{
    const struct dynolog_frontend *frontend = context;
    json_object *reply = json_object_new_object();

    rpc_add_number(reply, "status", 1);
    msmonitor_add_status(frontend->msmonitor, &rpc_call_caller(call)->viewer, reply);
    outcomes_add_status(reply, frontend->service, &rpc_call_caller(call)->viewer);
    rpc_reply(call, reply);
}

static void get_version(void *context, struct rpc_call *call, json_object *request)
{
    json_object *reply = json_object_new_object();

    rpc_add_text(reply, "version", "rankscope " RANKSCOPE_VERSION);
    rpc_reply(call, reply);
}

/* As dynolog answers when it does not monitor GPUs. */
static void decline_dcgm(void *context, struct rpc_call *call, json_object *request)
{
    rpc_reply(call, json_tokener_parse("{\"status\":false}"));
}

static void set_request(void *context, struct rpc_call *call, json_object *request)
{
    struct dynolog_frontend *frontend = context;
    json_object *text = json_object_object_get(request, "config");
    struct kineto_config config;
    error_text error;

    if (!json_object_is_type(text, json_type_string)) {
        rpc_fail(call, "\"config\" must be a string");
        return;
    }
    if (kineto_config_parse(&config, json_object_get_string(text),
                            (size_t)json_object_get_string_len(text), &error))
        rpc_fail(call, error.text);
    else if (msmonitor_is_request(&config))
        msmonitor_handle(frontend->msmonitor, call, request, &config);
    else
        gputrace_start(&frontend->gputraces, call, request, &config);
    kineto_config_free(&config);
}

static const struct rpc_handler handlers[] = {
    {"getStatus", get_status},
    {"getVersion", get_version},
    {"setKinetOnDemandRequest", set_request},
    {"dcgmProfPause", decline_dcgm},
    {"dcgmProfResume", decline_dcgm},
    {0},
};

int dynolog_frontend_new(struct dynolog_frontend **out, struct service *service, error_text *error)
{
    const struct config *config = service->registry->config;
    const char *sockets =
        *config->dynolog_sockets ? config->dynolog_sockets : secure_getenv("KINETO_IPC_SOCKET_DIR");
    struct dynolog_frontend *frontend;
    int result;

    if (!config->dynolog)
        return 0;
    frontend = calloc(1, sizeof(*frontend));
    if (!frontend)
        return fail_memory(error);
    frontend->service = service;
    frontend->msmonitor = msmonitor_new(service);
    result = !frontend->msmonitor ? fail_memory(error)
                                  : rpc_server_new(&frontend->rpc, service, config->dynolog_address,
                                                   config->dynolog_port, handlers, frontend, error);
    if (!result)
        result = fabric_new(&frontend->fabric, service, sockets ?: "", error);
    frontend->gputraces = (struct gputraces){.service = service, .fabric = frontend->fabric};
    if (result) {
        dynolog_frontend_free(frontend);
        return result;
    }
    log_info(service->registry->log, "dynolog: dyno is answered on port %u",
             rpc_server_port(frontend->rpc));
    *out = frontend;
    return 0;
}

void dynolog_frontend_free(struct dynolog_frontend *frontend)
{
    if (!frontend)
        return;
    msmonitor_free(frontend->msmonitor);
    gputraces_close(&frontend->gputraces);
    fabric_free(frontend->fabric);
    rpc_server_free(frontend->rpc);
    free(frontend);
}
