/* Which trainers and records a trace asks for, and what of them its viewer may see. */
#pragma once

#include "plugin/service/service.h"

#define MAX_FILTERS 64

struct selection {
    struct viewer viewer;
    char job[MAX_JOB_BYTES + 1];
    bool job_is_exact;   /* else a Slurm job's id also selects its steps */
    struct buffer ranks; /* of uint32_t, sorted */
    /* If set, only these processes' trainers. They differ for a worker, which may yet register. */
    pid_t own_pid, own_trainer_pid;
    uint32_t kinds, filtered_kinds;
    struct filter {
        uint32_t kind;
        char *word;
    } filters[MAX_FILTERS];
    size_t filter_count;
    struct table visible_pids;
};

/* Free it even on failure. */
int selection_parse(struct selection *selection, const struct viewer *viewer,
                    const Rankscope__V1__StartTrace *request, error_text *error);
void selection_free(struct selection *selection);

bool selection_has_trainer(const struct selection *selection, const struct trainer *trainer);
/* A Sum counts as the kind that it sums, and a Gap is always wanted. */
bool selection_has_record(const struct selection *selection, const activity_t *activity);
bool selection_wants_any_of(const struct selection *selection, enum event_class event_class);
bool selection_wants_all_of(const struct selection *selection, enum event_class event_class);
/* Blanks the names of processes that the viewer could not see in /proc. */
void selection_redact(struct selection *selection, struct stored *record);
