/*
 * Runs hooks around Python functions, without adding a frame or replacing the function. A "phase"
 * is a hook's range, such as a forward pass, inside which some hooks are skipped on that thread.
 */
#pragma once

#include "ipc/python/python_api.h"

/* _native.py has the same layout. What `before` or `after` raises reaches the function's caller. */
struct hook {
    /*
     * A Python function that gets the call's arguments. It returns a range's name as bytes, b"" for
     * no range, or None to skip both the range and `after`. If `before` is None, b"" is assumed.
     */
    object *before;
    /* None, or a function that gets the call's first argument (or None) and whether it returned. */
    object *after;
    object *domain;           /* of the range, as bytes */
    bool only_outside_phases; /* inside a phase, the function is called without the hook */
    bool may_hold_phases;     /* if false, the thread is in a phase while the range is open */
};

/*
 * From now on, `hook` runs around each call of `function`, which must be a plain Python function.
 * Does nothing if a hook already does. The hook is copied. Call it with the GIL. Returns 0, -ENOSPC
 * for too many different hooks, or -EBUSY if someone else has changed the function's entry point.
 */
int rankscope_python_intercept(object *function, const struct hook *hook);

/*
 * The same for a method that an extension's type defines in C, given as its descriptor. `before`
 * gets only the object, and returns None to skip `after`. It records no range.
 */
int rankscope_python_intercept_method(object *descriptor, const struct hook *hook);

bool thread_is_in_phase(void);
void rankscope_python_leave_phase(void);
