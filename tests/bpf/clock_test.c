/* A wall clock that is stepped under a trainer, an open trace and the step table. */
#include "tests/bpf/machine.h"

#include <rankscope/agent.h>
#include <rankscope/client.h>
#include <rankscope/monitor.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define DAY_NS (SECOND_NS * 3600 * 24)
#define STEPS_OF_ROUND 20

struct reading {
    uint64_t steps;
    int64_t first_ns, last_ns;
};

static atomic_ulong in_table;
static uint64_t made;

static void on_metrics(void *unused, const struct rankscope_metric *metrics, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!strcmp(metrics[i].name, "rankscope_steps_total"))
            in_table = (unsigned long)metrics[i].value;
}

static void step_clock(int64_t by_ns)
{
    int64_t to_ns = clock_ns(CLOCK_REALTIME) + by_ns;

    assert_return_code(
        clock_settime(CLOCK_REALTIME, &(struct timespec){to_ns / SECOND_NS, to_ns % SECOND_NS}),
        errno);
}

static void train(void)
{
    for (int i = 0; i < STEPS_OF_ROUND; i++, made++) {
        usleep(2000);
        rankscope_step();
    }
}

static struct rankscope_client *open_trace(struct rankscope_trace_request request)
{
    const struct rankscope_client_options options = {.size = sizeof(options),
                                                     .timeout_ms = TIMEOUT_NS / MS_NS};
    struct rankscope_client *client;

    request.size = sizeof(request);
    assert_int_equal(rankscope_client_open(&client, &options, NULL), 0);
    assert_int_equal(rankscope_trace_start(client, &request, NULL), 0);
    return client;
}

/* Each step must begin where the one before it ended. */
static int on_record(void *context, const struct rankscope_trainer *trainer,
                     const struct rankscope_activity *step)
{
    struct reading *reading = context;

    if (step->unfinished)
        return 0;
    assert_int_equal(step->id, reading->steps);
    if (reading->steps++)
        assert_int_equal(step->start_ns, reading->last_ns);
    else
        reading->first_ns = step->start_ns;
    reading->last_ns = step->end_ns;
    return 0;
}

static struct reading read_steps(struct rankscope_client *client)
{
    const struct rankscope_page *page = NULL;
    struct reading reading = {0};

    UNTIL(!rankscope_trace_next(client, &page, NULL) &&
          !rankscope_page_read(page, on_record, &reading, NULL) && page->last);
    assert_int_equal(page->lost, 0);
    rankscope_client_close(client);
    return reading;
}

/* It has every step once, and puts the last just before `now_ns`. */
static void assert_whole(struct reading reading, int64_t now_ns)
{
    assert_int_equal(reading.steps, made);
    assert_in_range(reading.last_ns - reading.first_ns, 1, DAY_NS / 24);
    assert_in_range(now_ns + SECOND_NS - reading.last_ns, 0, DAY_NS / 24);
}

static void a_stepped_clock_loses_repeats_and_stretches_nothing(void **state)
{
    static const int64_t changes_ns[] = {DAY_NS, -2 * DAY_NS, DAY_NS};
    const struct rankscope_monitor_options options = {
        .size = sizeof(options),
        .settings = (const char *const[]){"bpf=off", "interval=100ms", "incident_quota=0", NULL},
        .metrics = on_metrics,
    };
    const struct rankscope_identity identity = {.size = sizeof(identity),
                                                .timeout_ms = TIMEOUT_NS / MS_NS};
    struct rankscope_client *across, *timed;
    struct rankscope_monitor *monitor;

    need_guest("sets the machine's clock");
    setenv("RANKSCOPE_SOCKET", "/tmp/clock.sock", true);
    assert_int_equal(rankscope_monitor_start(&monitor, &options, NULL), 0);
    assert_int_equal(rankscope_register(&identity, NULL), 0);
    across = open_trace((struct rankscope_trace_request){.until_stopped = true});
    train();
    for (size_t i = 0; i < COUNT_OF(changes_ns); i++) {
        int64_t began_ns = monotonic_ns();

        timed = open_trace((struct rankscope_trace_request){.duration_ns = 300 * MS_NS});
        step_clock(changes_ns[i]);
        read_steps(timed);
        assert_true(monotonic_ns() - began_ns >= 300 * MS_NS);
        train();
        assert_whole(
            read_steps(open_trace((struct rankscope_trace_request){.last_ns = DAY_NS / 24})),
            clock_ns(CLOCK_REALTIME));
        UNTIL(in_table >= made);
        assert_int_equal(in_table, made);
    }
    assert_int_equal(rankscope_trace_stop(across, NULL), 0);
    assert_whole(read_steps(across), clock_ns(CLOCK_REALTIME));
    rankscope_monitor_stop(monitor);
    assert_int_equal(in_table, made);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stepped_clock_loses_repeats_and_stretches_nothing),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
