/* The small parsers of text. The first byte chooses one. */
#include "proto/util/text.h"
#include "ipc/identity.h"
#include "plugin/clickhouse/credentials.h"
#include "plugin/core/config.h"
#include "plugin/core/proc.h"
#include "plugin/frontends/dynolog/msmonitor/request.h"
#include "plugin/frontends/token.h"
#include "proto/record/frames.h"
#include "proto/util/host_list.h"
#include "tests/fuzz/fuzz.h"

#include <grp.h>
#include <pwd.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_FOLDED_HOSTS 64

typeof(getgrnam_r) __wrap_getgrnam_r;
typeof(getpwnam_r) __wrap_getpwnam_r;

/* These two keep a setting's value from the system's directory services. */
int __wrap_getgrnam_r(const char *name, struct group *entry, char *room, size_t size,
                      struct group **found)
{
    return 0;
}

int __wrap_getpwnam_r(const char *name, struct passwd *entry, char *room, size_t size,
                      struct passwd **found)
{
    return 0;
}

static void read_config(const char *text, struct input bytes)
{
    struct config config;
    error_text error;

    write_file("config.json", bytes);
    config_load(&config, "config.json", NULL, &error);
}

static void read_stack(const char *text, struct input bytes)
{
    char abridged[ABRIDGED_STACK_BYTES];
    struct stack_frame frame;

    if (stack_find_own(text, &frame))
        REQUIRE(frame.line && frame.file_length >= 0 && frame.function_length < frame.length);
    REQUIRE(strlen(stack_abridge(text, abridged)) < sizeof(abridged));
}

static void read_setting(const char *text, struct input bytes)
{
    struct config config;
    error_text error;

    config_load(&config, NULL, (const char *const[]){text, NULL}, &error);
}

/* What is folded reads back as the same hosts. */
static void read_hosts(const char *text, struct input bytes)
{
    char folded[MAX_FOLDED_HOSTS * 2 * MAX_HOST_NAME_BYTES];
    struct table hosts = {0}, again = {0};
    const char *labels[MAX_FOLDED_HOSTS];
    size_t count = 0;
    error_text error;

    if (!host_list_parse(&hosts, text, &error) && table_count(&hosts) <= MAX_FOLDED_HOSTS) {
        TABLE_EACH(listed_host, host, &hosts)
            labels[count++] = table_key(host);
        REQUIRE(strlen(host_list_fold(folded, 32, labels, count)) < 32);
        host_list_parse(&again, host_list_fold(folded, sizeof(folded), labels, count), &error);
        REQUIRE(table_count(&again) == count);
        for (size_t i = 0; i < count; i++)
            REQUIRE(table_find(&again, labels[i], strlen(labels[i])));
    }
    table_clear(&hosts);
    table_clear(&again);
}

static void read_quantities(const char *text, struct input bytes)
{
    char once[40], twice[sizeof(once)];
    uint64_t number;
    int64_t ns;

    REQUIRE(!text_to_number(text, INT32_MAX, &number) || number <= INT32_MAX);
    REQUIRE(!text_to_duration(text, &ns) || (ns >= 0 && *text_of_duration(ns).text));
    REQUIRE(!text_to_size(text, &number) || *text_of_size(number).text);
    text_repair(once, sizeof(once), text);
    REQUIRE(!strcmp(once, text_repair(twice, sizeof(twice), once)));
    for (const char *at = text_printable(once, sizeof(once), text); *at; at++)
        REQUIRE((unsigned char)*at >= ' ');
}

static void read_credentials(const char *text, struct input bytes)
{
    struct credentials credentials;
    error_text error;

    write_file("credentials", bytes);
    credentials_read(&credentials, "credentials", &error);
}

static void read_token(const char *text, struct input bytes)
{
    struct token saved, sent;
    error_text error;

    write_file("token", bytes);
    if (!token_read(&saved, "token", &error))
        REQUIRE(!token_parse(&sent, text) && *sent.text && token_equals(&saved, &sent));
}

static void read_environment(const char *text, struct input bytes)
{
    struct identity identity;

    identity_resolve_of(&identity, NULL, 0, text, bytes.size);
    REQUIRE(*identity.job && job_name_selects(identity.job, identity.job));
    job_name_adds_address(identity.job, text);
}

/* Of the text in /proc, a user chooses only the name. It must not shift the fields behind it. */
static void read_proc(const char *text, struct input bytes)
{
    mode_t mask = proc_umask(getpid());
    struct proc_stat before, stat;
    uid_t uid;
    gid_t gid;

    REQUIRE(proc_stat(getpid(), gettid(), &before) && !prctl(PR_SET_NAME, text));
    REQUIRE(proc_stat(getpid(), gettid(), &stat) && !strncmp(stat.comm, text, COMM_BYTES - 1));
    REQUIRE(stat.state == 'R' && stat.start_ticks == before.start_ticks && !stat.has_ended);
    REQUIRE(proc_ids(getpid(), &uid, &gid) && uid == geteuid() && gid == getegid());
    REQUIRE(proc_process_of(gettid()) == getpid() && proc_umask(getpid()) == mask);
    prctl(PR_SET_NAME, before.comm);
}

/* The target `dyno` gets here too, but through a monitor, and a hundred times as slowly. */
static void read_kineto_config(const char *text, struct input bytes)
{
    struct msmonitor_request msmonitor;
    struct kineto_options request;
    struct kineto_config config;
    error_text doubt, error;
    char path[PATH_MAX];

    if (!kineto_config_parse(&config, text, bytes.size, &error)) {
        if (!kineto_options_read(&request, &config, &error))
            kineto_options_file(&request, kineto_options_are_late(&request, MAX_TIME_NS), path);
        kineto_config_check_effect(&config, &doubt, &error);
        msmonitor_request_read(&msmonitor, &config, &error);
        buffer_free(&msmonitor.ranks);
    }
    kineto_config_free(&config);
}

static const struct {
    void (*read)(const char *text, struct input bytes);
    const char *seeds[3];
} parsers[] = {
    {read_config, {"{\"store_size\":\"96MiB\",\"max_trainers\":8.0,\n\"memory\":false}"}},
    {read_setting, {"metrics=[::1]:9778", "listen=9743"}},
    {read_hosts, {"node[01-03,7],gpu[1-2]-ib[0-1]:7000 [::1]:80"}},
    {read_quantities, {"1.5ms", "64MiB"}},
    {read_credentials, {"# a note\r\nuser : pass:word\n"}},
    {read_environment, {"RANK=3", "SLURM_JOB_NAME=none", "SLURM_JOB_ID=7"}},
    {read_proc, {"a) Z 1 (\nUid: 9"}},
    {read_kineto_config,
     {"NPU_MONITOR_START=true\nDURATION=2\nNPU_MONITOR_FILTER=Kernel:a,b;API:c",
      "ACTIVITIES_LOG_FILE=a.json\nPROFILE_ACTIVITIES=NPU\nPROFILE_RANK_LIST=0,1"}},
    {read_stack, {"main (/a.py:3);f (/usr/lib/python3.9/x.py:1);g (<string>:2);...;h (y)"}},
    {read_token, {BYTE_ORDER_MARK " token\r\n"}},
};

static void run(struct input input)
{
    size_t choice = take_number(&input, 1) % COUNT_OF(parsers);
    char *text = copy_text(input);

    parsers[choice].read(text, input);
    free(text);
}

static void make_seeds(void)
{
    for (size_t i = 0; i < COUNT_OF(parsers); i++)
        for (size_t s = 0; s < COUNT_OF(parsers->seeds) && parsers[i].seeds[s]; s++) {
            seed_number(i, 1);
            seed_text("%s", parsers[i].seeds[s]);
            seed_end();
        }
}

const struct target text_target = {"text", run, make_seeds};
