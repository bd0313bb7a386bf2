/*
 * Samples the stack of each Python thread, on the agent's sampler thread.
 *
 * Before Python 3.12 any allocation may start a garbage collection. A collection inside
 * sys._current_frames() can deadlock (python/cpython 106883), and any collection would run the
 * job's finalizers on our thread. So the collector is off during a sample. This is C because
 * running bytecode could release the GIL. While we keep the GIL, no other thread can see or change
 * the collector's state, or return from a frame that we hold.
 */
#include "ipc/python/python_api.h"
#include "ipc/ring/ring.h"

#include <limits.h>
#include <rankscope/agent.h>
#include <stdio.h>

#define MAX_FRAMES 128

typedef void (*sampler)(void);
/* Returns the function for rankscope_set_sampler(). Frames under `own_folder` are left out. */
sampler rankscope_python_sampler(object *sys, object *gc, object *threading,
                                 const char *own_folder);

/* Set with the GIL, before the first sample. */
static struct {
    object *current_frames, *gc_is_enabled, *gc_disable, *gc_enable, *threading;
    char own_folder[PATH_MAX];
} python;

/* Bypasses a class's own __getattr__, which would run bytecode. NULL for a missing attribute. */
static object *get_attribute(object *owner, const char *name)
{
    object *key = PyUnicode_InternFromString(name);
    object *value = key ? PyObject_GenericGetAttr(owner, key) : NULL;

    Py_DecRef(key);
    PyErr_Clear();
    return value;
}

static void copy_text_attribute(object *owner, const char *name, char *text, size_t room)
{
    object *value = get_attribute(owner, name);
    object *bytes = value ? PyUnicode_AsEncodedString(value, "utf-8", "replace") : NULL;

    snprintf(text, room, "%s", bytes ? PyBytes_AsString(bytes) : "");
    Py_DecRef(bytes);
    Py_DecRef(value);
    PyErr_Clear();
}

/* Returns the length of the text, or 0 for a frame of our own. */
static size_t describe_frame(object *frame, char *text, size_t room)
{
    char name[RING_NAME_BYTES], file[PATH_MAX];
    object *code = PyFrame_GetCode(frame);

    copy_text_attribute(code, "co_name", name, sizeof(name));
    copy_text_attribute(code, "co_filename", file, sizeof(file));
    Py_DecRef(code);
    if (!strncmp(file, python.own_folder, strlen(python.own_folder)))
        return 0;
    snprintf(text, room, "%s (%s:%d)", name, file, PyFrame_GetLineNumber(frame));
    for (char *at = strchr(text, ';'); at; at = strchr(at, ';'))
        *at = ':';
    return strlen(text);
}

/* Fills `stack` from its end, innermost frame first, and returns where the text begins. */
static const char *fold_stack(object *frame, char *stack, size_t room)
{
    char *const end = stack + room - 1;
    char *start = end;

    *end = '\0';
    Py_IncRef(frame);
    for (int count = 0; frame && count < MAX_FRAMES;) {
        char text[RING_NAME_BYTES + PATH_MAX + 16];
        size_t length = describe_frame(frame, text, sizeof(text));

        if (length + 1 > (size_t)(start - stack))
            break;
        if (length) {
            if (start != end)
                *--start = ';';
            start -= length;
            memcpy(start, text, length);
            count++;
        }
        object *caller = PyFrame_GetBack(frame);
        Py_DecRef(frame);
        frame = caller;
    }
    Py_DecRef(frame);
    PyErr_Clear();
    return start;
}

/* Returns the Linux thread id of a threading.Thread, or 0 if it is not known. */
static uint32_t thread_id(object *thread)
{
    object *main_thread = get_attribute(python.threading, "_main_thread");
    object *native_id = get_attribute(thread, "_native_id");
    uint32_t tid = 0;

    /* After a fork, an older Python still has the parent's id for the main thread. */
    if (thread == main_thread)
        tid = (uint32_t)getpid();
    else if (native_id && native_id != Py_None)
        tid = (uint32_t)PyLong_AsUnsignedLongLongMask(native_id);
    Py_DecRef(native_id);
    Py_DecRef(main_thread);
    return tid;
}

static void sample_thread(object *thread, object *frame)
{
    char name[RING_NAME_BYTES], stack[RING_STACK_BYTES];
    uint32_t tid = thread_id(thread);

    if (!tid)
        return;
    copy_text_attribute(thread, "_name", name, sizeof(name));
    rankscope_sample(tid, name, fold_stack(frame, stack, sizeof(stack)));
}

static void sample_threads(void)
{
    object *frames = PyObject_CallFunctionObjArgs(python.current_frames, NULL);
    object *ident, *frame;

    if (!frames)
        return;
    /* Not threading.enumerate(), whose lock a stuck thread may hold. */
    object *threads = get_attribute(python.threading, "_active");
    for (ssize_t position = 0; threads && PyDict_Next(frames, &position, &ident, &frame);) {
        object *thread = PyDict_GetItem(threads, ident);

        if (thread)
            sample_thread(thread, frame);
    }
    Py_DecRef(threads);
    Py_DecRef(frames);
}

/* Calls `function` with no arguments, and returns whether its result is true. */
static bool call(object *function)
{
    object *result = PyObject_CallFunctionObjArgs(function, NULL);
    bool is_true = result && PyObject_IsTrue(result) == 1;

    Py_DecRef(result);
    PyErr_Clear();
    return is_true;
}

static void take_sample(void)
{
    int state = PyGILState_Ensure();
    bool was_collecting = call(python.gc_is_enabled);

    call(python.gc_disable);
    sample_threads();
    PyErr_Clear();
    if (was_collecting)
        call(python.gc_enable);
    PyGILState_Release(state);
}

sampler rankscope_python_sampler(object *sys, object *gc, object *threading, const char *own_folder)
{
    python.current_frames = get_attribute(sys, "_current_frames");
    python.gc_is_enabled = get_attribute(gc, "isenabled");
    python.gc_disable = get_attribute(gc, "disable");
    python.gc_enable = get_attribute(gc, "enable");
    Py_IncRef(threading);
    python.threading = threading;
    snprintf(python.own_folder, sizeof(python.own_folder), "%s", own_folder);
    return take_sample;
}
