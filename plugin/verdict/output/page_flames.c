/* The report's flame graphs: the blamed rank's samples, beside those of its role. */
#include "plugin/verdict/model/profile.h"
#include "plugin/verdict/output/page.h"
#include "plugin/verdict/private.h"

#define MAX_DEPTH 48
#define MAX_PEERS 16
/* Of the graph's width. This bounds the page's size. */
#define LEAST_WIDTH 0.01

/* A stack, of which the frames before `rest` have been drawn. */
struct line {
    const char *rest;
    double ns;
};

struct graph {
    FILE *out;
    double all_ns;
    struct stack_frame marked; /* the finding's line */
};

static bool is_same(const struct stack_frame *a, const struct stack_frame *b)
{
    return a->length == b->length && !memcmp(a->text, b->text, (size_t)a->length);
}

static void open_box(const struct graph *graph, const struct stack_frame *frame, double ns,
                     double outer_ns)
{
    const char *style = frame_is_own(frame) ? "own" : "library";
    char text[1024];

    fprintf(graph->out,
            "<div style=\"width:%.2f%%\"><span class=\"%s\" title=\"%s: ", 100 * ns / outer_ns,
            is_same(frame, &graph->marked) ? "marked" : style, TIME(ns));
    snprintf(text, sizeof(text), "%.*s", frame->length, frame->text);
    page_put_text(graph->out, "", text, "\">");
    snprintf(text, sizeof(text), frame->line ? "%.*s:%u" : "%.*s", frame->function_length,
             frame->text, frame->line);
    page_put_text(graph->out, "", text, "</span>");
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_DEPTH. */
static void put_boxes(const struct graph *graph, struct line *lines, size_t count, double outer_ns,
                      unsigned depth)
{
    for (size_t first = 0, end = 1; depth < MAX_DEPTH && first < count; first = end++) {
        struct stack_frame frame, next;
        double ns = lines[first].ns;

        if (!stack_next_frame(&lines[first].rest, &frame))
            continue;
        for (; end < count; end++) {
            const char *rest = lines[end].rest;

            if (!stack_next_frame(&rest, &next) || !is_same(&frame, &next))
                break;
            lines[end].rest = rest;
            ns += lines[end].ns;
        }
        if (ns < LEAST_WIDTH * graph->all_ns)
            continue;
        open_box(graph, &frame, ns, outer_ns);
        put_boxes(graph, lines + first, end - first, ns, depth + 1);
        fputs("</div>", graph->out);
    }
}

static int by_stack(const void *left, const void *right)
{
    return strcmp(((const struct line *)left)->rest, ((const struct line *)right)->rest);
}

static bool put_graph(FILE *out, const char *title, const struct profile *profile,
                      const struct finding *finding)
{
    struct graph graph = {out, .marked.text = ""};
    struct buffer lines = {0};
    bool ok = !profile->is_out_of_memory;

    stack_find_own(finding->place.stack, &graph.marked);
    TABLE_EACH(profile_site, sum, &profile->sites) {
        const struct line line = {sum->site->site, profile_site_ns(profile, sum)};

        graph.all_ns += line.ns;
        ok &= buffer_append(&lines, &line, sizeof(line));
    }
    buffer_sort(&lines, sizeof(struct line), by_stack);
    if (graph.all_ns > 0) {
        fprintf(out, "<figure><figcaption>%s: %s a step</figcaption><div class=\"flame\">", title,
                TIME(graph.all_ns));
        put_boxes(&graph, lines.data, BUFFER_COUNT(&lines, struct line), graph.all_ns, 0);
        fputs("</div></figure>\n", out);
    }
    buffer_free(&lines);
    return ok;
}

/* A slowdown's steps, or else the step in progress. */
static void add_steps(struct profile *profile, const struct finding *finding,
                      const struct rank_steps *rank)
{
    const struct judged_job *job = finding->job;
    uint32_t index = job_find_rank(job, rank->trainer.rank);

    if (!finding->end_index)
        profile_add_row(profile, rank, &rank->tail);
    for (size_t s = finding->first_index; index != NO_INDEX && s < finding->end_index; s++)
        profile_add_row(profile, rank, job_row(job, index, s));
}

static bool has_same_role(const struct judged_job *job, const struct rank_steps *a,
                          const struct rank_steps *b)
{
    uint32_t one = job_find_rank(job, a->trainer.rank), other = job_find_rank(job, b->trainer.rank);

    return !job->role_count || one == NO_INDEX || other == NO_INDEX ||
           job->rank_roles[one] == job->rank_roles[other];
}

/* The ranks of its role that the finding does not have, or else its own earlier steps. */
static const char *add_usual(struct profile *profile, const struct finding *finding)
{
    const struct judged_job *job = finding->job;
    size_t count = 0;

    for (size_t r = 0; !finding->hits_every_rank && r < job->rank_count && count < MAX_PEERS; r++) {
        bool is_blamed = false;

        BUFFER_EACH(const uint32_t, number, &finding->ranks)
            is_blamed |= *number == job->ranks[r]->trainer.rank;
        if (is_blamed || !has_same_role(job, finding->rank, job->ranks[r]))
            continue;
        add_steps(profile, finding, job->ranks[r]);
        count++;
    }
    if (count)
        return "the other ranks of its role";
    uint32_t index = job_find_rank(job, finding->rank->trainer.rank);
    if (index != NO_INDEX)
        profile_add_steps(profile, job, index, 0,
                          finding->end_index ? finding->first_index : job->step_count);
    return "its earlier steps";
}

static bool put_flames(FILE *out, const struct finding *finding)
{
    unsigned others =
        SAMPLES_OF(CONTRIBUTION_SAMPLE_OF_THREAD) | SAMPLES_OF(CONTRIBUTION_SAMPLE_OF_WORKER);
    struct profile blamed = {.types = finding->place.is_in_worker ? others : SAMPLES_OF_TRAINING};
    struct profile usual = blamed;
    char title[64];
    bool ok = true;

    add_steps(&blamed, finding, finding->rank);
    if (table_count(&blamed.sites)) {
        snprintf(title, sizeof(title), "rank %u%s", finding->rank->trainer.rank,
                 finding->place.is_in_worker ? ", its workers and other threads" : "");
        fputs(
            "<h3>Python stacks</h3><p class=\"hint\">Callers are on top, and a box's width is its "
            "time. The job's own code is blue, and the finding's line is orange.</p>\n<div "
            "class=\"flames\">",
            out);
        ok &= put_graph(out, title, &blamed, finding);
        ok &= put_graph(out, add_usual(&usual, finding), &usual, finding);
        fputs("</div>\n", out);
    }
    profile_free(&blamed);
    profile_free(&usual);
    return ok;
}

int page_put_flames(FILE *out, const struct verdict *verdict, const struct judged_job *job)
{
    BUFFER_EACH(const struct finding, finding, &verdict->findings)
        if (finding->job == job && finding->rank && finding->outcome != OUTCOME_FAILED)
            return put_flames(out, finding) ? 0 : -ENOMEM;
    return 0;
}
