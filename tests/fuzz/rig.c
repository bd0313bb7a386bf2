/* The linker wraps three functions here, to keep the monitor from other processes and files. */
#include "tests/fuzz/rig.h"

#include "plugin/frontends/dynolog/dynolog.h"
#include "plugin/frontends/dynolog/recording/file_writer_messages.h"
#include "plugin/frontends/tcp_peer.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <json-c/json.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define MAX_FILE_WRITERS 16
#define PORT_LINE "dynolog: dyno is answered on port "

static struct {
    pid_t child;
    int to_child, childs_socket, own_socket;
    struct sockaddr_un fabric;

    struct rankscope_monitor *monitor;
    struct ring *ring;
    int control;
    uint16_t port;
    nlink_t threads_before; /* 0 at the first start, which also starts nng's for good */
    /* Our end of each file writer's socket, and the monitor's. Its thread adds them. */
    int file_writers[MAX_FILE_WRITERS][2];
    atomic_size_t file_writer_count;
    bool is_stopping;
    pthread_mutex_t lock; /* guards the adding, and `is_stopping` */
} rig = {.lock = PTHREAD_MUTEX_INITIALIZER};

typeof(dynolog_on_relayed_poll) __real_dynolog_on_relayed_poll, __wrap_dynolog_on_relayed_poll;
int __wrap_helper_start(const char *name, unsigned first, unsigned second, int type, pid_t *pid,
                        int *socket);

typeof(tcp_peer_find_process) __wrap_tcp_peer_find_process;

/* The client is this process, which the real search leaves out. */
void __wrap_tcp_peer_find_process(void *tcp_peer)
{
    ((struct tcp_peer *)tcp_peer)->peer.pid = getpid();
}

/* Every pid means the child. */
int __wrap_dynolog_on_relayed_poll(struct dynolog *dynolog, const struct peer *peer,
                                   const Rankscope__V1__DynologPoll *request, error_text *error)
{
    Rankscope__V1__DynologPoll ours = *request;

    ours.pid = request->pid ? (uint32_t)rig.child : 0;
    return __real_dynolog_on_relayed_poll(dynolog, peer, &ours, error);
}

/* No file writer is started, so no file is written. play_file_writer() answers instead. */
int __wrap_helper_start(const char *name, unsigned first, unsigned second, int type, pid_t *pid,
                        int *socket)
{
    *pid = 0;
    *socket = -1;
    pthread_mutex_lock(&rig.lock);
    if (!rig.is_stopping && rig.file_writer_count < MAX_FILE_WRITERS &&
        !socketpair(AF_UNIX, type, 0, rig.file_writers[rig.file_writer_count]))
        *socket = rig.file_writers[rig.file_writer_count++][1];
    pthread_mutex_unlock(&rig.lock);
    return *socket < 0 ? -EAGAIN : 0;
}

static void play_file_writer(int fd)
{
    static const struct file_writer_report report = {.path = "file"};
    struct file_writer_header header;
    char payload[4 * KIB];

    REQUIRE(recv(fd, &header, sizeof(header), MSG_WAITALL) == sizeof(header));
    for (ssize_t got; header.size; header.size -= (uint32_t)got)
        REQUIRE((got = recv(fd, payload, MIN(header.size, sizeof(payload)), 0)) > 0);
    if (header.command != FILE_WRITER_PAGE && header.command != FILE_WRITER_CHANGE)
        REQUIRE(send(fd, &report, sizeof(report), 0) == sizeof(report));
}

/* Whether the bytes came before the peer closed. Plays the file writers while it waits. */
static bool receive(int fd, void *data, size_t size)
{
    struct pollfd waits[1 + MAX_FILE_WRITERS] = {{fd, POLLIN, 0}};

    while (!waits[0].revents && size) {
        size_t count = rig.file_writer_count;

        for (size_t i = 0; i < count; i++)
            waits[1 + i] = (struct pollfd){rig.file_writers[i][0], POLLIN, 0};
        poll(waits, 1 + count, 1);
        for (size_t i = 0; i < count; i++)
            if (waits[1 + i].revents)
                play_file_writer(rig.file_writers[i][0]);
    }
    return !size || recv(fd, data, size, MSG_WAITALL) == (ssize_t)size;
}

static struct sockaddr_un address_of(const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};

    REQUIRE(snprintf(address.sun_path, sizeof(address.sun_path), "%s/%s", folder_path(), name) <
            (int)sizeof(address.sun_path));
    return address;
}

static int bound_socket(const char *name)
{
    struct sockaddr_un address = address_of(name);
    int fd = socket(AF_UNIX, SOCK_DGRAM, 0);

    REQUIRE(!bind(fd, (struct sockaddr *)&address, sizeof(address)));
    return fd;
}

static void send_to_fabric(int fd, const void *data, size_t size)
{
    sendto(fd, data, size, 0, (struct sockaddr *)&rig.fabric, sizeof(rig.fabric));
}

/* It passes on what follows the first byte of each packet, and ends with this process. */
static void start_child(void)
{
    char packet[4 * KIB];
    int pair[2];

    rig.fabric = address_of("dynolog");
    rig.childs_socket = bound_socket("child");
    rig.own_socket = bound_socket("own");
    REQUIRE(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
    rig.child = fork();
    REQUIRE(rig.child >= 0);
    close(rig.child ? pair[1] : pair[0]);
    rig.to_child = pair[0];
    if (rig.child)
        return;
    for (ssize_t size; (size = recv(pair[1], packet, sizeof(packet), 0)) > 0;) {
        send_to_fabric(rig.childs_socket, packet + 1, (size_t)size - 1);
        send(pair[1], "", 1, MSG_NOSIGNAL);
    }
    _exit(0);
}

void rig_send_datagram(struct input datagram)
{
    const struct {
        uint64_t size;
        char type[32], body[16];
    } context = {16, "ctxt", ""};
    struct iovec parts[] = {{"", 1}, {(void *)datagram.data, datagram.size}};
    char unused;

    REQUIRE(writev(rig.to_child, parts, 2) > 0 && receive(rig.to_child, &unused, 1));
    /* Datagrams are answered in order. */
    send_to_fabric(rig.own_socket, &context, sizeof(context));
    REQUIRE(receive(rig.own_socket, &unused, 1));
    recv(rig.childs_socket, &unused, 1, MSG_DONTWAIT);
}

void append_message(struct buffer *out, uint8_t id, struct input body)
{
    sp_put_head(buffer_grow(out, SP_HEAD_BYTES), SP_HOP_BYTES + body.size);
    buffer_append(out, (uint8_t[]){SP_LAST_HOP, 0, 0, id}, SP_HOP_BYTES);
    buffer_append(out, body.data, body.size);
}

static int connect_control(void)
{
    char greeting[SP_GREETING_BYTES];
    int fd = socket_connect("control", NULL);

    REQUIRE(fd >= 0 && !fcntl(fd, F_SETFL, 0) && receive(fd, greeting, sizeof(greeting)));
    return fd;
}

static bool take_reply(int fd)
{
    uint8_t head[SP_HEAD_BYTES], *bytes;
    size_t size, at = SP_HOP_BYTES;
    struct arena arena;

    if (!receive(fd, head, sizeof(head)))
        return false;
    size = sp_get_head(head);
    REQUIRE(size > SP_HOP_BYTES && size <= MAX_RESPONSE_BYTES);
    bytes = malloc(size);
    arena_init(&arena, MAX_RESPONSE_BYTES);
    if (receive(fd, bytes, size)) {
        while (!(bytes[at - SP_HOP_BYTES] & SP_LAST_HOP))
            at += SP_HOP_BYTES;
        REQUIRE(arena_unpack(&arena, &rankscope__v1__response__descriptor, bytes + at, size - at));
    }
    arena_release(&arena);
    free(bytes);
    return true;
}

void rig_converse(struct input bytes)
{
    int fd = connect_control();

    send(fd, bytes.data, bytes.size, MSG_NOSIGNAL);
    shutdown(fd, SHUT_WR);
    while (take_reply(fd))
        continue;
    close(fd);
}

void rig_call(Rankscope__V1__Request__CallCase which, void *message)
{
    Rankscope__V1__Request request = RANKSCOPE__V1__REQUEST__INIT;
    struct buffer out = {0};
    uint8_t *body;

    request.call_case = which;
    request.drain = message; /* the members of the oneof share one pointer */
    body = malloc(rankscope__v1__request__get_packed_size(&request));
    append_message(&out, 1, (struct input){body, rankscope__v1__request__pack(&request, body)});
    REQUIRE(send(rig.control, out.data, out.size, 0) > 0 && take_reply(rig.control));
    buffer_free(&out);
    free(body);
}

void rig_ask_as_dyno(uint32_t size, struct input request)
{
    const struct sockaddr_in address = {AF_INET, htons(rig.port), {htonl(INADDR_LOOPBACK)}, {0}};
    struct iovec parts[] = {{&size, sizeof(size)}, {(void *)request.data, request.size}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    int64_t began_ns = monotonic_ns();
    json_object *reply;
    char *text;

    /* A reset leaves no port in TIME_WAIT, of which a fuzzer would soon have them all. */
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    REQUIRE(!connect(fd, (const struct sockaddr *)&address, sizeof(address)));
    if (writev(fd, parts, 2) < 0 || !receive(fd, &size, sizeof(size)))
        size = 0;
    text = calloc(1, size + 1);
    reply = receive(fd, text, size) ? json_tokener_parse(text) : NULL;
    /* The monitor hangs up on a client that a busy machine has kept for 5 s. */
    REQUIRE(json_object_is_type(reply, json_type_object) ||
            monotonic_ns() - began_ns > 4 * SECOND_NS);
    json_object_put(reply);
    free(text);
    close(fd);
}

static void on_log(void *context, enum rankscope_log_level level, const char *line)
{
    for (const char *at = line; *at; at++)
        REQUIRE((unsigned char)*at >= ' ');
    if (!rig.port && !strncmp(line, PORT_LINE, strlen(PORT_LINE)))
        rig.port = (uint16_t)strtoul(line + strlen(PORT_LINE), NULL, 10);
}

static void register_trainer(void)
{
    Rankscope__V1__Register message = RANKSCOPE__V1__REGISTER__INIT;
    int64_t now_ns = monotonic_ns();
    const struct ring_span step = {
        .type = RING_STEP, .tid = 1, .start_ns = now_ns - 9, .end_ns = now_ns};
    int fd = ring_new(&rig.ring);

    REQUIRE(dup2(fd, RIG_RING_FD) == RIG_RING_FD && !close(fd));
    ring_add(rig.ring, (struct input){(const uint8_t *)&step, sizeof(step)});
    message.job = "7";
    message.ring_case = RANKSCOPE__V1__REGISTER__RING_RING_FD;
    message.ring_fd = RIG_RING_FD;
    rig.control = connect_control();
    REQUIRE(send(rig.control, SP_REQ_GREETING, SP_GREETING_BYTES, 0) > 0);
    rig_call(RANKSCOPE__V1__REQUEST__CALL_REGISTER_TRAINER, &message);
}

/* Plus two, as each thread is a folder in this one. */
static nlink_t count_threads(void)
{
    struct stat status;

    REQUIRE(!stat("/proc/self/task", &status));
    return status.st_nlink;
}

void rig_start(bool with_dynolog)
{
    error_text sockets, files, error;
    const char *const settings[] = {"socket=control",
                                    "bpf=off",
                                    "triggers=off",
                                    with_dynolog ? "dynolog=0" : "dynolog=off",
                                    "dynolog_address=127.0.0.1",
                                    sockets.text,
                                    files.text,
                                    NULL};
    const struct rankscope_monitor_options options = {
        .size = sizeof(options), .settings = settings, .log = on_log};

    if (rig.child)
        rig.threads_before = count_threads();
    else
        start_child();
    error_format(&sockets, "dynolog_sockets=%s", folder_path());
    error_format(&files, "dynolog_dir=%s", folder_path());
    rig.port = 0;
    if (rankscope_monitor_start(&rig.monitor, &options, &error))
        give_up(error.text, __FILE__, __LINE__);
    register_trainer();
}

void rig_stop(void)
{
    close(rig.control);
    pthread_mutex_lock(&rig.lock);
    rig.is_stopping = true;
    pthread_mutex_unlock(&rig.lock);
    for (size_t i = 0; i < rig.file_writer_count; i++)
        shutdown(rig.file_writers[i][0], SHUT_RDWR);
    rankscope_monitor_stop(rig.monitor);
    /*
     * A background task may outlive the monitor; LeakSanitizer would report its memory as a leak.
     */
    while (rig.threads_before && count_threads() > rig.threads_before)
        usleep(50);
    for (; rig.file_writer_count; rig.file_writer_count--) {
        close(rig.file_writers[rig.file_writer_count - 1][0]);
        close(rig.file_writers[rig.file_writer_count - 1][1]);
    }
    rig.is_stopping = false;
    ring_free(rig.ring, RIG_RING_FD);
}
