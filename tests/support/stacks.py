"""A C++ program whose stacks are known, and what the tests of stacks ask of a monitor."""

from pathlib import Path

from support.rig import select_records

# It makes its own system calls, as the C library has no frame pointers to walk through.
PROGRAM = r"""
#include <sys/syscall.h>
#include <time.h>
namespace loader {
__attribute__((noinline)) void wait_for_batch(long ns)
{
    timespec time = {ns / 1000000000, ns % 1000000000};
#ifdef __x86_64__
    long number = SYS_nanosleep;
    asm volatile("syscall" : "+a"(number) : "D"(&time), "S"(0) : "rcx", "r11", "memory");
#else
    register long number asm("x8") = SYS_nanosleep, first asm("x0") = (long)&time, no asm("x1") = 0;
    asm volatile("svc 0" : "+r"(first) : "r"(number), "r"(no) : "memory");
#endif
    time = {};
    clock_gettime(CLOCK_MONOTONIC, &time);
}
}
static void train_step(long ns) { loader::wait_for_batch(ns); loader::wait_for_batch(200000); }
int main(int argc, char **) { for (;;) train_step(argc > 1 ? 600000000000 : 20000000); }
"""


def attached(rig, argv, *arguments, **options):
    process = rig.start(argv, **options)
    rig.cli("attach", process.pid, *arguments)
    return process


def sleeps(records, **fields):
    return select_records(records, "OffCpu", state="sleeping", unfinished=None, **fields)


def helpers_of(monitor):
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            text = status.read_text()
        except (FileNotFoundError, ProcessLookupError):
            continue
        if f"\nPPid:\t{monitor.pid}\n" in text:
            found.append(dict(line.split(":", 1) for line in text.splitlines()))
    return found
