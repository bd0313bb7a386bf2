/* Where each version of CPython keeps what is read here, as offsetof() gives it in its headers. */
#include "decoders/python/private.h"

/* From 3.13 the runtime's own table of offsets gives `interpreters_head` and `threads_head`. */
static const struct python_layout layouts[] = {
    {
        .minor = 9,
        .interpreters_head = 32,
        .threads_head = 8,
        .main_thread = 40,
        .thread = {.frame = 24, .ident = 176, .exception_info = 144, .exception_value = 8},
        .frame = {.previous = 24, .code = 32, .globals = 48, .instruction = 104, .locals = 360},
        .code = {.file = 104, .name = 112, .first_line = 40, .lines = 120},
        .ascii_data = 48,
        .compact_data = 72,
        .tuple_items = 24,
        .traceback = 32,
    },
    {
        .minor = 10,
        .interpreters_head = 32,
        .threads_head = 8,
        .main_thread = 40,
        .thread = {.frame = 24, .ident = 176, .exception_info = 144, .exception_value = 8},
        .frame = {.previous = 24, .code = 32, .globals = 48, .instruction = 96, .locals = 352},
        .code = {.file = 104, .name = 112, .first_line = 40, .lines = 120},
        .ascii_data = 48,
        .compact_data = 72,
        .tuple_items = 24,
        .traceback = 32,
    },
    {
        .minor = 11,
        .interpreters_head = 40,
        .threads_head = 16,
        .main_thread = 40,
        .thread = {.frame = 56,
                   .ident = 152,
                   .tid = 160,
                   .exception_info = 120,
                   .has_cframe = true,
                   .cframe_frame = 8},
        .frame = {.previous = 48,
                  .code = 32,
                  .globals = 8,
                  .instruction = 56,
                  .owner = 69,
                  .locals = 72},
        .code = {.file = 112, .name = 120, .first_line = 72, .lines = 136, .instructions = 184},
        .ascii_data = 48,
        .compact_data = 72,
        .tuple_items = 24,
        .traceback = 40,
        .cached_keys = 872,
    },
    {
        .minor = 12,
        .interpreters_head = 40,
        .threads_head = 72,
        .main_thread = 24,
        .thread =
            {.frame = 56, .ident = 136, .tid = 144, .exception_info = 104, .has_cframe = true},
        .frame = {.previous = 8, .globals = 24, .instruction = 56, .owner = 70, .locals = 72},
        .code = {.file = 112, .name = 120, .first_line = 68, .lines = 136, .instructions = 192},
        .ascii_data = 40,
        .compact_data = 56,
        .tuple_items = 24,
        .traceback = 40,
        .cached_keys = 880,
    },
    {
        .minor = 13,
        .main_thread = 24,
        .thread = {.frame = 72, .ident = 152, .tid = 160, .exception_info = 120},
        .frame = {.previous = 8, .globals = 24, .instruction = 56, .owner = 70, .locals = 72},
        .code = {.file = 112, .name = 120, .first_line = 68, .lines = 136, .instructions = 200},
        .ascii_data = 40,
        .compact_data = 56,
        .tuple_items = 24,
        .traceback = 40,
        .cached_keys = 880,
    },
    {
        .minor = 14,
        .main_thread = 24,
        .thread = {.frame = 72, .ident = 152, .tid = 160, .exception_info = 120},
        .frame = {.previous = 8, .globals = 24, .instruction = 56, .owner = 74, .locals = 80},
        .code = {.file = 112, .name = 120, .first_line = 68, .lines = 136, .instructions = 208},
        .ascii_data = 40,
        .compact_data = 56,
        .tuple_items = 32,
        .traceback = 40,
        .cached_keys = 880,
    },
};

const struct python_layout *python_layout_of(unsigned minor)
{
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        if (layouts[i].minor == minor)
            return &layouts[i];
    return NULL;
}
