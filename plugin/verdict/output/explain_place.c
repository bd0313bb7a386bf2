/* Puts a place in the job's code into words and into JSON. */
#include "plugin/verdict/output/explain_place.h"

#include "plugin/verdict/private.h"
#include "proto/record/frames.h"
#include "proto/util/json.h"

/* So many of the job's own frames are shown, innermost first. */
#define SHOWN_FRAMES 3

static void write_frame(const struct stack_frame *frame, FILE *out)
{
    const char *slash = memrchr(frame->file, '/', (size_t)frame->file_length);
    const char *name = slash ? slash + 1 : frame->file;

    fprintf(out, "%.*s, %.*s:%u", frame->function_length, frame->text,
            (int)(frame->file + frame->file_length - name), name, frame->line);
}

error_text text_of_place(const char *stack, bool with_callers)
{
    struct stack_frame own, frame, callers[SHOWN_FRAMES - 1];
    error_text text = {""};
    size_t count = 0;

    FILE *out =
        stack_find_own(stack, &own) ? fmemopen(text.text, sizeof(text.text) - 1, "w") : NULL;
    if (!out)
        return text;
    while (with_callers && stack_next_frame(&stack, &frame) && frame.text != own.text)
        if (frame_is_own(&frame))
            callers[count++ % COUNT_OF(callers)] = frame;
    write_frame(&own, out);
    for (size_t i = 0; i < MIN(count, COUNT_OF(callers)); i++) {
        fputs(i ? " < " : "; called from ", out);
        write_frame(&callers[(count - 1 - i) % COUNT_OF(callers)], out);
    }
    fclose(out);
    return text;
}

static void write_wait(const struct place *place, FILE *out)
{
    const char *name = place->wait_name ? place->wait_name : "";

    fputs(place->is_in_worker ? "; its worker waited " : "; it waited ", out);
    if (!strcmp(place->wait_kind, WAIT_SOCKET))
        fprintf(out, "on a socket%s%s", *name ? " to " : "", name);
    else if (!strcmp(place->wait_kind, WAIT_FILE))
        fprintf(out, "on the file %s", name);
    else if (!strcmp(place->wait_kind, WAIT_TIMER))
        fputs("for a timer", out);
    else
        fprintf(out, "on a %s", place->wait_kind);
    if (place->mount)
        fprintf(out, ", of the mount %s", place->mount);
}

void write_standing(const char *stack, FILE *out)
{
    struct stack_frame own, last = {.text = ""};
    bool has_own = stack_find_own(stack, &own);

    while (stack_next_frame(&stack, &last))
        continue;
    fprintf(out, " at %.*s", last.length, last.text);
    if (has_own && own.text != last.text)
        fprintf(out, " under %.*s", own.length, own.text);
}

/* Its first line says what went wrong. */
static void write_message(const char *message, FILE *out)
{
    message += strspn(message, "\n");
    fprintf(out, ": %.*s", (int)strcspn(message, "\n"), message);
}

const char *explain_place(struct verdict *verdict, const struct finding *finding)
{
    const struct place *place = &finding->place;
    struct verdict_text text;

    if ((!place->stack && !finding->exception) || !verdict_text_open(&text, verdict))
        return "";
    if (finding->exception && finding->exception->message)
        write_message(finding->exception->message, text.out);
    /* The evidence has already said that the rank itself waits on a lock. */
    if (place->wait_kind && (place->is_in_worker || strcmp(place->wait_kind, WAIT_LOCK) != 0 ||
                             !strstr(finding->evidence, "on a lock")))
        write_wait(place, text.out);
    if (place->stack && !finding->exception && finding->outcome == OUTCOME_HUNG) {
        fputs(";", text.out);
        write_standing(place->stack, text.out);
    }
    return verdict_text_close(&text);
}

static void json_part(FILE *out, const char *text, int length)
{
    char raw[2 * KIB], repaired[sizeof(raw)];

    snprintf(raw, sizeof(raw), "%.*s", length, text);
    json_string(out, text_repair(repaired, sizeof(repaired), raw));
}

void json_where(FILE *out, const char *stack)
{
    struct stack_frame frame;

    if (!stack_find_own(stack, &frame))
        return;
    json_raw(out, ",\"where\":{\"function\":");
    json_part(out, frame.text, frame.function_length);
    json_key(out, "file");
    json_part(out, frame.file, frame.file_length);
    json_number_member(out, "line", frame.line);
    json_raw(out, "}");
}

void json_place(FILE *out, const struct place *place)
{
    struct stack_frame frame;

    json_where(out, place->stack);
    for (const char *at = place->stack; stack_next_frame(&at, &frame);) {
        json_raw(out, frame.text == place->stack ? ",\"stack\":[" : ",");
        json_part(out, frame.text, frame.length);
        json_raw(out, *at ? "" : "]");
    }
    if (!place->wait_kind)
        return;
    json_raw(out, ",\"waitsOn\":{\"kind\":");
    json_string(out, place->wait_kind);
    json_text_member(out, "name", place->wait_name ? place->wait_name : "");
    if (place->mount)
        json_text_member(out, "mount", place->mount);
    json_raw(out, "}");
}
