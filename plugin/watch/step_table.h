/*
 * The node's step table. At each interval it turns the new records into a row for each rank and
 * step, once, and judges each job's latest rows. Metrics and databases are fed from here.
 */
#pragma once

#include "plugin/service/service.h"
#include "plugin/verdict/verdict.h"

/* A job's verdict, and a rank's totals, stay this long after it has gone. */
#define STEP_TABLE_KEEP_NS (300 * SECOND_NS)

/* Of one user's job and rank, through all its attempts. */
struct rank_totals {
    struct entry entry;
    char job[MAX_JOB_BYTES + 1];
    struct tenant_ranks *tenant;
    uint32_t uid, rank;
    bool is_running;
    uint32_t stepping; /* running trainers that have stepped; above 1, jobs share the name */
    int64_t seen_ns, stepped_ns; /* monotonic; the latter is 0 before its first step */
    uint64_t steps, step, records, lost, lost_steps;
    int64_t wall_ns, last_wall_ns;
    double shares_ns[SHARE_COUNT];
};

/* All jobs of one name. */
struct job_rows {
    struct entry entry; /* by the name */
    struct verdict verdict;
    int64_t written_ns;
};

struct step_table_reader {
    struct step_table_reader *next;
    /*
     * Optional, as are the rest. Called on the loop when a job's rows have been updated. Rows
     * `first_new` to `in_table_count` of each rank's steps have never been given before.
     * `has_new_standstill` says that it runs and has no such row, or, once, that it has exited.
     */
    void (*on_rows)(void *context, const struct job_rows *job_rows);
    /* So many steps will never have a row. */
    void (*on_lost_steps)(void *context, uint64_t count);
    /* After all the jobs of a round. */
    void (*on_round)(void *context);
    void *context;
    bool saves_rows; /* it calls step_table_note_saved(); else each round does */
};

/* What has become of the rows for ClickHouse, as of the last round. */
struct sink_counts {
    uint64_t sent, spooled, refused, dropped;
};

struct step_table;

/* Nothing is done, and no timer runs, unless a step table is made. */
int step_table_new(struct step_table **table, struct service *service, error_text *error);
void step_table_free(struct step_table *table);
/* The reader must outlive the table's last round. */
void step_table_add_reader(struct step_table *table, struct step_table_reader *reader);
/* Every row so far would outlast the monitor, so the next one must not count its step as lost. */
void step_table_note_saved(struct step_table *table);
/* When the loop has stopped: adds the last steps, and runs the loop until it has. Accepts NULL. */
void step_table_close(struct step_table *table);

/* For the metrics. `counts` stays the caller's, and is NULL until it is set. */
void step_table_set_sink_counts(struct step_table *table, const struct sink_counts *counts);
const struct sink_counts *step_table_sink_counts(const struct step_table *table);
const struct service *step_table_service(const struct step_table *table);
const struct table *step_table_totals(const struct step_table *table); /* of struct rank_totals */
const struct table *step_table_by_job(const struct step_table *table); /* of struct job_rows */
/* Whether it is a hang or a death, or a slowdown of the last minute or the last three steps. */
bool finding_is_active(const struct finding *finding);
