/* A verdict sees only the latest steps, so findings are matched across verdicts by step overlap. */
#include "plugin/clickhouse/findings.h"

#include "ipc/identity.h"
#include "plugin/clickhouse/codec.h"
#include "proto/util/text.h"

#include <limits.h>

#define TEXT_BYTES 2048
#define MAX_RANKS 1024
/* The episodes remembered for one struct labels. One verdict has only a few. */
#define MAX_EPISODES 16

struct labels {
    uint32_t uid, attempt, outcome, cause;
    int64_t rank;
    char job[MAX_JOB_BYTES + 1];
};

struct finding_history {
    struct entry entry; /* by struct labels */
    int64_t seen_ns;
    size_t count;
    /* One row of the table: findings with these labels whose steps overlap. */
    struct episode {
        int64_t found_ns, cost_ns;
        uint64_t first_step, last_step;
    } episodes[MAX_EPISODES];
};

static const struct rankscope_trainer *trainer_of(const struct finding *finding)
{
    return &(finding->rank ? finding->rank : finding->job->ranks[0])->trainer;
}

static struct episode *get_episode(struct finding_history *known, const struct finding *finding)
{
    for (size_t i = 0; i < MIN(known->count, MAX_EPISODES); i++) {
        struct episode *episode = &known->episodes[i];

        if (finding->first_step <= episode->last_step && finding->last_step >= episode->first_step)
            return episode;
    }
    struct episode *episode = &known->episodes[known->count++ % MAX_EPISODES];
    *episode = (struct episode){.first_step = finding->first_step};
    return episode;
}

bool findings_update(struct table *history, struct finding *finding, int64_t unix_ns,
                     struct row_key *key)
{
    const struct rankscope_trainer *trainer = trainer_of(finding);
    int64_t rank = finding->rank ? (int64_t)trainer->rank : -1;
    struct labels labels = {
        trainer->uid, trainer->attempt, finding->outcome, finding->cause, rank, ""};
    struct finding_history *known, untracked = {0};

    snprintf(labels.job, sizeof(labels.job), "%s", trainer->job);
    known = table_get(history, &labels, offsetof(struct labels, job) + strlen(labels.job),
                      sizeof(*known), SIZE_MAX);
    known = known ? known : &untracked;
    known->seen_ns = monotonic_ns();
    struct episode *episode = get_episode(known, finding);
    if (!episode->found_ns)
        episode->found_ns = unix_ns;
    else if (finding->last_step <= episode->last_step && finding->cost_ns <= episode->cost_ns)
        return false;
    episode->cost_ns = finding->cost_ns;
    episode->first_step = finding->first_step = MIN(episode->first_step, finding->first_step);
    episode->last_step = MAX(episode->last_step, finding->last_step);
    *key = (struct row_key){.uid = trainer->uid,
                            .attempt = trainer->attempt,
                            .pid = finding->rank ? trainer->pid : 0,
                            .rank = rank,
                            .time_ns = episode->found_ns,
                            .version = unix_ns};
    return true;
}

void findings_forget(struct table *history, int64_t before_ns)
{
    TABLE_EACH(finding_history, known, history)
        if (known->seen_ns < before_ns)
            table_remove(history, known);
}

static void put_text(struct codec *codec, const char *name, const char *text, size_t size)
{
    char repaired[TEXT_BYTES];

    codec_text(codec, name, text_repair(repaired, size, text ? text : ""), size);
}

static bool describe_row(struct codec *codec, const struct rankscope_trainer *trainer,
                         struct finding finding, struct row_key key)
{
    size_t rank_count = MIN(BUFFER_COUNT(&finding.ranks, uint32_t), MAX_RANKS);
    uint32_t *ranks = finding.ranks.data;

    put_text(codec, "job", trainer->job, MAX_JOB_BYTES + 1);
    CODEC_NUMBER(codec, "uid", key.uid);
    CODEC_NUMBER(codec, "attempt", key.attempt);
    CODEC_NUMBER(codec, "rank", key.rank);
    put_text(codec, "host", trainer->host, HOST_NAME_MAX + 1);
    CODEC_NUMBER(codec, "pid", key.pid);
    CODEC_NUMBER(codec, "found_ns", key.time_ns);
    CODEC_NUMBER(codec, "seen_ns", key.version);
    put_text(codec, "verdict", outcome_names[finding.outcome], TEXT_BYTES);
    put_text(codec, "cause", cause_table[finding.cause].name, TEXT_BYTES);
    CODEC_NUMBER(codec, "cost_ns", finding.cost_ns);
    CODEC_NUMBER(codec, "first_step", finding.first_step);
    CODEC_NUMBER(codec, "last_step", finding.last_step);
    rank_count = codec_array(codec, "ranks", rank_count, MAX_RANKS);
    for (size_t i = 0; ranks && i < rank_count; i++)
        CODEC_NUMBER(codec, NULL, ranks[i]);
    CODEC_NUMBER(codec, "culprit_pid", finding.culprit_pid);
    put_text(codec, "culprit_comm", finding.culprit_comm, TEXT_BYTES);
    put_text(codec, "headline", finding.headline, TEXT_BYTES);
    put_text(codec, "who", finding.who, TEXT_BYTES);
    put_text(codec, "evidence", finding.evidence, TEXT_BYTES);
    put_text(codec, "advice", finding.advice, TEXT_BYTES);
    return !codec->has_failed;
}

bool findings_put_columns(struct buffer *out)
{
    return describe_row(&(struct codec){.mode = CODEC_NAME, .out = out},
                        &(struct rankscope_trainer){0}, (struct finding){0}, (struct row_key){0});
}

bool findings_put_row(struct buffer *out, struct finding finding, struct row_key key)
{
    struct codec codec = {.mode = CODEC_WRITE, .out = out};

    return describe_row(&codec, trainer_of(&finding), finding, key);
}
