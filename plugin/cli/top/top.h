/* The parts of `rankscope top`: what it knows of the jobs, their table, and the screen. */
#pragma once

#include "plugin/verdict/output/rank_summary.h"

#include <rankscope/client.h>

/* top_watch.c */
struct watched_rank {
    struct rank_summary summary;  /* its account is NULL if the verdict has none */
    const struct judged_job *job; /* likewise */
    uint32_t rank, attempt, pid, uid;
    uint64_t step, lost;
    int64_t waiting_ns;
    char state[16], detail[256];
    bool has_exited, is_stopped;
};

/* The trainers with one job name. Each name has its own window, as step times differ widely. */
struct watched_job {
    char *name;
    struct buffer ranks; /* of struct watched_rank, without those that a restart has replaced */
    bool is_live;        /* some rank has not exited */
    enum outcome outcome;

    struct verdict verdict;
    int64_t window_ns, judged_ns; /* the verdict is on so long before this Unix time */
    int64_t from_ns;              /* the next must reach back to here; 0 before the first */
    int64_t rested_ns, due_ns;    /* monotonic: when the next may be made, and when it must */
    uint64_t fingerprint;         /* of who was there, stopped or gone at the last */
};

struct watch {
    struct rankscope_client_options client;
    const char *only_job; /* or NULL */
    struct buffer jobs;   /* of struct watched_job: the live ones first, and of those the worst */
};

/* Lists the trainers, and judges the jobs that are due. After a failure there are no jobs. */
int watch_refresh(struct watch *watch, error_text *error);
void watch_clear(struct watch *watch);

/* top_table.c */
enum line_style {
    LINE_PLAIN,
    LINE_STRONG,
    LINE_MARKED
};

struct sheet {
    size_t width, height; /* SIZE_MAX: no limit */
    /* The line is safe for a terminal, and may be wider than the sheet. */
    void (*on_line)(enum line_style style, const char *line);
};

/* Reorders each job's ranks. */
void table_draw(const struct sheet *sheet, struct watch *watch);

/* top_screen.c. A thread takes keys and signals, so `q` ends the process whatever it waits for. */
void screen_open(void);
/* Between these two, the sheet takes one picture's lines. */
struct sheet screen_begin(void);
void screen_end(void);
/* Returns false at that monotonic time, or true earlier if the screen must be drawn again. */
bool screen_wait(int64_t until_ns);
