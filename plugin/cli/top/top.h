/* The parts of `rankscope top`: the list of jobs, its layout as a table, and the terminal. */
#pragma once

#include "plugin/verdict/model/step_phases.h"
#include "plugin/verdict/output/rank_summary.h"

#include <rankscope/client.h>

/* job_list.c */
struct listed_rank {
    struct rank_summary summary; /* its rank_steps is NULL if the verdict lacks this rank */
    struct step_phases phases;
    const struct judged_job *job; /* NULL if the verdict lacks this rank */
    uint32_t rank, attempt, pid, uid;
    uint64_t step, lost;
    int64_t waiting_ns;
    char state[16], detail[256];
    bool has_exited, is_stopped;
};

/* The trainers with one job name. Each name is judged by itself. */
struct listed_job {
    char *name;
    struct buffer ranks; /* of struct listed_rank, without those that a restart has replaced */
    bool is_live;        /* some rank has not exited */
    enum outcome outcome;

    struct verdict verdict;
    int64_t window_ns, window_end_ns; /* of the table's means; its end is in Unix time */
    int64_t earliest_ns, due_ns; /* monotonic: when the next verdict may be made, and must be */
    uint64_t fingerprint;        /* of the ranks' pids and states at the last verdict */
};

struct job_list {
    struct rankscope_client_options client;
    const char *only_job; /* or NULL */
    struct buffer jobs;   /* of struct listed_job: live ones first, then by worst outcome */
};

/* Lists the trainers, and renews the verdicts that are due. After a failure there are no jobs. */
int job_list_refresh(struct job_list *list, error_text *error);
void job_list_clear(struct job_list *list);

/* table.c */
enum line_style {
    LINE_PLAIN,
    LINE_STRONG,
    LINE_MARKED
};

struct canvas {
    size_t width, height; /* SIZE_MAX: no limit */
    /* The line is safe for a terminal, and may be wider than the canvas. */
    void (*on_line)(enum line_style style, const char *line);
};

/* Reorders each job's ranks. */
void table_draw(const struct canvas *canvas, struct job_list *list);

/* screen.c. A thread handles keys and signals, so `q` works even while a request is blocked. */
void screen_open(void);
/* Draw each frame on the canvas between screen_begin() and screen_end(). */
struct canvas screen_begin(void);
void screen_end(void);
/* Returns false at the monotonic time `until_ns`, or true earlier if the screen needs a redraw. */
bool screen_wait(int64_t until_ns);
