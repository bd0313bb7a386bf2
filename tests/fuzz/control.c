/*
 * Both ends of the control socket: the monitor reading requests, and the agent reading replies. A
 * piece is a message, which gets its frame unless it begins with 1, as a frame does.
 */
#include "ipc/agent/agent.h"
#include "ipc/agent/registration.h"
#include "ipc/transport/sp.h"
#include "proto/codec/wire.h"
#include "tests/fuzz/rig.h"

#include <sys/socket.h>
#include <unistd.h>

/* The agent's first call has the id of a Register, and all later ones that of a Poll. */
static struct buffer stream_of(struct input input, const char *greeting)
{
    struct buffer stream = {0};

    if (!input.size || *input.data)
        buffer_append(&stream, greeting, SP_GREETING_BYTES);
    for (uint8_t id = RANKSCOPE__V1__REQUEST__CALL_REGISTER_TRAINER; input.size;
         id = RANKSCOPE__V1__REQUEST__CALL_POLL) {
        struct input piece = take_piece(&input);

        if (piece.size && *piece.data <= 1)
            buffer_append(&stream, piece.data, piece.size);
        else
            append_message(&stream, id, piece);
    }
    return stream;
}

static void run_requests(struct input input)
{
    struct buffer stream = stream_of(input, SP_REQ_GREETING);

    rig_start(false);
    rig_converse((struct input){stream.data, stream.size});
    rig_stop();
    buffer_free(&stream);
}

/* A message of the oneof that has this number, with fields that are already packed. */
#define SEED(number, fields) seed_member(number, fields, sizeof(fields) - 1)

static void seed_member(unsigned number, const char *fields, size_t size)
{
    uint8_t tag[VARINT_MAX_BYTES];

    seed_bytes(tag, (size_t)(varint_put(tag, number << 3 | WIRE_BYTES) - tag));
    seed_number(size, 1);
    seed_bytes(fields, size);
    seed_text(PIECE_END);
}

#define CALL(name, fields) SEED(RANKSCOPE__V1__REQUEST__CALL_##name, fields)
#define RESULT(name, fields) SEED(RANKSCOPE__V1__RESPONSE__RESULT_##name, fields)

/* In octal, a tag's first two digits are the field's number, and the last is 0 or, for bytes, 2. */
static void seed_requests(void)
{
    CALL(REGISTER_TRAINER, "\012\001j\020\001\030\002\040\001\050\004\060\001\070\144\100\001");
    CALL(POLL, "\010\001");
    CALL(DEVICE_REPORT, "\010\001\020\002\030\004\042\004busy\050\003");
    CALL(DRAIN, "");
    CALL(LIST_TRAINERS, "");
    CALL(GET_STATUS, "");
    CALL(ATTACH, "\010\001\022\001j");
    seed_end();
    CALL(START_TRACE, "\030\200\200\200\200\017\052\0017\062\002\000\001\072\006Marker"
                      "\102\014\012\006Marker\022\002st");
    CALL(READ_TRACE, "\010\001");
    seed_end();
    CALL(START_TRACE, "\030\200\200\200\200\017\210\001\001\220\001\024\230\001\001");
    CALL(READ_TRACE, "\010\001");
    seed_end();
    CALL(START_TRACE, "\020\002\120\011\130\001\140\001\200\001\001");
    CALL(AGREE_ON_STEPS, "\010\001\022\005\012\0017\040\001");
    CALL(STOP_TRACE, "\010\001");
    CALL(READ_TRACE, "\010\001");
    seed_end();
    CALL(START_TRACE, "\010\001\110\001\150\001\162\004auto");
    CALL(DEVICE_REPORT, "\010\001\020\002\030\001");
    CALL(READ_TRACE, "\010\001");
    CALL(DYNOLOG_POLL, "\010\001\020\007\042\032ACTIVITIES_LOG_FILE=a.json\050\002");
    seed_end();
}

const struct target requests_target = {"requests", run_requests, seed_requests};

/* The agent's thread connects again at once when its identity seems to have changed. */
static int accept_agent(void)
{
    static int listener;
    struct sockaddr_un address;

    if (!listener) {
        listener = socket(AF_UNIX, SOCK_STREAM, 0);
        REQUIRE(!socket_address(&address, folder_path(), "/agent", NULL) &&
                !bind(listener, (struct sockaddr *)&address, sizeof(address)) &&
                !listen(listener, 1) && !setenv("RANKSCOPE_SOCKET", address.sun_path, 1) &&
                !agent_start());
    }
    agent_lock();
    registration_request(registration_identity());
    agent_broadcast();
    agent_unlock();
    return accept(listener, NULL, NULL);
}

static void run_replies(struct input input)
{
    struct buffer stream;
    char unused[KIB];
    int fd;

    /* The code TRY_AGAIN only makes it sleep. */
    if (memmem(input.data, input.size, "\010\005", 2))
        return;
    stream = stream_of(input, SP_REP_GREETING);
    fd = accept_agent();
    send(fd, stream.data, stream.size, MSG_NOSIGNAL);
    shutdown(fd, SHUT_WR);
    while (recv(fd, unused, sizeof(unused), 0) > 0)
        continue;
    close(fd);
    buffer_free(&stream);
}

static void seed_replies(void)
{
    RESULT(REGISTERED, "\010\000");
    RESULT(AGENT_STATE, "\010\002\020\141\030\001\040\001");
    RESULT(AGENT_STATE, "\010\003\030\003\040\002\050\001");
    seed_end();
    RESULT(REGISTERED, "\010\001\020\001");
    seed_end();
    RESULT(ERROR, "\010\002\022\002no");
    seed_end();
}

const struct target replies_target = {"replies", run_replies, seed_replies};
