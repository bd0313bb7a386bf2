/*
 * A trainer that obeys lines of "COMMAND NUMBER", and answers each with how many records it has
 * made. It says first whether it has registered. marks N         makes so many, as fast as it can
 *   faults N        touches so many new pages
 *   work N          until the next line: a step of N marks, and a short sleep
 *   header N, spans N, names N, records N
 *                   the same with N marks, and writes random bytes over that part of its ring
 */
#include "ipc/agent/writer.h"

#include <err.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_ROUNDS 1000000
#define SCRIBBLES 24

static uint64_t made;

static void make_marks(long count)
{
    for (long i = 0; i < count; i++)
        rankscope_mark("work", "c");
    made += (uint64_t)count;
}

static void make_faults(long count)
{
    size_t page = (size_t)getpagesize(), size = (size_t)count * page;
    volatile char *memory =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (memory == MAP_FAILED)
        err(1, "mmap");
    madvise((void *)memory, size, MADV_NOHUGEPAGE);
    for (size_t at = 0; at < size; at += page)
        memory[at] = 1;
    munmap((void *)memory, size);
}

/* Small changes get past more of the reader's checks than whole random words do. */
static void scribble(void *start, size_t size)
{
    for (int i = 0; i < SCRIBBLES; i++) {
        volatile uint8_t *at = (uint8_t *)start + (size_t)random() % size;

        if (i % 3 == 2)
            *at = 0xff;
        else
            *at = (uint8_t)(i % 3 == 0 ? random() : random() % 16);
    }
}

static void scribble_over(const char *part)
{
    struct ring *ring = writer->ring;
    size_t head = load_acquire(&ring->head) & writer->mask, fresh = MIN(head, KIB);

    if (!strcmp(part, "header")) {
        scribble(ring, offsetof(struct ring, touched));
        scribble(ring, offsetof(struct ring, unused3));
    } else if (!strcmp(part, "spans")) {
        scribble(ring->touched, sizeof(ring->touched));
        scribble(ring->slots, sizeof(ring->slots));
        scribble(&ring->slots[random() % 4], offsetof(struct ring_slot, rest));
    } else if (!strcmp(part, "names")) {
        scribble(&ring->kept, offsetof(struct ring_kept, data));
        scribble(ring->kept.data, 4 * KIB);
    } else if (!strcmp(part, "records")) {
        scribble(ring->data + head - fresh, fresh + 1);
    } else if (strcmp(part, "work") != 0) {
        errx(2, "no such command: %s", part);
    }
}

static void work(const char *part, long marks)
{
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    int rounds = 0;

    do {
        make_marks(marks);
        rankscope_step();
        made++;
        scribble_over(part);
    } while (!poll(&input, 1, 2) && ++rounds < MAX_ROUNDS);
}

int main(void)
{
    const struct rankscope_identity identity = {.size = sizeof(identity), .timeout_ms = 60000};
    char line[64];

    setvbuf(stdin, NULL, _IONBF, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts(rankscope_register(&identity, NULL) ? "false" : "true");
    while (fgets(line, sizeof(line), stdin)) {
        char *rest = line;
        const char *command = strsep(&rest, " ");
        long number = rest ? strtol(rest, NULL, 10) : 0;

        if (!strcmp(command, "marks"))
            make_marks(number);
        else if (!strcmp(command, "faults"))
            make_faults(number);
        else
            work(command, number);
        printf("%" PRIu64 "\n", made);
    }
    return 0;
}
