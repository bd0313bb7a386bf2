/* Names Linux's frames from /proc/kallsyms, and user frames through the symbolizer. */
#include "plugin/sources/stacks.h"

#include "plugin/core/proc.h"
#include "plugin/sources/symbolizer.h"

#include <stdio.h>

#define MAX_USER_NAMES 65536
/* Cached names expire, since an address may by then be in another library or another process. */
#define USER_NAME_TTL_NS (10 * SECOND_NS)
#define SYMBOLS_AT_ONCE 1024
#define UNKNOWN_FRAME "[unknown]"

_Static_assert(PROBE_USER_FRAMES <= SYMBOLIZER_FRAMES, "a stack fits in one request");

struct kernel_symbol {
    uint64_t address;
    size_t name_at;
};

struct user_key {
    uint64_t pid, address;
    char comm[COMM_BYTES]; /* an exec changes it */
};

struct user_name {
    struct entry entry;
    char text[];
};

struct stack_namer {
    struct symbolizer symbolizer;
    struct table user_names;
    int64_t user_names_since_ns;
    struct buffer kernel_symbols, kernel_names;
    FILE *kallsyms; /* open while the kernel's symbols are being loaded */
    char user_text[NAMES_BYTES], kernel_text[4096];
};

struct stack_namer *stack_namer_new(struct log *log)
{
    struct stack_namer *namer = calloc(1, sizeof(*namer));

    if (namer)
        namer->symbolizer.log = log;
    return namer;
}

void stack_namer_free(struct stack_namer *namer)
{
    if (namer)
        buffer_free(&namer->symbolizer.killed);
    free(namer);
}

static int by_address(const void *left, const void *right)
{
    const struct kernel_symbol *a = left, *b = right;

    return ORDER(a->address, b->address);
}

/* Parses a line of kallsyms, "ADDRESS TYPE NAME". The address is 0 if the kernel hides it. */
static void add_kernel_symbol(struct stack_namer *namer, char *line)
{
    const struct kernel_symbol symbol = {strtoull(line, &line, 16), namer->kernel_names.size};

    if (!symbol.address || strlen(line) < 4 || !strchr("tTwW", line[1]))
        return;
    line += 3;
    line[strcspn(line, "\t\n")] = '\0';
    if (buffer_append(&namer->kernel_names, line, strlen(line) + 1))
        buffer_append(&namer->kernel_symbols, &symbol, sizeof(symbol));
}

static void close_kallsyms(struct stack_namer *namer)
{
    if (namer->kallsyms)
        fclose(namer->kallsyms);
    namer->kallsyms = NULL;
}

bool stack_namer_load_some(struct stack_namer *namer)
{
    char line[1024];

    if (!namer->kallsyms)
        namer->kallsyms = fopen("/proc/kallsyms", "re");
    for (int count = 1; namer->kallsyms && fgets(line, sizeof(line), namer->kallsyms); count++) {
        add_kernel_symbol(namer, line);
        if (count == SYMBOLS_AT_ONCE)
            return false;
    }
    close_kallsyms(namer);
    buffer_sort(&namer->kernel_symbols, sizeof(struct kernel_symbol), by_address);
    return true;
}

void stack_namer_unload(struct stack_namer *namer)
{
    symbolizer_stop(&namer->symbolizer);
    table_clear(&namer->user_names);
    close_kallsyms(namer);
    buffer_free(&namer->kernel_symbols);
    buffer_free(&namer->kernel_names);
}

static const char *kernel_name(const struct stack_namer *namer, uint64_t address)
{
    const struct kernel_symbol *symbols = namer->kernel_symbols.data;
    /* Strictly below, since a return address may be the first byte of the next function. */
    size_t low = BUFFER_COUNT_BELOW(&namer->kernel_symbols, struct kernel_symbol, address, address);

    return low ? (const char *)namer->kernel_names.data + symbols[low - 1].name_at : UNKNOWN_FRAME;
}

/* Joins `frames`, which are innermost first, into "outermost;...;innermost". */
static const char *join_frames(char *out, size_t size, const char *const *frames, size_t count)
{
    size_t used = 0;

    while (count-- > 0 && used + 2 < size) {
        if (used)
            out[used++] = ';';
        for (const char *at = frames[count]; *at && used + 1 < size; at++)
            out[used++] = (char)(*at == ';' ? ':' : *at);
    }
    out[used] = '\0';
    return out;
}

static bool is_probe_frame(const char *function)
{
    return strstr(function, "bpf_") || strstr(function, "__traceiter");
}

static void name_kernel_stack(struct stack_namer *namer, const struct probe_stacks *stacks,
                              activity_t *span)
{
    const char *frames[PROBE_KERNEL_FRAMES];
    char listing[4096], *rest = listing, *line;
    size_t count = 0;

    for (size_t i = 0; stacks && i < MIN(stacks->kernel_count, PROBE_KERNEL_FRAMES); i++) {
        frames[count] = kernel_name(namer, stacks->kernel[i]);
        count = i < 6 && is_probe_frame(frames[count]) ? 0 : count + 1;
    }
    /* Each line is "[<0>] NAME+OFFSET/SIZE", or a bare address, which is skipped. */
    if (!stacks && proc_read((pid_t)span->pid, (pid_t)span->tid, "stack", listing, sizeof(listing)))
        while (count < PROBE_KERNEL_FRAMES && (line = strsep(&rest, "\n")))
            if (strsep(&line, " ") && line && strchr(line, '+'))
                frames[count++] = strsep(&line, "+");
    span->kernel_stack = join_frames(namer->kernel_text, sizeof(namer->kernel_text), frames, count);
}

static struct user_key key_of(const activity_t *span, uint64_t address)
{
    struct user_key key = {.pid = span->pid, .address = address};

    memcpy(key.comm, span->comm, strnlen(span->comm, sizeof(key.comm)));
    return key;
}

static const struct user_name *find_user_name(const struct stack_namer *namer,
                                              const activity_t *span, uint64_t address)
{
    const struct user_key key = key_of(span, address);

    return table_find(&namer->user_names, &key, sizeof(key));
}

static void cache_user_names(struct stack_namer *namer, uid_t uid, const activity_t *span,
                             const struct symbolizer_request *request)
{
    char names[NAMES_BYTES];
    const char *text = names;

    if (symbolizer_resolve(&namer->symbolizer, uid, request, names))
        return;
    for (size_t i = 0; i < request->count; i++, text += strlen(text) + 1) {
        const struct user_key key = key_of(span, request->addresses[i]);
        size_t length = strnlen(text, SYMBOL_BYTES - 1);

        if (find_user_name(namer, span, key.address))
            continue;
        struct user_name *name =
            table_add(&namer->user_names, &key, sizeof(key), sizeof(*name) + length + 1);
        if (name)
            memcpy(name->text, text, length);
    }
}

/* The last word of /proc/PID/syscall is where a blocked thread will resume. */
static uint64_t resume_address(const activity_t *span)
{
    char text[256];

    proc_read((pid_t)span->pid, (pid_t)span->tid, "syscall", text, sizeof(text));
    const char *last = strrchr(text, ' ');
    return last ? strtoull(last, NULL, 16) : 0;
}

static void name_user_stack(struct stack_namer *namer, uid_t uid, const struct probe_stacks *stacks,
                            activity_t *span)
{
    struct symbolizer_request request = {.pid = (int32_t)span->pid};
    const char *frames[PROBE_USER_FRAMES];
    size_t count = 0;

    request.count = stacks ? MIN(stacks->user_count, PROBE_USER_FRAMES) : 0;
    /* Each frame but the first is a return address, so subtract 1 to land inside its call. */
    for (size_t i = 0; stacks && i < request.count; i++)
        request.addresses[i] = stacks->user[i] - (i > 0);
    if (!stacks) {
        request.addresses[0] = resume_address(span);
        request.count = request.addresses[0] != 0;
    }
    for (bool asked = false; count < request.count; count++) {
        const struct user_name *name = find_user_name(namer, span, request.addresses[count]);

        if (!name && !asked) {
            asked = true;
            cache_user_names(namer, uid, span, &request);
            name = find_user_name(namer, span, request.addresses[count]);
        }
        frames[count] = name && *name->text ? name->text : UNKNOWN_FRAME;
        /* Code without frame pointers derails the kernel's unwinding, so the rest is noise. */
        if (count && (!name || !*name->text))
            break;
    }
    span->user_stack = join_frames(namer->user_text, sizeof(namer->user_text), frames, count);
}

void stack_namer_name(struct stack_namer *namer, uid_t uid, const struct probe_stacks *stacks,
                      activity_t *span)
{
    if (table_count(&namer->user_names) > MAX_USER_NAMES ||
        span->end_ns - namer->user_names_since_ns > USER_NAME_TTL_NS) {
        table_clear(&namer->user_names);
        namer->user_names_since_ns = span->end_ns;
    }
    name_kernel_stack(namer, stacks, span);
    name_user_stack(namer, uid, stacks, span);
}
