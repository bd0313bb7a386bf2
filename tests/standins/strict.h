/* What the stand-ins for the vendor's libraries share. A wrong argument or order aborts. */
#pragma once

#include "proto/util/base.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : (fprintf(stderr, "%s(): %s\n", __func__, #condition), abort()))

/* Every vendor function that the agent calls begins with this. */
#define ENTER()                                                                                    \
    do {                                                                                           \
        REQUIRE(getpid() == owner && !is_destroyed);                                               \
        while (!strcmp(standin_hangs_in, __func__))                                                \
            standin_is_hung = true, pause();                                                       \
    } while (0)

char standin_hangs_in[64];
bool standin_is_hung;

static pid_t owner;
static bool is_destroyed;
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static bool is_in_use(void);

__attribute__((constructor)) static void on_load(void)
{
    owner = getpid();
}

static void destroy(void)
{
    REQUIRE(getpid() != owner || standin_is_hung || !is_in_use());
    is_destroyed = !standin_is_hung;
}

/* As a C++ object that is made at first use: its destructor runs before any library's. */
static inline void construct(void)
{
    static bool is_made;

    if (!is_made)
        atexit(destroy);
    is_made = true;
}
