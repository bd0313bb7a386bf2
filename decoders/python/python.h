/*
 * Reads the threads, stacks and exceptions of CPython 3.9 to 3.14 from its memory, while it runs.
 * The memory may change between two reads, or be forged, so nothing in it is trusted.
 */
#pragma once

#include "decoders/python/memory.h"
#include "proto/util/table.h"

#define PYTHON_MAX_FRAMES 128
#define PYTHON_STACK_BYTES (8 * KIB)
#define PYTHON_NAME_BYTES 128
#define PYTHON_MESSAGE_BYTES 1024

struct python {
    struct memory *memory;
    uint32_t version; /* as PY_VERSION_HEX; before 3.11 without the patch level; 0 before 3.9 */
    bool is_free_threaded;

    const struct python_layout *layout;
    uint64_t runtime, code_type, unicode_type;
    uint64_t interpreters_head, threads_head; /* offsets that differ between patch levels */
    struct table codes;
    size_t code_bytes;
};

/*
 * `base` is where an ELF file begins in memory. Returns -ENOENT if that is no CPython, and -ENOTSUP
 * if it is one that cannot be read. Then `version` and `is_free_threaded` say which.
 */
int python_open(struct python *python, struct memory *memory, uint64_t base);
/* Frees the names of functions that it has read. It stays usable. */
void python_forget(struct python *python);

struct python_thread {
    uint64_t state, ident; /* its PyThreadState and its pthread_t */
    uint64_t root;         /* its outermost frame, at the last read */
    uint32_t tid;          /* in the process's own PID namespace */
    bool is_main;
    char name[64]; /* empty unless the module threading has started it */
};

/* Lists the main interpreter's threads, without their names. 0 if the list changed meanwhile. */
size_t python_list_threads(struct python *python, struct python_thread *threads, size_t room);

/*
 * Writes "function (file:line)" for each frame, outermost first, joined by ';'. Of a deeper stack
 * the outermost frames are cut. Fills in the thread's name. Returns -ESRCH if the thread has ended,
 * and -EAGAIN if each of several reads was torn.
 */
int python_read_stack(struct python *python, struct python_thread *thread,
                      char stack[PYTHON_STACK_BYTES]);

struct python_exception {
    char type[PYTHON_NAME_BYTES], message[PYTHON_MESSAGE_BYTES], stack[PYTHON_STACK_BYTES];
};

/* Just after python_read_stack(): the exception that an `except` or `finally` handles, or 0. */
uint64_t python_find_exception(struct python *python, const struct python_thread *thread);
/* The message is its first argument that is a text. The stack ends where it was raised. */
bool python_read_exception(struct python *python, uint64_t address,
                           struct python_exception *exception);
