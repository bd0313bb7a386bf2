/* The walker of CPython's memory. The input is the memory, and repeats through all addresses. */
#include "decoders/python/python.h"
#include "proto/record/frames.h"
#include "proto/util/text.h"
#include "tests/fuzz/fuzz.h"

#include <elf.h>

#define BASE 0x400000
#define MAX_THREADS 8

/* Where the seeds have each thing. */
enum {
    DYNAMIC = 0x100,
    HASHES = 0x140,
    SYMBOLS = 0x180,
    NAMES = 0x200,
    VERSION = 0x240,
    RUNTIME = 0x280,
    INTERPRETER = 0x300,
    THREAD = 0x380,
    C_FRAME = 0x440,
    FRAME = 0x460,
    CODE = 0x4c0,
    TEXT = 0x5a0,
    LINES = 0x5e0,
    EXCEPTION = 0x620,
    TRACEBACK = 0x680,
    IMAGE_BYTES = 0x800,
};

static bool read_input(void *context, uint64_t address, void *out, size_t size)
{
    const struct input *input = context;

    for (size_t i = 0; input->size && i < size; i++)
        ((uint8_t *)out)[i] = input->data[(address + i - BASE) % input->size];
    return input->size && address >> 47 == 0;
}

static void check_text(const char *text, size_t room)
{
    char repaired[PYTHON_STACK_BYTES];

    REQUIRE(strnlen(text, room) < room);
    REQUIRE(!strcmp(text_repair(repaired, sizeof(repaired), text), text));
}

/* Returns the last stack that it could read. */
static const char *walk(struct input input)
{
    static char stack[PYTHON_STACK_BYTES], abridged[ABRIDGED_STACK_BYTES];
    static struct python_exception exception;
    static struct memory memory;
    struct python_thread threads[MAX_THREADS];
    struct python python;

    memory = (struct memory){.read = read_input, .context = &input};
    *stack = '\0';
    size_t count = python_open(&python, &memory, BASE)
                       ? 0
                       : python_list_threads(&python, threads, MAX_THREADS);
    for (struct python_thread *thread = threads; thread < threads + count; thread++) {
        if (python_read_stack(&python, thread, stack))
            continue;
        check_text(stack, sizeof(stack));
        check_text(thread->name, sizeof(thread->name));
        check_text(stack_abridge(stack, abridged), sizeof(abridged));
        uint64_t address = python_find_exception(&python, thread);
        if (!address || !python_read_exception(&python, address, &exception))
            continue;
        check_text(exception.message, sizeof(exception.message));
        check_text(exception.stack, sizeof(exception.stack));
    }
    python_forget(&python);
    memory.context = NULL;
    return stack;
}

static void run(struct input input)
{
    walk(input);
}

static uint8_t image[IMAGE_BYTES];

static void put(size_t at, uint64_t value)
{
    memcpy(image + at, &value, sizeof(value));
}

static void put_address(size_t at, size_t target)
{
    put(at, BASE + target);
}

static void put_elf(void)
{
    static const struct {
        const char *name;
        size_t at;
    } symbols[] = {{"Py_Version", VERSION},
                   {"_PyRuntime", RUNTIME},
                   {"PyCode_Type", CODE},
                   {"PyUnicode_Type", TEXT}};
    const Elf64_Ehdr file = {.e_ident = ELFMAG "\2", .e_phoff = sizeof(file), .e_phnum = 2};
    const Elf64_Phdr headers[] = {{.p_type = PT_LOAD}, {.p_type = PT_DYNAMIC, .p_vaddr = DYNAMIC}};
    const Elf64_Dyn dynamic[] = {
        {DT_GNU_HASH, {HASHES}}, {DT_SYMTAB, {SYMBOLS}}, {DT_STRTAB, {NAMES}}, {DT_NULL}};
    uint32_t hashes[5 + COUNT_OF(symbols)] = {1, 1, 0, 0, 1};
    char *name = (char *)image + NAMES;

    for (size_t i = 0; i < COUNT_OF(symbols); i++) {
        const Elf64_Sym symbol = {(uint32_t)(name - (char *)image - NAMES), .st_shndx = 1,
                                  .st_value = symbols[i].at};
        uint32_t hash = 5381;

        for (const char *at = symbols[i].name; *at; at++)
            hash = hash * 33 + (uint8_t)*at;
        hashes[5 + i] = i + 1 < COUNT_OF(symbols) ? hash & ~1U : hash | 1;
        memcpy(image + SYMBOLS + (i + 1) * sizeof(symbol), &symbol, sizeof(symbol));
        name = stpcpy(name, symbols[i].name) + 1;
    }
    memcpy(mempcpy(image, &file, sizeof(file)), headers, sizeof(headers));
    memcpy(image + DYNAMIC, dynamic, sizeof(dynamic));
    memcpy(image + HASHES, hashes, sizeof(hashes));
}

/* One thread of Python 3.12, at line 8 of a function, which handles an exception. */
static void put_interpreter(void)
{
    put_address(RUNTIME + 48, INTERPRETER);
    put_address(INTERPRETER + 72, THREAD);
    put_address(THREAD + 16, INTERPRETER);
    put_address(THREAD + 56, C_FRAME);
    put_address(THREAD + 104, C_FRAME + 8);
    put(THREAD + 136, 1);
    put_address(C_FRAME, FRAME);
    put_address(C_FRAME + 8, EXCEPTION);
    put_address(FRAME, CODE);
    put_address(FRAME + 56, CODE + 192);
    put_address(CODE + 8, CODE);
    put(CODE + 16, 4);
    put(CODE + 68, 7);
    put_address(CODE + 112, TEXT);
    put_address(CODE + 120, TEXT);
    put_address(CODE + 136, LINES);
    put_address(TEXT + 8, TEXT);
    put(TEXT + 16, 1);
    put_address(TEXT + 24, NAMES);
    put(TEXT + 32, 0x64);
    put(TEXT + 40, 'f');
    put(LINES + 16, 3);
    put(LINES + 32, 0xd8);
    put_address(EXCEPTION + 8, TEXT);
    put_address(EXCEPTION + 24, EXCEPTION);
    put(EXCEPTION + 16, 2);
    put_address(EXCEPTION + 32, TEXT);
    put_address(EXCEPTION + 40, TRACEBACK);
    put_address(TRACEBACK + 24, TRACEBACK + 32);
    put_address(TRACEBACK + 56, FRAME);
}

static void make_seeds(void)
{
    for (uint64_t minor = 9; minor <= 15; minor++) {
        memset(image, 0, sizeof(image));
        /* In the other versions every pointer leads to one object, so no list ends. */
        for (size_t at = RUNTIME; minor != 12 && at < IMAGE_BYTES; at += 8)
            put_address(at, CODE);
        put_elf();
        put(VERSION, 0x03000000 | minor << 16);
        if (minor == 12) {
            put_interpreter();
            REQUIRE(!strcmp(walk((struct input){image, sizeof(image)}), "f (f:8)"));
        }
        seed_bytes(image, sizeof(image));
        seed_end();
    }
}

const struct target python_target = {"python", run, make_seeds};
