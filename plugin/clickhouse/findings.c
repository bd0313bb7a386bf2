/* A verdict sees only the latest steps, so two findings are one if their steps overlap. */
#include "plugin/clickhouse/findings.h"

#include "ipc/identity.h"
#include "plugin/clickhouse/codec.h"
#include "proto/util/text.h"

#include <limits.h>

#define TEXT_BYTES 2048
#define MAX_RANKS 1024
/* Of one job, rank and cause. A verdict has a few. */
#define MAX_STRETCHES 16

struct labels {
    uint32_t uid, attempt, outcome, cause;
    int64_t rank;
    char job[MAX_JOB_BYTES + 1];
};

struct known {
    struct entry entry; /* by struct labels */
    int64_t noted_ns;
    size_t count;
    struct stretch {
        int64_t found_ns, cost_ns;
        uint64_t first_step, last_step;
    } stretches[MAX_STRETCHES];
};

static const struct rankscope_trainer *trainer_of(const struct finding *finding)
{
    return &(finding->rank ? finding->rank : finding->job->ranks[0])->trainer;
}

static struct stretch *find_stretch(struct known *known, const struct finding *finding)
{
    struct stretch *stretch;

    for (size_t i = 0; i < MIN(known->count, MAX_STRETCHES); i++) {
        stretch = &known->stretches[i];
        if (finding->first_step <= stretch->last_step && finding->last_step >= stretch->first_step)
            return stretch;
    }
    stretch = &known->stretches[known->count++ % MAX_STRETCHES];
    *stretch = (struct stretch){.first_step = finding->first_step};
    return stretch;
}

bool findings_note(struct findings *findings, const struct finding *finding, struct row_key *key,
                   uint64_t *first_step)
{
    const struct rankscope_trainer *trainer = trainer_of(finding);
    struct labels labels = {trainer->uid,
                            trainer->attempt,
                            finding->outcome,
                            finding->cause,
                            finding->rank ? (int64_t)trainer->rank : -1,
                            ""};
    struct known *known, unknown = {0};
    struct stretch *stretch;

    snprintf(labels.job, sizeof(labels.job), "%s", trainer->job);
    known = table_get(&findings->by_labels, &labels,
                      offsetof(struct labels, job) + strlen(labels.job), sizeof(*known), SIZE_MAX);
    known = known ? known : &unknown;
    known->noted_ns = monotonic_ns();
    stretch = find_stretch(known, finding);
    if (stretch->found_ns && finding->last_step <= stretch->last_step &&
        finding->cost_ns <= stretch->cost_ns)
        return false;
    findings->last_ns = MAX(findings->last_ns + 1, clock_ns(CLOCK_REALTIME));
    *stretch =
        (struct stretch){.found_ns = stretch->found_ns ? stretch->found_ns : findings->last_ns,
                         .cost_ns = finding->cost_ns,
                         .first_step = MIN(stretch->first_step, finding->first_step),
                         .last_step = MAX(stretch->last_step, finding->last_step)};
    *first_step = stretch->first_step;
    *key = (struct row_key){.uid = labels.uid,
                            .attempt = labels.attempt,
                            .pid = finding->rank ? trainer->pid : 0,
                            .rank = labels.rank,
                            .time_ns = stretch->found_ns,
                            .version = findings->last_ns};
    return true;
}

void findings_forget(struct findings *findings, int64_t before_ns)
{
    TABLE_EACH(known, known, &findings->by_labels)
        if (known->noted_ns < before_ns)
            table_remove(&findings->by_labels, known);
}

static void put_text(struct codec *codec, const char *name, const char *text, size_t size)
{
    char repaired[TEXT_BYTES];

    codec_text(codec, name, text_repair(repaired, size, text ? text : ""), size);
}

static bool describe(struct codec *codec, const struct rankscope_trainer *trainer,
                     struct finding finding, struct row_key key)
{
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
    put_text(codec, "cause", cause_names[finding.cause], TEXT_BYTES);
    CODEC_NUMBER(codec, "cost_ns", finding.cost_ns);
    CODEC_NUMBER(codec, "first_step", finding.first_step);
    CODEC_NUMBER(codec, "last_step", finding.last_step);
    for (size_t i = 0, end = codec_array(codec, "ranks",
                                         MIN(BUFFER_COUNT(&finding.ranks, uint32_t), MAX_RANKS),
                                         MAX_RANKS);
         ranks && i < end; i++)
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
    return describe(&(struct codec){.mode = CODEC_NAME, .out = out}, &(struct rankscope_trainer){0},
                    (struct finding){0}, (struct row_key){0});
}

bool findings_put_row(struct buffer *out, const struct finding *finding, const struct row_key *key,
                      uint64_t first_step)
{
    struct finding whole = *finding;

    whole.first_step = first_step;
    return describe(&(struct codec){.mode = CODEC_WRITE, .out = out}, trainer_of(finding), whole,
                    *key);
}
