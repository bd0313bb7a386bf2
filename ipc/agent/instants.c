/* Records that are an instant and some texts, and so need no slot. */
#include "ipc/agent/agent.h"

#include <rankscope/agent.h>

struct text {
    const char *text;
    size_t room; /* with its NUL */
};

static void put_instant(struct ring_span span, const struct text *texts, size_t count)
{
    size_t offset = sizeof(span);
    uint64_t position;

    span.size = sizeof(span);
    for (size_t i = 0; i < count; i++)
        span.size += (uint32_t)strnlen(texts[i].text, texts[i].room - 1) + 1;
    if (!agent_is_recording() || ring_reserve(span.size, 1, &position))
        return;
    span.start_ns = span.end_ns = monotonic_ns();
    ring_write(position, 0, &span, sizeof(span));
    for (size_t i = 0; i < count; i++) {
        size_t length = strnlen(texts[i].text, texts[i].room - 1);

        ring_write(position, offset, texts[i].text, length);
        ring_write(position, offset + length, "", 1);
        offset += length + 1;
    }
    ring_commit(position, span.size);
}

/* Keeps the innermost frames, which are at the end. */
static struct text stack_text(const char *stack)
{
    size_t length = strlen(stack);

    if (length >= RING_STACK_BYTES) {
        const char *cut = stack + length - (RING_STACK_BYTES - 1), *frame = strchr(cut, ';');

        stack = frame ? frame + 1 : cut;
    }
    return (struct text){stack, RING_STACK_BYTES};
}

void rankscope_sample(uint32_t tid, const char *thread_name, const char *stack)
{
    const struct text texts[] = {{thread_name, RING_NAME_BYTES}, stack_text(stack)};

    put_instant((struct ring_span){.type = RING_SAMPLE, .tid = tid}, texts, COUNT_OF(texts));
}

static void put_if_registered(enum ring_type type, uint64_t id, const struct text *texts,
                              size_t count)
{
    if (ring_is_published())
        put_instant((struct ring_span){.type = type, .tid = (uint32_t)gettid(), .id = id}, texts,
                    count);
}

void rankscope_exception(const char *type, const char *message, const char *source,
                         const char *stack)
{
    const struct text texts[] = {{type, RING_NAME_BYTES},
                                 {message, RING_MESSAGE_BYTES},
                                 {source, RING_WORD_BYTES},
                                 stack_text(stack)};

    put_if_registered(RING_EXCEPTION, 0, texts, COUNT_OF(texts));
}

void rankscope_fact(const char *name, const char *value)
{
    const struct text texts[] = {{name, RING_GROUP_BYTES}, {value, RING_NAME_BYTES}};

    put_if_registered(RING_FACT, 0, texts, COUNT_OF(texts));
}

void rankscope_mark_step(const char *name, const char *domain, uint64_t step)
{
    const struct text texts[] = {{name, RING_NAME_BYTES}, {domain, RING_GROUP_BYTES}};

    put_if_registered(RING_RANGE, step, texts, COUNT_OF(texts));
}
