/* Decodes the three formats of a code object's table of lines. */
#include "decoders/python/private.h"

#define NO_LINE_3_10 (-128)

enum {
    CODE_ONE_LINE = 10, /* this and the next two move by 0, 1 and 2 lines */
    CODE_NO_COLUMNS = 13,
    CODE_LONG = 14,
    CODE_NO_LINE = 15,
};

/* Pairs of steps in offset and in line. Each says where the next line begins. */
static int64_t line_in_3_9(const uint8_t *table, size_t size, int64_t line, int64_t offset)
{
    for (size_t at = 0; at + 1 < size; at += 2) {
        offset -= table[at];
        if (offset < 0)
            break;
        line += (int8_t)table[at + 1];
    }
    return line;
}

/* Pairs of a length and a step in line. */
static int64_t line_in_3_10(const uint8_t *table, size_t size, int64_t line, int64_t offset)
{
    for (size_t at = 0; at + 1 < size && offset >= 0; at += 2) {
        if ((int8_t)table[at + 1] != NO_LINE_3_10)
            line += (int8_t)table[at + 1];
        offset -= table[at];
    }
    return line;
}

/* Six bits in each byte, the lowest first. The lowest bit of all is the sign. */
static int64_t read_signed(const uint8_t *table, size_t size, size_t at)
{
    uint64_t value = 0;

    for (unsigned shift = 0; at < size && shift < 32; shift += 6, at++) {
        value |= (uint64_t)(table[at] & 63) << shift;
        if (!(table[at] & 64))
            break;
    }
    return value & 1 ? -(int64_t)(value >> 1) : (int64_t)(value >> 1);
}

/* Entries of any length. Only an entry's first byte has its top bit set. */
static int64_t line_from_3_11(const uint8_t *table, size_t size, int64_t line, int64_t offset)
{
    for (size_t at = 0; at < size && offset >= 0; at++) {
        unsigned code = table[at] >> 3 & 15;

        if (!(table[at] & 128))
            continue;
        if (code == CODE_NO_COLUMNS || code == CODE_LONG)
            line += read_signed(table, size, at + 1);
        else if (code >= CODE_ONE_LINE && code != CODE_NO_LINE)
            line += code - CODE_ONE_LINE;
        offset -= 2 * (int64_t)((table[at] & 7) + 1);
    }
    return line;
}

int python_line_at(unsigned minor, const uint8_t *table, size_t size, int first_line,
                   int64_t offset)
{
    int64_t line;

    if (minor == 9)
        line = line_in_3_9(table, size, first_line, offset);
    else if (minor == 10)
        line = line_in_3_10(table, size, first_line, offset);
    else
        line = line_from_3_11(table, size, first_line, offset);
    return line > 0 && line <= INT32_MAX ? (int)line : 0;
}
