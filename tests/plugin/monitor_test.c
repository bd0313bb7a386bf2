/* The monitor inside a host process, through the three public libraries. */
#include "plugin/core/proc.h"
#include "tests/support/check.h"

#include <dirent.h>
#include <dlfcn.h>
#include <nng/nng.h>
#include <nng/protocol/reqrep0/rep.h>
#include <nng/protocol/reqrep0/req.h>
#include <rankscope/agent.h>
#include <rankscope/client.h>
#include <rankscope/monitor.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static char folder[] = "/tmp/rs-XXXXXX";

static const char *path_of(const char *name)
{
    static char path[64];

    snprintf(path, sizeof(path), "%s/%s", folder, name);
    return path;
}

static struct rankscope_monitor *start(const char *name)
{
    char setting[80];
    const struct rankscope_monitor_options options = {
        .size = sizeof(options),
        .settings = (const char *const[]){setting, "incident_quota=0", NULL}};
    struct rankscope_monitor *monitor = NULL;

    snprintf(setting, sizeof(setting), "socket=%s", path_of(name));
    assert_int_equal(rankscope_monitor_start(&monitor, &options, NULL), 0);
    return monitor;
}

static void read_past(const char *name, struct records *out)
{
    const struct rankscope_client_options options = {.size = sizeof(options),
                                                     .socket = path_of(name)};
    const struct rankscope_trace_request request = {
        .size = sizeof(request),
        .last_ns = 60 * SECOND_NS,
        .kinds = (const char *const[]){"Marker"},
        .kind_count = 1,
    };
    const struct rankscope_page *page;
    struct rankscope_client *client;

    assert_int_equal(rankscope_client_open(&client, &options, NULL), 0);
    assert_int_equal(rankscope_trace_start(client, &request, NULL), 0);
    do {
        assert_int_equal(rankscope_trace_next(client, &page, NULL), 0);
        assert_int_equal(rankscope_page_read(page, records_visit, out, NULL), 0);
    } while (!page->last);
    rankscope_client_close(client);
}

static size_t count_entries(const char *path)
{
    DIR *listing = opendir(path);
    size_t count = 0;

    while (readdir(listing))
        count++;
    closedir(listing);
    return count;
}

/* ASan's allocator, unlike glibc's, stays locked in a child if another thread was inside it. */
static pid_t fork_when_quiet(void)
{
    for (int quiet = 0; quiet < 3; usleep(10000)) {
        struct buffer tids = {0};
        struct proc_stat stat;

        quiet++;
        proc_list(getpid(), &tids);
        BUFFER_EACH(const pid_t, tid, &tids)
            if (*tid != getpid() && proc_stat(getpid(), *tid, &stat) && stat.state != 'S')
                quiet = 0;
        buffer_free(&tids);
    }
    return fork();
}

/* First, so that it is the monitor that starts nng's threads. */
static void no_thread_of_the_monitor_takes_the_hosts_signals(void **state)
{
    struct rankscope_monitor *monitor = start("a");
    sigset_t wanted, before;

    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    sigprocmask(SIG_BLOCK, &wanted, &before);
    assert_false(sigismember(&before, SIGUSR1));
    /* Any thread that had it unblocked would take it, and that would end this program. */
    kill(getpid(), SIGUSR1);
    assert_int_equal(sigtimedwait(&wanted, NULL, &(struct timespec){.tv_sec = 10}), SIGUSR1);
    rankscope_monitor_stop(monitor);
}

static void two_monitors_coexist_and_a_forked_child_registers_where_nng_would_abort(void **state)
{
    struct rankscope_monitor *a = start("a"), *b = start("b");
    struct records in_a = {0}, in_b = {0};
    pid_t child = fork_when_quiet();
    int status;

    if (!child) {
        setenv("RANKSCOPE_SOCKET", path_of("b"), 1);
        status = rankscope_register(
            &(struct rankscope_identity){.size = sizeof(struct rankscope_identity),
                                         .timeout_ms = 20000},
            NULL);
        rankscope_step();
        _exit(status != 0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    read_past("a", &in_a);
    read_past("b", &in_b);
    assert_int_equal(records_count(&in_a, 0), 0);
    assert_true(activity_is_step(records_at(&in_b, RANKSCOPE_MARKER, 0)));
    assert_int_equal(records_at(&in_b, RANKSCOPE_MARKER, 0)->pid, child);
    records_free(&in_b);
    rankscope_monitor_stop(a);
    rankscope_monitor_stop(b);
}

static void the_hosts_own_sockets_behave_as_before(void **state)
{
    const void *sendmsg_before = dlsym(RTLD_DEFAULT, "sendmsg");
    struct rankscope_monitor *monitor;
    struct sigaction on_pipe;
    nng_socket server, client;
    char byte = 'x', url[80];
    size_t size = 1;
    Dl_info owner;
    int pair[2];

    snprintf(url, sizeof(url), "ipc://%s", path_of("own"));
    assert_int_equal(nng_rep0_open(&server) || nng_listen(server, url, NULL, 0), 0);
    monitor = start("a");
    assert_true(dladdr(sendmsg_before, &owner) && !strstr(owner.dli_fname, "rankscope"));
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
    close(pair[1]);
    assert_int_equal(
        sendmsg(pair[0], &(struct msghdr){.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1},
                MSG_NOSIGNAL),
        -1);
    assert_int_equal(errno, EPIPE);
    close(pair[0]);
    sigaction(SIGPIPE, NULL, &on_pipe);
    assert_ptr_not_equal(on_pipe.sa_handler, SIG_IGN);

    rankscope_monitor_stop(monitor);
    assert_int_equal(nng_req0_open(&client) || nng_dial(client, url, NULL, 0), 0);
    assert_int_equal(nng_send(client, "y", 1, 0) || nng_recv(server, &byte, &size, 0), 0);
    assert_int_equal(byte, 'y');
    nng_close(client);
    nng_close(server);
}

static void starting_and_stopping_leaves_nothing_behind(void **state)
{
    size_t before = count_entries("/proc/self/fd");
    const struct rankscope_monitor_options invalid = {
        .size = sizeof(invalid), .settings = (const char *const[]){"colour=red", NULL}};
    struct rankscope_monitor *monitor = NULL;
    error_text error;

    for (int i = 0; i < 3; i++)
        rankscope_monitor_stop(start("a"));
    assert_int_equal(rankscope_monitor_start(&monitor, &invalid, &error), -EINVAL);
    assert_non_null(strstr(error.text, "colour"));
    assert_null(monitor);
    /* nng closes its descriptors on a thread of its own. */
    for (int i = 0; i < 1000 && count_entries("/proc/self/fd") > before; i++)
        usleep(10000);
    assert_in_range(count_entries("/proc/self/fd"), 0, before);
    assert_int_equal(count_entries(folder), 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_thread_of_the_monitor_takes_the_hosts_signals),
        cmocka_unit_test(two_monitors_coexist_and_a_forked_child_registers_where_nng_would_abort),
        cmocka_unit_test(the_hosts_own_sockets_behave_as_before),
        cmocka_unit_test(starting_and_stopping_leaves_nothing_behind),
    };
    int failed = mkdtemp(folder) ? cmocka_run_group_tests(tests, NULL, NULL) : 1;

    rmdir(folder);
    return failed;
}
