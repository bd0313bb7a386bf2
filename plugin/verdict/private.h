/* The stages of a verdict, in call order. When out of memory they set `is_out_of_memory`. */
#pragma once

#include "plugin/verdict/model/source.h"
#include "plugin/verdict/model/thresholds.h"
#include "plugin/verdict/support.h"

#define ADVICE_FOR_ABSENT_RANKS "trace the job's other nodes too, and give why all the files"

#define ADVICE_FOR_WORKER_RESTARTS "give the DataLoader persistent_workers=True"
#define ADVICE_FOR_LEAK                                                                            \
    "look for a leak, such as a list of tensors or of losses that were not detached"

/* reading.c: hooks for a tool whose state for each shard is a struct rank_steps_builder *. */
int reading_add_record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                       const activity_t *activity);
int reading_take_shard(struct verdict *verdict, struct rankscope_shard *shard);
void reading_free_shard(struct rankscope_shard *shard);

/* verdict.c: puts the findings in order. */
void verdict_sort(struct verdict *verdict);

/* jobs.c: sorts the ranks into jobs. */
/* A process that was renamed when its script set MASTER_ADDR is no job under its earlier name. */
void jobs_drop_earlier_names(struct verdict *verdict);
void jobs_gather(struct verdict *verdict);
/* Its index in `stepping`, or NO_INDEX. */
uint32_t job_find_rank(const struct judged_job *job, uint32_t number);
void job_free(struct judged_job *job);

/* steps.c: matches the ranks' steps by number, and sets aside those that must not be judged. */
void steps_match(struct verdict *verdict, struct judged_job *job, bool is_cut);
/* The mean over its ranks. */
double step_wall_ns(const struct judged_job *job, size_t step);
/* The longest range that this row has and most steps do not, or NULL; and the time in it. */
const struct contribution *row_pause(const struct rank_steps *rank, const struct step_row *row);
double row_pause_ns(const struct rank_steps *rank, const struct step_row *row);
/* The total of the row's ranges with that domain, and with that name unless it is NULL. */
struct contribution row_find_range(const struct rank_steps *rank, const struct step_row *row,
                                   const char *domain, const char *name);

/* holes.c: the time between a rank's records. The note returns whether there is any. */
bool step_touches_hole(const struct judged_job *job, size_t step);
bool holes_note(struct verdict *verdict, const struct judged_job *job);

/* slowdowns.c: sets the job's roles too. */
void slowdowns_find(struct verdict *verdict, struct judged_job *job);

/* hang.c: finds a hang or a death, or that the job is overdue. */
void hang_find(struct verdict *verdict, struct judged_job *job);

/* detect_threads.c */
void detect_crowded_cpus(struct verdict *verdict, const struct judged_job *job);

/* non_finite.c */
void non_finite_find(struct verdict *verdict, const struct judged_job *job);

/* memory_growth.c */
struct growth {
    uint64_t step_bytes, last_bytes; /* both 0 if it has not grown steadily */
};

struct growth memory_find_growth(const struct rank_steps *rank);
error_text text_of_growth(struct growth growth);

/* advice.c: empty if there is none. */
const char *advice_for(struct verdict *verdict, const struct finding *finding);

/* causes.c */
bool share_is_over_limit(enum share share, double ns, double step_ns);

/* text.c. The verdict owns each text, which is "" when out of memory. */
struct verdict_text {
    struct verdict *verdict;
    FILE *out;
    char *data;
    size_t size;
};

bool verdict_text_open(struct verdict_text *text, struct verdict *verdict);
const char *verdict_text_close(struct verdict_text *text);
/* Takes the finding's list of ranks. Without advice, it gets what fits its evidence. */
void verdict_add(struct verdict *verdict, struct finding *finding);
void finding_free(struct finding *finding);
/* Sets its step numbers and its times. */
void finding_set_steps(struct finding *finding, const struct step_row *first,
                       const struct step_row *last);
/* "ranks 0-3; most of all rank 1 on node7", of a finding that names a rank. */
const char *text_of_blamed(struct verdict *verdict, const struct finding *finding);
/* A clause of the evidence, or nothing if the rank's threads or CPUs are not known. */
error_text text_of_threads(const struct rank_steps *rank);

bool step_has_device(const struct judged_job *job, size_t step);
/* `values` has room for one a step. */
void device_steps_set_aside(struct verdict *verdict, struct judged_job *job, double *values);
bool unlike_steps_are_slower(const struct judged_job *job);

/* The thread could have run. */
static inline double row_cpu_wait_ns(const struct step_row *row)
{
    return row->shares[SHARE_FOREIGN_CPU] + row->shares[SHARE_OWN_CPU] +
           row->shares[SHARE_JOB_CPU] + row->shares[SHARE_THROTTLED];
}
