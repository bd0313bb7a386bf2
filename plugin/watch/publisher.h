/*
 * At each interval, judges each job, and gives its new rows and its verdict to the readers: the
 * metrics and ClickHouse.
 */
#pragma once

#include "plugin/watch/rank_totals.h"
#include "plugin/watch/step_table.h"

/* A job's verdict, and a rank's totals, stay this long after it has gone. */
#define PUBLISHER_KEEP_NS (300 * SECOND_NS)

/* All jobs of one name. */
struct job_rows {
    struct entry entry; /* by the name */
    struct verdict verdict;
    int64_t written_ns;
};

struct publisher_reader {
    struct publisher_reader *next;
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
    bool saves_rows; /* it calls publisher_note_saved(); else each round does */
};

/* What has become of the rows for ClickHouse, as of the last round. */
struct sink_counts {
    uint64_t sent, spooled, refused, dropped;
};

struct publisher;

/* Nothing is done, and no timer runs, unless a publisher is made. */
int publisher_new(struct publisher **publisher, struct service *service, struct step_table *table,
                  error_text *error);
void publisher_free(struct publisher *publisher);
/* The reader must outlive the last round. */
void publisher_add_reader(struct publisher *publisher, struct publisher_reader *reader);
/* Every row so far would outlast the monitor, so the next one must not count its step as lost. */
void publisher_note_saved(struct publisher *publisher);
/* When the loop has stopped: adds the last steps, and runs the loop until it has. Accepts NULL. */
void publisher_close(struct publisher *publisher);

/* For the metrics. `counts` stays the caller's, and is NULL until it is set. */
void publisher_set_sink_counts(struct publisher *publisher, const struct sink_counts *counts);
const struct sink_counts *publisher_sink_counts(const struct publisher *publisher);
size_t publisher_table_bytes(const struct publisher *publisher);
const struct service *publisher_service(const struct publisher *publisher);
const struct table *publisher_totals(const struct publisher *publisher); /* of struct rank_totals */
const struct table *publisher_by_job(const struct publisher *publisher); /* of struct job_rows */
