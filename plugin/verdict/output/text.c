/* Allocates the verdict's texts, and has the small helpers that its stages share. */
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

void verdict_add(struct verdict *verdict, struct finding *finding)
{
    finding->advice = finding->advice ? finding->advice : cause_table[finding->cause].advice;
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
