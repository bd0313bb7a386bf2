/* Keeps the exception that may have stopped a rank, and the step from which its loss was not
 * finite. */
#include "plugin/verdict/steps/rank_steps_builder.h"
#include "proto/record/frames.h"
#include "proto/util/text.h"

/* Clean-up code is seen once a second. After a longer break, the exception is a new one. */
#define HANDLING_BREAK_NS (3 * SECOND_NS)

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

static bool has_any(const char *text, const char *const *words)
{
    for (; *words; words++)
        if (strcasestr(text, *words))
            return true;
    return false;
}

/* Programs catch these to choose what to do next, or get them from outside. */
static bool is_no_failure(const char *type, bool is_handled)
{
    if (has_any(type, WORDS("KeyboardInterrupt", "SystemExit", "SignalException", "SIGTERM")))
        return true;
    return is_handled && has_any(type, WORDS("StopIteration", "GeneratorExit", "Empty",
                                             "ImportError", "ModuleNotFoundError"));
}

static enum exception_class class_of(const char *type, const char *message)
{
    if (has_any(message, WORDS("Too many open files", "received 0 items of ancdata")))
        return EXCEPTION_NO_DESCRIPTORS;
    if (has_any(message, WORDS("shared memory", "(shm)", "</torch_")) &&
        has_any(message, WORDS("No space left", "Bus error")))
        return EXCEPTION_NO_SHARED_MEMORY;
    if (has_any(message, WORDS("in DataLoader worker process", "DataLoader worker (pid")))
        return EXCEPTION_OF_WORKER;
    if (has_any(type, WORDS("DistBackendError", "DistNetworkError", "DistStoreError")))
        return EXCEPTION_OF_WAIT;
    if (!strcmp(type, "RuntimeError") &&
        has_any(message, WORDS("gloo/", "by peer", "timed out", "monitoredBarrier", "NCCL error",
                               "NCCL communicator", "HCCL", "Application timeout")))
        return EXCEPTION_OF_WAIT;
    return EXCEPTION_OWN;
}

void raised_free(struct raised *raised)
{
    free(raised->message);
    free(raised->stack);
    *raised = (struct raised){0};
}

static bool is_same(const struct raised *kept, const char *type, const char *stack)
{
    struct stack_frame frame = {0}, last = {0}, its_last = {0};

    for (const char *at = kept->stack; stack_next_frame(&at, &frame);)
        its_last = frame;
    while (stack_next_frame(&stack, &frame))
        last = frame;
    return !strcmp(kept->type, type) && last.length && last.length == its_last.length &&
           !memcmp(last.text, its_last.text, (size_t)last.length);
}

/* An error in a wait does not replace the one for which clean-up code waited, and what a dying
 * process logs does not replace what it died of. */
static bool is_outranked(const struct rank_steps_builder *builder, const struct raised *kept,
                         enum exception_class class, bool is_own)
{
    if (!kept->first_ns || kept->class == EXCEPTION_OF_WAIT)
        return false;
    if (class == EXCEPTION_OF_WAIT && kept->first_ns >= builder->ledger.step.start_ns)
        return true;
    return is_own && kept->is_uncaught;
}

void failures_add_exception(struct rank_steps_builder *builder, const activity_t *record)
{
    struct rank_steps *rank = builder->rank;
    bool is_own = record->pid == rank->trainer.pid && record->tid == rank->tid;
    bool is_uncaught = !strcmp(record->source, EXCEPTION_UNCAUGHT);
    bool is_handled = !strcmp(record->source, EXCEPTION_HANDLING);
    struct raised *kept = is_own ? &rank->exception : &rank->worker_exception;
    enum exception_class class = class_of(record->name, record->text);
    char type[sizeof(kept->type)];

    /* A type that is written in C has its module before its name. */
    text_repair(type, sizeof(type),
                strrchr(record->name, '.') ? strrchr(record->name, '.') + 1 : record->name);
    if (is_no_failure(type, !is_uncaught))
        return;
    bool is_again = kept->is_handled && is_same(kept, type, record->user_stack) &&
                    (is_handled ? record->start_ns - kept->last_ns < HANDLING_BREAK_NS
                                : kept->first_ns >= builder->ledger.step.start_ns);
    if (!is_again && is_outranked(builder, kept, class, is_own))
        return;
    if (!is_again) {
        raised_free(kept);
        *kept = (struct raised){
            .first_ns = record->start_ns, .pid = record->pid, .tid = record->tid, .class = class};
        memcpy(kept->type, type, sizeof(type));
    }
    /* What is read from memory has only a part of the message. */
    if (!is_again || !is_handled) {
        contributions_keep_text(builder, &kept->message, record->text);
        contributions_keep_text(builder, &kept->stack, record->user_stack);
    }
    kept->last_ns = record->start_ns;
    kept->is_uncaught |= is_uncaught;
    kept->is_handled |= is_handled;
}

void failures_add_loss(struct rank_steps *rank, const activity_t *marker)
{
    struct bad_loss *loss = &rank->bad_loss;

    if (!strcmp(marker->name, LOSS_FINITE))
        *loss = (struct bad_loss){0};
    else if (!loss->since_ns)
        *loss = (struct bad_loss){.since_ns = marker->start_ns, .step = marker->id};
    loss->has_diverged |= !strcmp(marker->name, LOSS_DIVERGED);
}
