/*
 * Looks a symbol up in the GNU hash table of a loaded ELF file. The file itself is never opened: it
 * may have been replaced, or lie on a file system that does not answer.
 */
#include "decoders/python/private.h"

#include <elf.h>

#define MAX_HEADERS 64
#define MAX_DYNAMIC_ENTRIES 256
#define MAX_CHAIN 256

struct tables {
    uint64_t bias; /* what is added to the file's addresses */
    uint64_t hashes, symbols, names;
};

/* Returns the address of the dynamic section, or 0. */
static uint64_t read_headers(struct memory *memory, uint64_t base, struct tables *tables)
{
    uint64_t dynamic = 0;
    Elf64_Ehdr file;

    memory_copy(memory, base, &file, sizeof(file));
    if (memcmp(file.e_ident, ELFMAG, SELFMAG) != 0 || file.e_ident[EI_CLASS] != ELFCLASS64)
        return 0;
    for (size_t i = 0; i < MIN(file.e_phnum, MAX_HEADERS); i++) {
        Elf64_Phdr header;

        memory_copy(memory, base + file.e_phoff + i * sizeof(header), &header, sizeof(header));
        if (header.p_type == PT_LOAD && !header.p_offset)
            tables->bias = base - header.p_vaddr;
        if (header.p_type == PT_DYNAMIC)
            dynamic = header.p_vaddr;
    }
    return dynamic ? dynamic + tables->bias : 0;
}

static struct tables find_tables(struct memory *memory, uint64_t base)
{
    struct tables tables = {0};
    uint64_t dynamic = read_headers(memory, base, &tables);

    for (size_t i = 0; dynamic && i < MAX_DYNAMIC_ENTRIES; i++) {
        Elf64_Dyn entry;

        memory_copy(memory, dynamic + i * sizeof(entry), &entry, sizeof(entry));
        /* glibc's loader relocates these in place, and musl's does not. */
        uint64_t address = entry.d_un.d_ptr + (entry.d_un.d_ptr < tables.bias ? tables.bias : 0);
        if (entry.d_tag == DT_NULL)
            break;
        if (entry.d_tag == DT_GNU_HASH)
            tables.hashes = address;
        else if (entry.d_tag == DT_SYMTAB)
            tables.symbols = address;
        else if (entry.d_tag == DT_STRTAB)
            tables.names = address;
    }
    return tables;
}

uint64_t elf_find_symbol(struct memory *memory, uint64_t base, const char *name)
{
    struct {
        uint32_t bucket_count, first_symbol, bloom_words, bloom_shift;
    } head;
    uint32_t hash = 5381;

    memory_begin(memory, MAX_READS);
    const struct tables tables = find_tables(memory, base);
    memory_copy(memory, tables.hashes, &head, sizeof(head));
    if (!head.bucket_count)
        return 0;
    for (const char *at = name; *at; at++)
        hash = hash * 33 + (uint8_t)*at;

    uint64_t buckets = tables.hashes + sizeof(head) + 8 * (uint64_t)head.bloom_words;
    uint64_t chains = buckets + 4 * ((uint64_t)head.bucket_count - head.first_symbol);
    uint64_t first = memory_u32(memory, buckets + 4 * (uint64_t)(hash % head.bucket_count));
    for (uint64_t index = first; first && index < first + MAX_CHAIN; index++) {
        uint32_t its_hash = memory_u32(memory, chains + 4 * index);
        char its_name[PYTHON_NAME_BYTES];
        Elf64_Sym symbol;

        if ((its_hash | 1) == (hash | 1)) {
            memory_copy(memory, tables.symbols + index * sizeof(symbol), &symbol, sizeof(symbol));
            memory_text(memory, tables.names + symbol.st_name, its_name, sizeof(its_name));
            if (!strcmp(its_name, name) && symbol.st_shndx != SHN_UNDEF)
                return tables.bias + symbol.st_value;
        }
        if (its_hash & 1)
            break;
    }
    return 0;
}
