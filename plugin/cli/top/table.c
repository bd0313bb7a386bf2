/* Lays the jobs out as lines: for each a title, its verdict, and as many ranks as fit. */
#include "plugin/cli/top/top.h"
#include "proto/util/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_LINE_BYTES 2048
#define VERDICT_LINES 3
/* A blank line, the title, the verdict, headings, two ranks, and how many are hidden. */
#define MIN_JOB_LINES 9
/* A job with more ranks lists the most interesting first, and not in order of rank. */
#define MAX_RANKS_IN_ORDER 32
#define MAX_PARTS 6
#define DETAIL_COLUMNS 22
#define ROW_FORMAT "%c%4s %-7s %7s %8s %4s"
#define ROW_COLUMNS 36
#define SHARE_COLUMNS 4
#define PHASE_HEADINGS " LOAD  FWD  BWD  OPT COMM REST"
#define PHASES_FROM_COLUMNS 100

#define LINE_ADD(line, ...) snprintf(strchr(line, 0), sizeof(line) - strlen(line), __VA_ARGS__)

struct panel {
    const struct canvas *canvas;
    struct listed_job *job;
    size_t lines_left, verdict_lines_left;
    size_t rank_lines; /* that the verdict's place and phases must leave */
    bool has_part[PART_COUNT], has_device, has_lost, has_detail, has_phases;
    bool follows_shown; /* the verdict's last line was shown */
};

static void put(struct panel *panel, enum line_style style, const char *text)
{
    char printable[4 * MAX_LINE_BYTES];

    if (!panel->lines_left)
        return;
    panel->lines_left--;
    panel->canvas->on_line(style, text_printable(printable, sizeof(printable), text));
}

/* Whether the unfinished step, `tail`, is far too long. The mean of earlier steps hides a hang. */
static bool is_overdue(const struct listed_rank *rank)
{
    const struct rank_summary *summary = &rank->summary;
    int64_t mean_ns = summary->wall_ns / (int64_t)MAX(summary->step_count, 1);

    return summary->rank_steps && !rank->has_exited &&
           /* A device that stands still may be in an earlier step than its host. */
           (summary->rank_steps->tail.number == rank->step ||
            summary->rank_steps->tail.follows_dropped) &&
           summary->rank_steps->tail.wall_ns > (mean_ns ? MAX(2 * mean_ns, SECOND_NS) : 0);
}

static struct rank_summary summary_to_show(const struct listed_rank *rank)
{
    struct rank_summary tail = {0};

    if (!is_overdue(rank))
        return rank->summary;
    rank_summary_add(&tail, &rank->summary.rank_steps->tail);
    return tail;
}

static int by_rank(const void *left, const void *right)
{
    const struct listed_rank *a = left, *b = right;

    return ORDER_BY(ORDER(a->rank, b->rank), ORDER(a->pid, b->pid));
}

static int by_interest(const void *left, const void *right)
{
    const struct listed_rank *a = left, *b = right;

    return ORDER_BY(ORDER(b->summary.blame, a->summary.blame), ORDER(b->is_stopped, a->is_stopped),
                    ORDER(b->has_exited, a->has_exited), ORDER(b->lost > 0, a->lost > 0),
                    rank_summary_order(&a->summary, &b->summary), by_rank(a, b));
}

static int part_columns(int part)
{
    return (int)MAX(strlen(ledger_part_names[part]), SHARE_COLUMNS);
}

/* Gives columns to the ledger parts with the largest share of any rank's time, as many as fit. */
static void choose_columns(struct panel *panel)
{
    double most[PART_COUNT] = {0};
    size_t used = ROW_COLUMNS;

    BUFFER_EACH(const struct listed_rank, rank, &panel->job->ranks) {
        struct rank_summary shown = summary_to_show(rank);

        panel->has_device |= rank->summary.device_ns > 0;
        panel->has_phases |= rank->phases.has_passes;
        panel->has_lost |= rank->lost > 0;
        panel->has_detail |= *rank->detail || rank->waiting_ns;
        for (int part = 0; shown.wall_ns && part < PART_COUNT; part++)
            most[part] = MAX(most[part], (double)shown.parts[part] / (double)shown.wall_ns);
    }
    used += panel->has_device ? 7 : 0;
    panel->has_phases &= panel->canvas->width >= PHASES_FROM_COLUMNS;
    used += panel->has_phases ? strlen(PHASE_HEADINGS) : 0;
    used += (panel->has_lost ? 8 : 0) + (panel->has_detail ? DETAIL_COLUMNS : 0);
    /* BUSY already implies the wait for peers, so that column has a low priority. */
    most[PART_PEER_WAIT] = MIN(most[PART_PEER_WAIT], 0.02);
    for (int count = 0; count < MAX_PARTS; count++) {
        int best = 0;

        for (int part = 1; part < PART_COUNT; part++)
            best = most[part] > most[best] ? part : best;
        used += 1 + (size_t)part_columns(best);
        if (most[best] < 0.005 || used > panel->canvas->width)
            break;
        panel->has_part[best] = true;
        most[best] = 0;
    }
}

static struct short_text percent_of(int64_t part_ns, int64_t whole_ns)
{
    struct short_text share = {"-"};

    if (part_ns && whole_ns)
        snprintf(share.text, sizeof(share.text), "%.0f%%",
                 100 * (double)part_ns / (double)whole_ns);
    return share;
}

static void put_headings(struct panel *panel)
{
    char line[MAX_LINE_BYTES] = "";

    LINE_ADD(line, ROW_FORMAT, ' ', "RANK", "STATE", "STEP", "MEAN", "BUSY");
    LINE_ADD(line, "%s", panel->has_device ? " DEVICE" : "");
    LINE_ADD(line, "%s", panel->has_phases ? PHASE_HEADINGS : "");
    for (int part = 0; part < PART_COUNT; part++)
        if (panel->has_part[part])
            LINE_ADD(line, " %*s", part_columns(part), ledger_part_names[part]);
    LINE_ADD(line, "%s%s", panel->has_lost ? "    LOST" : "", panel->has_detail ? "  DETAIL" : "");
    put(panel, LINE_STRONG, line);
}

static void put_rank(struct panel *panel, const struct listed_rank *rank)
{
    static const char marks[] = {[BLAME_NONE] = ' ', [BLAME_HIT] = '+', [BLAME_NAMED] = '>'};
    struct rank_summary shown = summary_to_show(rank);
    char number[16], step[24], mean[40] = "-";
    char line[MAX_LINE_BYTES] = "";

    snprintf(number, sizeof(number), "%u", rank->rank);
    snprintf(step, sizeof(step), "%" PRIu64, rank->step);
    if (shown.step_count)
        snprintf(mean, sizeof(mean), "%s%s", is_overdue(rank) ? ">" : "",
                 text_of_duration(shown.wall_ns / (int64_t)shown.step_count).text);
    LINE_ADD(line, ROW_FORMAT, marks[rank->summary.blame], number, rank->state, step, mean,
             percent_of(shown.busy_ns, shown.wall_ns).text);
    if (panel->has_device)
        LINE_ADD(line, " %6s", percent_of(shown.device_ns, shown.wall_ns).text);
    for (enum phase phase = 0; panel->has_phases && phase <= PHASE_BETWEEN; phase++) {
        double ns = phase == PHASE_BETWEEN ? step_phases_outside_ns(&rank->phases)
                                           : step_phases_mean_ns(&rank->phases, phase);

        LINE_ADD(line, " %4s",
                 percent_of((int64_t)ns, (int64_t)step_phases_step_ns(&rank->phases)).text);
    }
    for (int part = 0; part < PART_COUNT; part++)
        if (panel->has_part[part])
            LINE_ADD(line, " %*s", part_columns(part),
                     percent_of(shown.parts[part], shown.wall_ns).text);
    if (panel->has_lost)
        LINE_ADD(line, " %7" PRIu64, rank->lost);
    /* The time comes first, since a narrow screen cuts the end. */
    if (rank->waiting_ns)
        LINE_ADD(line, "  %s", text_of_duration(rank->waiting_ns).text);
    if (*rank->detail)
        LINE_ADD(line, "%s %s", rank->waiting_ns ? "" : " ", rank->detail);
    put(panel, rank->summary.blame == BLAME_NAMED ? LINE_MARKED : LINE_PLAIN, line);
}

static void put_ranks(struct panel *panel)
{
    struct listed_rank *ranks = panel->job->ranks.data;
    size_t count = BUFFER_COUNT(&panel->job->ranks, *ranks);
    size_t shown = count <= panel->lines_left ? count : MAX(panel->lines_left, 2) - 1;
    char line[MAX_LINE_BYTES] = "";

    qsort(ranks, count, sizeof(*ranks),
          shown < count || count > MAX_RANKS_IN_ORDER ? by_interest : by_rank);
    for (size_t r = 0; r < shown; r++)
        put_rank(panel, &ranks[r]);
    LINE_ADD(line, "%zu more rank(s) hidden; --once lists all", count - shown);
    if (shown < count)
        put(panel, LINE_PLAIN, line);
}

static void put_verdict_line(void *context, const char *line)
{
    struct panel *panel = context;

    bool is_extra = !strncmp(line, "STEP", strlen("STEP")) ||
                    (!strncmp(line, "WHERE", strlen("WHERE")) && panel->follows_shown);

    panel->follows_shown =
        is_extra ? panel->lines_left > panel->rank_lines : panel->verdict_lines_left > 0;
    if (!panel->follows_shown)
        return;
    put(panel, LINE_PLAIN, line);
    panel->verdict_lines_left -= !is_extra;
}

static void put_title_and_verdict(struct panel *panel)
{
    const struct listed_job *job = panel->job;
    const struct judged_job *worst = NULL;
    int64_t age_ns = clock_ns(CLOCK_REALTIME) - job->window_end_ns;
    char line[MAX_LINE_BYTES] = "";
    uint32_t attempt = 0;

    BUFFER_EACH(const struct listed_rank, rank, &job->ranks) {
        attempt = MAX(attempt, rank->attempt);
        if (rank->job && (!worst || rank->job->outcome > worst->outcome))
            worst = rank->job;
    }
    LINE_ADD(line, attempt ? "job %s, attempt %u" : "job %s", job->name, attempt);
    LINE_ADD(line, ": %zu rank(s), ", BUFFER_COUNT(&job->ranks, struct listed_rank));
    LINE_ADD(line, job->is_live ? "the last %s" : "ended", text_of_duration(job->window_ns).text);
    if (job->is_live && age_ns > 3 * SECOND_NS)
        LINE_ADD(line, ", as of %" PRId64 " s ago", age_ns / SECOND_NS);
    put(panel, LINE_STRONG, line);
    /* On a very short screen, the ranks come before the verdict's reasons. */
    panel->verdict_lines_left = panel->lines_left < VERDICT_LINES + 3 ? 1 : VERDICT_LINES;
    panel->rank_lines = 1 + MIN(BUFFER_COUNT(&job->ranks, struct listed_rank), MIN_JOB_LINES);
    if (worst)
        verdict_each_line_of(&job->verdict, worst, put_verdict_line, panel);
}

void table_draw(const struct canvas *canvas, struct job_list *list)
{
    size_t jobs_left = BUFFER_COUNT(&list->jobs, struct listed_job), lines_left = canvas->height;
    char line[MAX_LINE_BYTES] = "";

    if (!jobs_left)
        canvas->on_line(LINE_PLAIN, list->only_job ? "No trainer that you may see matches --job."
                                                   : "No trainer that you may see is registered.");
    BUFFER_EACH(struct listed_job, job, &list->jobs) {
        /* While there are others, a line stays free to say how many of them are hidden. */
        size_t room = lines_left - (lines_left && jobs_left > 1);
        size_t share = MIN(room, MAX(room / MAX(jobs_left, 1), MIN_JOB_LINES));
        struct panel panel = {.canvas = canvas, .job = job, .lines_left = share};

        if (job != list->jobs.data && share < MIN_JOB_LINES - 1)
            break;
        if (job != list->jobs.data)
            put(&panel, LINE_PLAIN, "");
        put_title_and_verdict(&panel);
        choose_columns(&panel);
        put_headings(&panel);
        put_ranks(&panel);
        lines_left -= share - panel.lines_left;
        jobs_left--;
    }
    LINE_ADD(line, "%zu more job(s) hidden; choose one with --job", jobs_left);
    if (jobs_left)
        canvas->on_line(LINE_PLAIN, line);
}
