/* Puts the process or thread behind a finding into words. */
#include "plugin/verdict/private.h"

error_text text_of_contributor(const struct rank_steps *rank, const struct contributor *who)
{
    error_text text;

    if (who->pid == rank->trainer.pid)
        error_format(&text, "its thread %s, tid %u",
                     who->python_name ? who->python_name : who->comm, who->tid);
    else if (who->job_rank)
        error_format(&text, "%s%srank %u of this job, pid %u",
                     who->pid != who->job_rank->trainer.pid ? who->comm : "",
                     who->pid != who->job_rank->trainer.pid ? ", a worker of " : "",
                     who->job_rank->trainer.rank, who->pid);
    else
        error_format(&text, "%s%s, pid %u", who->is_own ? "its worker " : "",
                     *who->comm ? who->comm : "a process", who->pid);
    return text;
}

/* The innermost frame, and the innermost of the program's own if that is another. */
void source_print_stack(const struct contributor *thread, FILE *out)
{
    const char *stack = thread ? thread->python_stack : NULL, *own = NULL, *last = NULL;
    int own_length = 0;

    for (const char *at = stack; at; at = strchr(at, ';') ? strchr(at, ';') + 1 : NULL) {
        size_t length = strcspn(at, ";");

        last = at;
        if (!memmem(at, length, "/lib/python", strlen("/lib/python")) &&
            !memmem(at, length, "(<frozen", strlen("(<frozen"))) {
            own = at;
            own_length = (int)length;
        }
    }
    if (last)
        fprintf(out, ", at %s", last);
    if (own && own != last)
        fprintf(out, " under %.*s", own_length, own);
}

void source_print(const struct rank_steps *rank, const struct source *source, FILE *out)
{
    const struct contributor *holder = source->cpu_holder;

    if (source->gil_holder) {
        fprintf(out, "; held by %s", text_of_contributor(rank, source->gil_holder).text);
        source_print_stack(source->gil_holder, out);
    }
    if (source->range)
        fprintf(out, "; in \"%s\"", source->range->name);
    if (source->awaited) {
        fprintf(out, "; it waited for %s", text_of_contributor(rank, source->awaited).text);
        source_print_stack(source->awaited, out);
    }
    if (source->stall_ns)
        fprintf(out, ", which %s %s more%s %s", share_words[source->stall].verb,
                TIME(source->stall_ns), source->is_per_step ? " a step" : "",
                share_words[source->stall].rest);
    if (holder)
        fprintf(out, "; %.0f%% of it behind %s, on CPU %u", 100 * source->held_share,
                holder->pid == rank->trainer.pid ? "its other threads"
                                                 : text_of_contributor(rank, holder).text,
                holder->cpu);
}
