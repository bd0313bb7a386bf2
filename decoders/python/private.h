/* What the files of this folder share. */
#pragma once

#include "decoders/python/python.h"

/* Bounds the work on one stack, whatever the memory holds. */
#define MAX_READS 2048

/* The offsets that every version has. */
enum {
    OBJECT_TYPE = 8,
    OBJECT_SIZE = 16,
    BYTES_DATA = 32,
    TYPE_NAME = 24,
    THREAD_NEXT = 8,
    THREAD_INTERPRETER = 16,
};

/* The offsets of members in one version's structs, on a 64-bit machine. 0: it has none. */
struct python_layout {
    uint8_t minor;
    uint16_t interpreters_head, threads_head;
    uint16_t main_thread; /* from `interpreters_head` */
    struct {
        uint16_t frame, ident, tid, exception_info;
        bool has_cframe; /* `frame` points to a struct that has the frame at `cframe_frame` */
        uint16_t cframe_frame, exception_value;
    } thread;
    struct {
        uint16_t previous, code, globals, instruction, owner, locals;
    } frame;
    struct {
        uint16_t file, name, first_line, lines, instructions;
    } code;
    uint16_t ascii_data, compact_data, tuple_items, traceback, cached_keys;
};

/* layouts.c. NULL for another version. */
const struct python_layout *python_layout_of(unsigned minor);

/* symbols.c: the address of an exported symbol of the ELF file at `base`, or 0. */
uint64_t elf_find_symbol(struct memory *memory, uint64_t base, const char *name);

/* lines.c: the line of the instruction at that offset in bytes. */
int python_line_at(unsigned minor, const uint8_t *table, size_t size, int first_line,
                   int64_t offset);

/* objects.c. Writes a str as UTF-8, cut to fit. False if the object is none. */
bool python_read_text(struct python *python, uint64_t object, char *out, size_t size);
/* The value of an instance's attribute, or 0. */
uint64_t python_read_attribute(struct python *python, uint64_t object, const char *name);

/* frames.c */
struct frame {
    uint64_t address, previous, code, globals;
    uint64_t instruction; /* as the frame has it: an index, an offset or an address */
};

struct frame frame_read(struct python *python, uint64_t address);
/* `frames` are innermost first. `are_offsets` says that each instruction is an offset in bytes.
 * False if one is no frame. */
bool frames_write(struct python *python, const struct frame *frames, size_t count, bool are_offsets,
                  char stack[PYTHON_STACK_BYTES]);
