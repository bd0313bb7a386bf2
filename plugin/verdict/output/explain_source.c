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

void source_print(const struct rank_steps *rank, const struct source *source, FILE *out)
{
    const struct contributor *holder = source->cpu_holder;

    if (source->gil_holder)
        fprintf(out, "; held by %s", text_of_contributor(rank, source->gil_holder).text);
    if (source->range)
        fprintf(out, "; in \"%s\"", source->range->name);
    if (source->awaited)
        fprintf(out, "; it waited for %s", text_of_contributor(rank, source->awaited).text);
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
