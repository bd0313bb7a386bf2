/* The values of the monitor's settings. The table in settings.c defines each setting. */
#pragma once

#include "proto/util/base.h"

#include <sys/types.h>

#define NO_GROUP ((gid_t)-1)
#define STATE_FOLDER "/var/lib/rankscope"

enum bpf_use {
    BPF_AUTO,
    BPF_REQUIRED,
    BPF_OFF,
};

enum triggers_use {
    TRIGGERS_ALL,
    TRIGGERS_HANGS,
    TRIGGERS_OFF,
};

struct config {
    char socket[256];
    gid_t group;
    uint64_t store_bytes, step_table_bytes, ring_bytes, max_trainers;
    int64_t sum_below_ns, keep_exited_ns, sample_period_ns;
    bool scheduler, memory, is_private;
    char incident_dir[1024], dynolog_dir[1024];
    uint64_t incident_bytes;
    /*
     * Computed by config_load(). `state_root` is shared by the user's monitors. `state_dir` is
     * `state_root` itself or this socket's subfolder, and holds the default incident_dir and spool.
     * Neither is created until it is needed.
     */
    char state_root[768], state_dir[1000];
    bool incident_dir_is_default, spool_is_default;
    bool dynolog;
    uint16_t dynolog_port;
    uid_t dynolog_user; /* trusted as well as root; 0 if there is no other */
    char dynolog_address[64], dynolog_sockets[100];
    bool metrics;
    uint16_t metrics_port;
    char metrics_host[256]; /* empty: every address */
    char metrics_token_file[1024];
    bool metrics_public;
    int64_t incident_interval_ns, interval_ns;
    char listen[300], tls_cert[1024], tls_key[1024], tls_ca[1024], tls_crl[1024];
    char clickhouse[1024], clickhouse_database[128];
    char clickhouse_credentials[1024], clickhouse_ca[1024], clickhouse_spool[1024];
    uint64_t clickhouse_spool_bytes;
    int64_t clickhouse_flush_ns;
    int triggers;  /* enum triggers_use */
    int bpf;       /* enum bpf_use */
    int device;    /* enum live_source */
    int log_level; /* enum rankscope_log_level */
};

/* `pairs`, "key=value" ending with NULL, override the JSON file `path`. Either may be NULL. */
int config_load(struct config *config, const char *path, const char *const *pairs,
                error_text *error);
