/* Allocates the verdict's texts, and has the small helpers that its stages share. */
#include "plugin/verdict/output/explain_place.h"
#include "plugin/verdict/private.h"

#include <stdarg.h>

void verdict_append(struct verdict *verdict, struct buffer *buffer, const void *item, size_t size)
{
    verdict->is_out_of_memory |= !buffer_append(buffer, item, size);
}

/* A note may quote a path, and a long name may have been cut inside a character. */
static const char *keep(struct verdict *verdict, char *text)
{
    size_t size = text ? TEXT_REPAIRED_SIZE(strlen(text)) : 0;
    char *repaired = text ? malloc(size) : NULL;

    if (repaired && buffer_append(&verdict->texts, &repaired, sizeof(repaired))) {
        text_repair(repaired, size, text);
    } else {
        verdict->is_out_of_memory = true;
        free(repaired);
        repaired = NULL;
    }
    free(text);
    return repaired ? repaired : "";
}

const char *verdict_printf(struct verdict *verdict, const char *format, ...)
{
    va_list arguments;
    char *text;

    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return keep(verdict, length < 0 ? NULL : text);
}

bool verdict_text_open(struct verdict_text *text, struct verdict *verdict)
{
    *text = (struct verdict_text){.verdict = verdict};
    text->out = open_memstream(&text->data, &text->size);
    verdict->is_out_of_memory |= !text->out;
    return text->out;
}

const char *verdict_text_close(struct verdict_text *text)
{
    text->verdict->is_out_of_memory |= fclose(text->out) != 0;
    return keep(text->verdict, text->data);
}

void verdict_add_note(struct verdict *verdict, const struct judged_job *job, const char *text)
{
    const struct verdict_note note = {job, text};

    verdict_append(verdict, &verdict->notes, &note, sizeof(note));
}

void finding_free(struct finding *finding)
{
    buffer_free(&finding->ranks);
    buffer_free(&finding->group_ranks);
}

void finding_set_steps(struct finding *finding, const struct step_row *first,
                       const struct step_row *last)
{
    finding->start_ns = first->start_ns;
    finding->end_ns = last->start_ns + last->wall_ns;
    finding->first_step = first->number;
    finding->last_step = last->number;
}

const char *text_of_blamed(struct verdict *verdict, const struct finding *finding)
{
    const struct rankscope_trainer *trainer = &finding->rank->trainer;
    error_text all = {""};

    if (finding->hits_every_rank)
        error_format(&all, "every rank; most of all ");
    else if (finding->ranks.size > sizeof(uint32_t))
        error_format(&all, "ranks %.200s; most of all ", text_of_ranks(&finding->ranks).text);
    return verdict_printf(verdict, "%srank %u on %s", all.text, trainer->rank, trainer->host);
}

error_text text_of_threads(const struct rank_steps *rank)
{
    const char *cpus = rank_steps_fact(rank, FACT_CPUS);
    const char *threads = rank_steps_fact(rank, FACT_THREADS);
    error_text text = {""};

    if (cpus && threads)
        error_format(&text, "; PyTorch runs %.9s thread(s) in this rank, which may use %.9s CPU(s)",
                     threads, cpus);
    return text;
}

void verdict_add(struct verdict *verdict, struct finding *finding)
{
    finding->advice = finding->advice ? finding->advice : advice_for(verdict, finding);
    finding->details = finding->details ? finding->details : explain_place(verdict, finding);
    finding->ruled_out = finding->ruled_out ? finding->ruled_out : "";
    if (buffer_append(&verdict->findings, finding, sizeof(*finding)))
        return;
    verdict->is_out_of_memory = true;
    finding_free(finding);
}

error_text text_of_ranks(const struct buffer *ranks)
{
    const uint32_t *numbers = ranks->data;
    size_t count = BUFFER_COUNT(ranks, uint32_t), used = 0, first = 0;
    error_text text = {""};

    for (size_t last = 0; first < count && used < 60; first = ++last) {
        while (last + 1 < count && numbers[last + 1] == numbers[last] + 1)
            last++;
        used += (size_t)snprintf(text.text + used, sizeof(text.text) - used,
                                 last > first ? "%s%u-%u" : "%s%u", used ? ", " : "",
                                 numbers[first], numbers[last]);
    }
    if (first < count)
        snprintf(text.text + used, sizeof(text.text) - used, " and %zu more", count - first);
    return text;
}
