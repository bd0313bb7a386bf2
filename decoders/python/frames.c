/* Turns frames into text, with a cache of their code objects. */
#include "decoders/python/private.h"

#include <stdio.h>

#define MAX_PATH_BYTES 512
#define MAX_LINES_BYTES (64 * KIB)
#define MAX_CODE_BYTES MIB
/* From 3.14 the lowest bits of a reference say how it is counted. */
#define REFERENCE_TAGS 3

/* Its key also has the frame's globals, as another module's code may later get its address. */
struct code {
    struct entry entry;
    int64_t instruction_bytes;
    int first_line;
    int64_t last_offset; /* most frames wait in the same call as at the last read */
    char last_line[16];
    size_t label_length; /* 0 for a frame that is left out */
    size_t lines_size;
    char data[]; /* "function (file:", and then its table of lines */
};

struct frame frame_read(struct python *python, uint64_t address)
{
    const struct python_layout *layout = python->layout;
    uint64_t at = address + layout->frame.instruction;

    return (struct frame){
        .address = address,
        .code =
            memory_u64(python->memory, address + layout->frame.code) & ~(uint64_t)REFERENCE_TAGS,
        .globals = memory_u64(python->memory, address + layout->frame.globals),
        .previous = memory_u64(python->memory, address + layout->frame.previous),
        .instruction = layout->code.instructions ? memory_u64(python->memory, at)
                                                 : memory_u32(python->memory, at),
    };
}

void python_forget(struct python *python)
{
    table_clear(&python->codes);
    python->code_bytes = 0;
}

/* Our own hook, and the frame that 3.13 puts around a call of __init__. */
static bool is_left_out(const char *function, const char *file)
{
    return strstr(file, "/rankscope/_") || strstr(file, "/_rankscope_hook.py") ||
           (!strcmp(function, "__init__") && !strcmp(file, function));
}

static struct code *read_code(struct python *python, const uint64_t key[2])
{
    const struct python_layout *layout = python->layout;
    struct memory *memory = python->memory;
    char function[PYTHON_NAME_BYTES], file[MAX_PATH_BYTES];
    char label[sizeof(function) + sizeof(file) + 4] = "";
    uint64_t address = key[0];

    if (memory_u64(memory, address + OBJECT_TYPE) != python->code_type ||
        !python_read_text(python, memory_u64(memory, address + layout->code.name), function,
                          sizeof(function)) ||
        !python_read_text(python, memory_u64(memory, address + layout->code.file), file,
                          sizeof(file)))
        return NULL;
    if (!is_left_out(function, file))
        snprintf(label, sizeof(label), "%s (%s:", function, file);
    for (char *at = label; (at = strchr(at, ';'));)
        *at = ':';

    uint64_t lines = memory_u64(memory, address + layout->code.lines);
    uint64_t lines_size = memory_u64(memory, lines + OBJECT_SIZE);
    lines_size = MIN(lines_size, MAX_LINES_BYTES);
    size_t size = sizeof(struct code) + strlen(label) + lines_size;
    if (python->code_bytes + size > MAX_CODE_BYTES)
        python_forget(python);
    struct code *code = table_add(&python->codes, key, 2 * sizeof(*key), size);
    if (!code)
        return NULL;
    code->instruction_bytes = 2 * (int64_t)memory_u32(memory, address + OBJECT_SIZE);
    code->first_line = (int)memory_u32(memory, address + layout->code.first_line);
    code->last_offset = INT64_MIN;
    code->label_length = strlen(label);
    code->lines_size = lines_size;
    memory_copy(memory, lines + BYTES_DATA, mempcpy(code->data, label, code->label_length),
                lines_size);
    if (memory->has_failed) {
        table_remove(&python->codes, code);
        return NULL;
    }
    python->code_bytes += size;
    return code;
}

/* In bytes from the code's start. It is just below 0 in a frame that has not begun. */
static int64_t offset_of(const struct python_layout *layout, const struct frame *frame)
{
    if (layout->code.instructions)
        return (int64_t)(frame->instruction - frame->code - layout->code.instructions);
    return (int64_t)(int32_t)frame->instruction * (layout->minor == 10 ? 2 : 1);
}

static const struct code *locate(struct python *python, const struct frame *frame, int64_t offset)
{
    const uint64_t key[2] = {frame->code, frame->globals};
    struct code *code = table_find(&python->codes, key, sizeof(key));

    if (!code)
        code = read_code(python, key);
    if (!code)
        return NULL;
    if (offset < -2 || (python->layout->code.instructions && offset >= code->instruction_bytes)) {
        table_remove(&python->codes, code);
        return NULL;
    }
    if (offset != code->last_offset) {
        int line =
            python_line_at(python->layout->minor, (const uint8_t *)code->data + code->label_length,
                           code->lines_size, code->first_line, offset);

        snprintf(code->last_line, sizeof(code->last_line), "%d);", line);
        code->last_offset = offset;
    }
    return code;
}

bool frames_write(struct python *python, const struct frame *frames, size_t count, bool are_offsets,
                  char stack[PYTHON_STACK_BYTES])
{
    char *const end = stack + PYTHON_STACK_BYTES;
    char *start = end;

    for (const struct frame *frame = frames; frame < frames + count; frame++) {
        const struct code *code =
            locate(python, frame,
                   are_offsets ? (int64_t)frame->instruction : offset_of(python->layout, frame));

        if (!code)
            return false;
        if (!code->label_length)
            continue;
        size_t line_length = strlen(code->last_line);
        if (code->label_length + line_length > (size_t)(start - stack))
            break;
        start -= code->label_length + line_length;
        memcpy(mempcpy(start, code->data, code->label_length), code->last_line, line_length);
    }
    /* The last ';' makes room for the NUL. */
    size_t length = start == end ? 0 : (size_t)(end - start) - 1;
    memmove(stack, start, length);
    stack[length] = '\0';
    return true;
}
