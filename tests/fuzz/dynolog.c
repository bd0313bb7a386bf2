/*
 * Fuzzes both of dynolog's protocols. Each piece begins with a byte for its kind. The target `dyno`
 * has only requests, after one valid poll; `fabric` also has datagrams and relayed polls.
 */
#include "plugin/helpers/relay/poll.h"
#include "tests/fuzz/rig.h"

#include <json-c/json.h>

#define POLL_BYTES 60
#define MAX_PIECES 8

enum piece {
    JSON,     /* a whole request */
    CONFIG,   /* the text of one */
    OVERSIZE, /* only a length */
    DATAGRAM,
    NOTE, /* the length of its poll, and the datagrams */
    PIECES
};

static const struct {
    uint64_t size;
    char type[32];
    int32_t mask, pid_count;
    int64_t job_id;
    int32_t pid;
} valid_poll = {20, "req", 2, 1, 7, 1};

static void ask_with_config(struct input config)
{
    json_object *request = json_tokener_parse(
        "{\"fn\":\"setKinetOnDemandRequest\",\"job_id\":7,\"pids\":[0],\"process_limit\":3}");
    const char *text;

    json_object_object_add(request, "config",
                           json_object_new_string_len((const char *)config.data, (int)config.size));
    text = json_object_to_json_string(request);
    rig_ask_as_dyno((uint32_t)strlen(text), (struct input){(const uint8_t *)text, strlen(text)});
    json_object_put(request);
}

static void relay(struct input piece)
{
    struct note note = {.pid = 1, .poll_size = (uint32_t)take_number(&piece, 1)};
    uint8_t *bytes = copy_bytes(piece);
    Rankscope__V1__DynologPoll request;

    if (note.poll_size <= piece.size && poll_read(&note, bytes, piece.size, &request))
        rig_call(RANKSCOPE__V1__REQUEST__CALL_DYNOLOG_POLL, &request);
    free(bytes);
}

static void play(struct input input, unsigned kinds)
{
    for (int i = 0; i < MAX_PIECES && input.size; i++) {
        struct input piece = take_piece(&input);
        unsigned kind = take_number(&piece, 1) % kinds;

        if (kind == JSON)
            rig_ask_as_dyno((uint32_t)piece.size, piece);
        else if (kind == CONFIG)
            ask_with_config(piece);
        else if (kind == OVERSIZE)
            rig_ask_as_dyno((uint32_t)take_number(&piece, 4) | 1 << 17, (struct input){0});
        else if (kind == DATAGRAM)
            rig_send_datagram(piece);
        else
            relay(piece);
    }
}

static void run_dyno(struct input input)
{
    rig_start(true);
    rig_send_datagram((struct input){(const uint8_t *)&valid_poll, POLL_BYTES});
    play(input, DATAGRAM);
    rig_stop();
}

static void run_fabric(struct input input)
{
    rig_start(true);
    play(input, PIECES);
    rig_stop();
}

static void seed_piece(enum piece kind, const char *text)
{
    seed_number(kind, 1);
    seed_text("%s" PIECE_END, text);
}

static void seed_dyno(void)
{
    seed_piece(JSON, "{\"fn\":\"setKinetOnDemandRequest\",\"job_id\":7,\"pids\":[0,1],"
                     "\"process_limit\":1,\"config\":\"ACTIVITIES_LOG_FILE=a.json\\n"
                     "PROFILE_START_TIME=0\\nACTIVITIES_DURATION_MSECS=500\"}");
    seed_piece(JSON, "{\"fn\":\"getStatus\"}");
    seed_end();
    seed_piece(CONFIG, "PROFILE_START_ITERATION=0\nACTIVITIES_ITERATIONS=2 # two\n"
                       "PROFILE_WITH_STACK=true\nACTIVITY_TYPES=cpu_op, new\nPROFILE_MEMORY=no");
    seed_end();
    seed_piece(CONFIG, "NPU_MONITOR_START=true\nREPORT_INTERVAL_S=5\nDURATION=1.5\n"
                       "MSPTI_ACTIVITY_KIND=Marker,Hccl\nNPU_MONITOR_LOG_FILE=out\n"
                       "NPU_MONITOR_EXPORT_TYPE=Jsonl\nNPU_MONITOR_FILTER=Kernel:a,b;API:c");
    seed_piece(CONFIG, "NPU_MONITOR_START=false\nJSONL_ROTATE_LOG_FILES=-1");
    seed_piece(CONFIG, "NPU_MONITOR_STOP=true");
    seed_piece(JSON, "{\"fn\":\"getStatus\"}");
    seed_end();
    seed_piece(CONFIG, "PROFILE_START_STEP=5\nPROFILE_START_ITERATION=0\nACTIVITIES_ITERATIONS=2\n"
                       "ACTIVITIES_LOG_FILE=out\nPROFILE_ACTIVITIES=CPU\nPROFILE_RANK_LIST=0, 1\n"
                       "PROFILE_L2_CACHE=false");
    seed_end();
}

static void seed_poll(const char *type)
{
    seed_number(DATAGRAM, 1);
    seed_number(valid_poll.size, 8);
    seed_text("%s", type);
    seed_bytes((const char *)&valid_poll + 8 + strlen(type), POLL_BYTES - 8 - strlen(type));
    seed_text(PIECE_END);
}

static void seed_fabric(void)
{
    seed_poll("ctxt");
    seed_poll("req");
    seed_end();
    seed_poll("req");
    seed_piece(CONFIG, "ACTIVITIES_LOG_FILE=a.json\nACTIVITIES_WARMUP_PERIOD_SECS=1");
    seed_poll("req");
    seed_piece(JSON, "{\"fn\":\"getStatus\"}");
    seed_end();
    seed_number(NOTE | POLL_BYTES << 8, 2);
    seed_bytes(&valid_poll, POLL_BYTES);
    seed_bytes(&valid_poll, NOTE_HEADER_BYTES);
    seed_text("ACTIVITIES_LOG_FILE=a.pt.trace.json\nPROFILE_START_TIME=0");
    seed_end();
}

const struct target dyno_target = {"dyno", run_dyno, seed_dyno};
const struct target fabric_target = {"fabric", run_fabric, seed_fabric};
