/* Finds the interpreter, and walks its threads, their frames and their exceptions. */
#include "decoders/python/private.h"

#define ATTEMPTS 8
#define NEW_ROOT_READS 4
#define MAX_THREADS_WALKED 4096
#define MAX_FRAMES_WALKED 4096
#define MAX_HANDLERS 64
#define MAX_ARGUMENTS 4
#define OWNER_IS_GENERATOR 1
/* From this value on, a frame's `owner` says that it only marks a call from C. */
#define OWNER_IS_C 3

/* Where glibc's struct pthread has the thread's id, which Python stores only from 3.11. */
#ifdef __aarch64__
#define PTHREAD_TID 0xd0
#else
#define PTHREAD_TID 0x2d0
#endif

enum {
    /* The table of offsets with which the runtime begins, from 3.13. */
    TABLE_FREE_THREADED = 16,
    TABLE_INTERPRETERS_HEAD = 40,
    TABLE_THREADS_HEAD = 72,

    EXCEPTION_ARGUMENTS = 24,
    TRACEBACK_NEXT = 16,
    TRACEBACK_FRAME = 24,
    TRACEBACK_OFFSET = 32,
    FRAME_OBJECT_FRAME = 24,
};

/* Before 3.11 no variable has the version, but each version exports a new function. */
static uint32_t find_version(struct memory *memory, uint64_t base)
{
    uint64_t variable = elf_find_symbol(memory, base, "Py_Version");

    if (variable)
        return memory_u32(memory, variable);
    if (elf_find_symbol(memory, base, "Py_NewRef"))
        return 0x030a0000;
    return elf_find_symbol(memory, base, "PyFrame_GetCode") ? 0x03090000 : 0;
}

int python_open(struct python *python, struct memory *memory, uint64_t base)
{
    *python = (struct python){
        .memory = memory,
        .code_type = elf_find_symbol(memory, base, "PyCode_Type"),
        .unicode_type = elf_find_symbol(memory, base, "PyUnicode_Type"),
        .runtime = elf_find_symbol(memory, base, "_PyRuntime"),
    };
    if (!python->code_type)
        return -ENOENT;
    python->version = find_version(memory, base);

    const struct python_layout *layout = python_layout_of(python->version >> 16 & 0xff);
    if (!layout || python->version >> 24 != 3 || !python->runtime || !python->unicode_type)
        return -ENOTSUP;
    python->interpreters_head = layout->interpreters_head;
    python->threads_head = layout->threads_head;
    if (!layout->threads_head) {
        memory_begin(memory, MAX_READS);
        python->is_free_threaded = memory_u64(memory, python->runtime + TABLE_FREE_THREADED);
        python->interpreters_head = memory_u64(memory, python->runtime + TABLE_INTERPRETERS_HEAD);
        python->threads_head = memory_u64(memory, python->runtime + TABLE_THREADS_HEAD);
    }
    python->layout = layout;
    return python->is_free_threaded ? -ENOTSUP : 0;
}

size_t python_list_threads(struct python *python, struct python_thread *threads, size_t room)
{
    const struct python_layout *layout = python->layout;
    struct memory *memory = python->memory;
    uint64_t head = python->runtime + python->interpreters_head;
    size_t count = 0;

    memory_begin(memory, MAX_READS);
    uint64_t interpreter = memory_u64(memory, head + 8);
    uint64_t main_ident = memory_u64(memory, head + layout->main_thread);
    uint64_t state = memory_u64(memory, interpreter + python->threads_head);
    for (size_t walked = 0; state && walked < MAX_THREADS_WALKED; walked++) {
        uint64_t ident = memory_u64(memory, state + layout->thread.ident);

        if (memory_u64(memory, state + THREAD_INTERPRETER) != interpreter)
            return 0;
        /* The newest come first, so where there are too many, the oldest take their places. */
        if (ident)
            threads[count++ % room] = (struct python_thread){
                .state = state,
                .ident = ident,
                .tid = memory_u32(memory, layout->thread.tid ? state + layout->thread.tid
                                                             : ident + PTHREAD_TID),
                .is_main = ident == main_ident,
            };
        state = memory_u64(memory, state + THREAD_NEXT);
    }
    return memory->has_failed ? 0 : MIN(count, room);
}

struct walk {
    struct frame frames[PYTHON_MAX_FRAMES]; /* the innermost first */
    size_t count;
    uint64_t top, root;
};

static uint64_t read_top(struct python *python, const struct python_thread *thread)
{
    const struct python_layout *layout = python->layout;
    uint64_t address = memory_u64(python->memory, thread->state + layout->thread.frame);

    return layout->thread.has_cframe
               ? memory_u64(python->memory, address + layout->thread.cframe_frame)
               : address;
}

/* Reads no code object, so that the frames have the least time to change. */
static bool walk_frames(struct python *python, const struct python_thread *thread,
                        struct walk *walk)
{
    const struct python_layout *layout = python->layout;
    struct memory *memory = python->memory;
    uint64_t address = walk->top = read_top(python, thread);

    walk->count = walk->root = 0;
    for (size_t walked = 0; address; walked++) {
        if (walked == MAX_FRAMES_WALKED)
            return false;
        if (!layout->frame.owner || memory_u8(memory, address + layout->frame.owner) < OWNER_IS_C) {
            if (walk->count < PYTHON_MAX_FRAMES)
                walk->frames[walk->count++] = frame_read(python, address);
            walk->root = address;
        }
        address = memory_u64(memory, address + layout->frame.previous);
    }
    /* A generator has no caller for a moment, as it resumes and as it yields. */
    if (walk->root && layout->frame.owner &&
        memory_u8(memory, walk->root + layout->frame.owner) == OWNER_IS_GENERATOR)
        return false;
    return !memory->has_failed;
}

static bool stands_still(struct python *python, const struct python_thread *thread,
                         const struct walk *walk)
{
    if (read_top(python, thread) != walk->top)
        return false;
    const struct frame now = frame_read(python, walk->frames[0].address);
    return now.code == walk->frames[0].code && now.instruction == walk->frames[0].instruction;
}

/*
 * A running thread reuses the memory of frames that have returned. So each is read again, from the
 * outermost to the first that has moved on. Returns how many that is.
 */
static size_t count_lasting_frames(struct python *python, const struct python_thread *thread,
                                   const struct walk *walk)
{
    size_t kept = 0;

    memory_begin(python->memory, MAX_READS);
    if (!walk->count || stands_still(python, thread, walk))
        return walk->count;
    while (kept < walk->count) {
        const struct frame *frame = &walk->frames[walk->count - 1 - kept];
        const struct frame now = frame_read(python, frame->address);

        if (now.code != frame->code || now.previous != frame->previous)
            break;
        kept++;
        if (now.instruction != frame->instruction)
            break;
    }
    return kept;
}

/* The outermost frame of a threading.Thread is its method _bootstrap. */
static void read_name(struct python *python, struct python_thread *thread, const char *stack)
{
    if (thread->is_main) {
        strcpy(thread->name, "MainThread");
    } else if (!strncmp(stack, "_bootstrap (", strlen("_bootstrap ("))) {
        uint64_t self = memory_u64(python->memory, thread->root + python->layout->frame.locals);

        python_read_text(python, python_read_attribute(python, self & ~UINT64_C(3), "_name"),
                         thread->name, sizeof(thread->name));
    }
}

int python_read_stack(struct python *python, struct python_thread *thread,
                      char stack[PYTHON_STACK_BYTES])
{
    struct memory *memory = python->memory;
    uint64_t new_root = 0;
    int root_reads = 0;
    struct walk walk;

    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        memory_begin(memory, MAX_READS);
        if (memory_u64(memory, thread->state + python->layout->thread.ident) != thread->ident)
            return -ESRCH;
        if (!walk_frames(python, thread, &walk))
            continue;
        /* A frame that returns meanwhile can lose its link, and then looks like a new root. */
        root_reads = walk.root == new_root ? root_reads + 1 : 1;
        new_root = walk.root;
        if (walk.root != thread->root && root_reads < NEW_ROOT_READS)
            continue;
        thread->root = walk.root;
        size_t count = count_lasting_frames(python, thread, &walk);
        if ((walk.count && !count) ||
            !frames_write(python, walk.frames + walk.count - count, count, false, stack))
            continue;
        if (!*thread->name)
            read_name(python, thread, stack);
        return 0;
    }
    return -EAGAIN;
}

uint64_t python_find_exception(struct python *python, const struct python_thread *thread)
{
    const struct python_layout *layout = python->layout;
    struct memory *memory = python->memory;
    uint64_t handler = memory_u64(memory, thread->state + layout->thread.exception_info);
    /* In the struct that has the value, the link to the next is its last member. */
    uint64_t previous = layout->thread.exception_value ? 24 : 8;

    for (size_t i = 0; handler && i < MAX_HANDLERS; i++) {
        uint64_t value = memory_u64(memory, handler + layout->thread.exception_value);
        char type[16];

        if (value) {
            uint64_t name = memory_u64(memory, memory_u64(memory, value + OBJECT_TYPE) + TYPE_NAME);

            memory_text(memory, name, type, sizeof(type));
            if (strcmp(type, "NoneType") != 0)
                return memory->has_failed ? 0 : value;
        }
        handler = memory_u64(memory, handler + previous);
    }
    return 0;
}

static void read_message(struct python *python, uint64_t address, char *message, size_t size)
{
    struct memory *memory = python->memory;
    uint64_t arguments = memory_u64(memory, address + EXCEPTION_ARGUMENTS);
    uint64_t count = memory_u64(memory, arguments + OBJECT_SIZE);

    *message = '\0';
    for (uint64_t i = 0; i < MIN(count, MAX_ARGUMENTS) && !*message; i++)
        python_read_text(python,
                         memory_u64(memory, arguments + python->layout->tuple_items + 8 * i),
                         message, size);
}

bool python_read_exception(struct python *python, uint64_t address,
                           struct python_exception *exception)
{
    struct memory *memory = python->memory;
    struct frame frames[PYTHON_MAX_FRAMES];
    size_t count = 0;

    memory_begin(memory, MAX_READS);
    memory_text(memory, memory_u64(memory, memory_u64(memory, address + OBJECT_TYPE) + TYPE_NAME),
                exception->type, sizeof(exception->type));
    read_message(python, address, exception->message, sizeof(exception->message));

    /* A traceback lists the outermost frame first. */
    uint64_t link = memory_u64(memory, address + python->layout->traceback);
    for (size_t walked = 0; link && walked < MAX_FRAMES_WALKED; walked++) {
        uint64_t frame = memory_u64(memory, link + TRACEBACK_FRAME);

        if (python->layout->frame.owner)
            frame = memory_u64(memory, frame + FRAME_OBJECT_FRAME);
        count = MIN(count + 1, PYTHON_MAX_FRAMES);
        memmove(frames + 1, frames, (count - 1) * sizeof(*frames));
        frames[0] = frame_read(python, frame);
        frames[0].instruction = (uint64_t)(int32_t)memory_u32(memory, link + TRACEBACK_OFFSET);
        link = memory_u64(memory, link + TRACEBACK_NEXT);
    }
    return !memory->has_failed && frames_write(python, frames, count, true, exception->stack);
}
