/* Splits a stack into frames, and tells the job's own code from its libraries. */
#include "proto/record/frames.h"

#include "proto/util/text.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_FRAMES 256
/* Of a run of library frames: so many at its end, and more at the end of the stack. */
#define LAST_FRAMES 1
#define INNERMOST_FRAMES 2

bool stack_next_frame(const char **at, struct stack_frame *frame)
{
    const char *text = *at;

    if (!text || !*text)
        return false;
    const char *end = strchrnul(text, ';'), *open = memmem(text, (size_t)(end - text), " (", 2);
    *at = end + (*end == ';');
    *frame = (struct stack_frame){.text = text,
                                  .file = end,
                                  .length = (int)(end - text),
                                  .function_length = (int)(end - text)};
    if (!open || end[-1] != ')')
        return true;
    const char *file_end = end - 1, *digits = file_end;
    while (isdigit((unsigned char)digits[-1]))
        digits--;
    if (digits < file_end && digits[-1] == ':') {
        frame->line = (uint32_t)strtoul(digits, NULL, 10);
        file_end = digits - 1;
    }
    frame->function_length = (int)(open - text);
    frame->file = open + 2;
    frame->file_length = (int)(file_end - frame->file);
    return true;
}

bool frame_is_function(const struct stack_frame *frame, const char *function)
{
    return (size_t)frame->function_length == strlen(function) &&
           !memcmp(frame->text, function, strlen(function));
}

/* Where the file's name within its installation begins, or NULL for a file that is in none. */
static const char *find_installed(const struct stack_frame *frame)
{
    static const char *const folders[] = {"/site-packages", "/dist-packages", "/lib/python3",
                                          "/lib64/python3", "/torchinductor_"};
    const char *end = frame->file + frame->file_length;

    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        const char *at =
            memmem(frame->file, (size_t)frame->file_length, folders[i], strlen(folders[i]));
        const char *after = at ? at + strlen(folders[i]) : NULL;
        const char *slash = at ? memchr(after, '/', (size_t)(end - after)) : NULL;

        if (slash)
            return slash + 1;
    }
    return NULL;
}

static bool has_no_file(const struct stack_frame *frame)
{
    return frame->file_length && *frame->file == '<';
}

bool frame_is_own(const struct stack_frame *frame)
{
    if (has_no_file(frame))
        return frame->line && (!strncmp(frame->file, "<string>", strlen("<string>")) ||
                               !strncmp(frame->file, "<stdin>", strlen("<stdin>")));
    return frame->line && !find_installed(frame);
}

/* Such as "<genexpr>". It is a part of the function that it is written in. */
static bool is_comprehension(const struct stack_frame *frame)
{
    static const char *const names[] = {"<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>"};

    for (size_t i = 0; *frame->text == '<' && i < COUNT_OF(names); i++)
        if (frame_is_function(frame, names[i]))
            return true;
    return false;
}

bool stack_find_own(const char *stack, struct stack_frame *found)
{
    struct stack_frame frame;
    bool has_any = false;

    while (stack_next_frame(&stack, &frame))
        if (frame_is_own(&frame) && (!has_any || (!is_comprehension(&frame) &&
                                                  (has_no_file(found) || !has_no_file(&frame))))) {
            *found = frame;
            has_any = true;
        }
    return has_any;
}

const char *stack_from(const char *stack, const char *function)
{
    struct stack_frame frame;
    const char *found = NULL;

    while (stack_next_frame(&stack, &frame))
        if (frame_is_function(&frame, function))
            found = frame.text;
    return found;
}

struct listed_frame {
    struct stack_frame frame;
    bool is_own;
};

/* Writes before `*start`, with a ';' after it. False if there is no room. */
static bool prepend(const char *out, char **start, const char *text, size_t length)
{
    if (length + 1 > (size_t)(*start - out))
        return false;
    *--*start = ';';
    *start -= length;
    memcpy(*start, text, length);
    return true;
}

static bool prepend_frame(const char *out, char **start, const struct listed_frame *listed)
{
    const struct stack_frame *frame = &listed->frame;

    if (listed->is_own || !frame->line)
        return prepend(out, start, frame->text, (size_t)frame->length);
    const char *file = find_installed(frame) ?: frame->file;
    char text[256];
    int length =
        snprintf(text, sizeof(text), "%.*s (%.*s)", MIN(frame->function_length, 100), frame->text,
                 MIN((int)(frame->file + frame->file_length - file), 140), file);
    return prepend(out, start, text, (size_t)length);
}

/* Returns how many there are. Of too many, the innermost are kept. */
static size_t list_frames(const char *stack, struct listed_frame *frames)
{
    struct stack_frame frame;
    size_t count = 0;

    while (stack_next_frame(&stack, &frame)) {
        if (count == MAX_FRAMES) {
            count /= 2;
            memcpy(frames, frames + count, count * sizeof(*frames));
        }
        frames[count++] = (struct listed_frame){frame, frame_is_own(&frame)};
    }
    return count;
}

char *stack_abridge(const char *stack, char out[ABRIDGED_STACK_BYTES])
{
    struct listed_frame frames[MAX_FRAMES];
    char text[ABRIDGED_STACK_BYTES], *const end = text + sizeof(text) - 1, *start = end;
    size_t left = INNERMOST_FRAMES;
    bool has_room = true, has_gap = false;

    for (size_t i = list_frames(stack, frames); has_room && i-- > 0;) {
        bool is_first = !i || frames[i - 1].is_own;

        if (!frames[i].is_own && !is_first && !left) {
            has_gap = true;
            continue;
        }
        has_room = (!has_gap || prepend(text, &start, "...", 3)) &&
                   prepend_frame(text, &start, &frames[i]);
        has_gap = false;
        left = frames[i].is_own ? LAST_FRAMES : left - (left > 0);
    }
    end[start < end ? -1 : 0] = '\0';
    return text_repair(out, ABRIDGED_STACK_BYTES, start);
}
