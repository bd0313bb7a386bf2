/* Creates the parts of the dynolog front end, and routes dyno's calls to them. */
#include "plugin/frontends/dynolog/dynolog.h"

#include "plugin/frontends/dynolog/kineto/gputrace.h"
#include "plugin/frontends/dynolog/kineto/relay_poll.h"
#include "plugin/frontends/dynolog/msmonitor/msmonitor.h"

struct dynolog {
    struct recorder *recorder;
    struct pollers *pollers;
    struct kineto_requests requests;

    /* Only when replacing dynolog. */
    struct rpc_server *rpc;
    struct msmonitor msmonitor;
    struct gputraces gputraces;
};

static void get_status(void *context, struct rpc_call *call, json_object *request)
{
    const struct dynolog *dynolog = context;
    const struct viewer *viewer = &rpc_call_caller(call)->viewer;
    json_object *reply = json_object_new_object();

    rpc_add_number(reply, "status", 1);
    msmonitor_add_status(&dynolog->msmonitor, viewer, reply);
    pollers_add_status(dynolog->pollers, viewer, reply);
    kineto_requests_add_status(&dynolog->requests, viewer, reply);
    rpc_reply(call, reply);
}

static void get_version(void *context, struct rpc_call *call, json_object *request)
{
    json_object *reply = json_object_new_object();

    rpc_add_text(reply, "version", "rankscope " RANKSCOPE_VERSION);
    rpc_reply(call, reply);
}

/* DCGM is NVIDIA's GPU monitor. This is the reply of a dynolog that does not monitor GPUs. */
static void decline_dcgm(void *context, struct rpc_call *call, json_object *request)
{
    rpc_reply(call, json_tokener_parse("{\"status\":false}"));
}

static void set_request(void *context, struct rpc_call *call, json_object *request)
{
    struct dynolog *dynolog = context;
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
        msmonitor_handle(&dynolog->msmonitor, call, request, &config);
    else
        gputrace_start(&dynolog->gputraces, call, request, &config);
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

static int replace_dynolog(struct dynolog *dynolog, struct service *service, error_text *error)
{
    const struct config *config = service->registry->config;
    const char *sockets =
        *config->dynolog_sockets ? config->dynolog_sockets : secure_getenv("KINETO_IPC_SOCKET_DIR");

    dynolog->msmonitor = (struct msmonitor){.service = service, .recorder = dynolog->recorder};
    dynolog->gputraces.requests = &dynolog->requests;
    int result = rpc_server_new(&dynolog->rpc, service, handlers, dynolog, error);
    if (!result)
        result = fabric_new(&dynolog->gputraces.fabric, &dynolog->requests, sockets ?: "", error);
    if (!result)
        log_info(service->registry->log, "dynolog: dyno is answered on port %u",
                 rpc_server_port(dynolog->rpc));
    return result;
}

int dynolog_new(struct dynolog **out, struct service *service, error_text *error)
{
    struct dynolog *dynolog = *out = calloc(1, sizeof(*dynolog));

    if (!dynolog)
        return fail_memory(error);
    dynolog->recorder = recorder_new(service);
    dynolog->pollers = pollers_new(service);
    dynolog->requests =
        (struct kineto_requests){service, dynolog->pollers, dynolog->recorder, NULL};
    if (!dynolog->recorder || !dynolog->pollers)
        return fail_memory(error);
    return service->registry->config->dynolog ? replace_dynolog(dynolog, service, error) : 0;
}

void dynolog_free(struct dynolog *dynolog)
{
    if (!dynolog)
        return;
    msmonitor_close(&dynolog->msmonitor);
    gputraces_close(&dynolog->gputraces);
    fabric_free(dynolog->gputraces.fabric);
    rpc_server_free(dynolog->rpc);
    kineto_requests_close(&dynolog->requests);
    recorder_free(dynolog->recorder);
    pollers_free(dynolog->pollers);
    free(dynolog);
}

int dynolog_on_relayed_poll(struct dynolog *dynolog, const struct peer *peer,
                            const Rankscope__V1__DynologPoll *request, error_text *error)
{
    return relay_poll_handle(&dynolog->requests, peer, request, error);
}
