/*
 * The agent's hot calls, as built-in functions of Python. A training step leaves the CPU's caches
 * cold, and a call through ctypes would then take many times longer than the agent's own work.
 */
#include "ipc/python/intercept.h"

#include <rankscope/agent.h>
#include <string.h>

object *rankscope_python_collection_callback(object *function);
object *rankscope_python_function(size_t index);

static object *none(void)
{
    return Py_BuildValue("");
}

static object *wrong_count(int wanted)
{
    return PyErr_Format(PyExc_TypeError, "this call of the agent's takes %d arguments", wanted);
}

static object *step(object *self, object *const *arguments, ssize_t count)
{
    rankscope_step();
    return none();
}

static object *step_inferred(object *self, object *const *arguments, ssize_t count)
{
    rankscope_step_inferred();
    return none();
}

/* (name: bytes, domain: bytes) -> span */
static object *range_begin(object *self, object *const *arguments, ssize_t count)
{
    if (count != 2)
        return wrong_count(2);
    const char *name = PyBytes_AsString(arguments[0]);
    const char *domain = name ? PyBytes_AsString(arguments[1]) : NULL;
    return domain ? PyLong_FromUnsignedLongLong(rankscope_range_begin(name, domain)) : NULL;
}

static bool read_numbers(object *const *arguments, uint64_t *numbers, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        numbers[i] = PyLong_AsUnsignedLongLongMask(arguments[i]);
        if (numbers[i] == UINT64_MAX && PyErr_Occurred())
            return false;
    }
    return true;
}

#define COLLECTIVE_ARGUMENTS 10

/* name, data_type, comm_name, alg_type: bytes, count, correlation_id, device_id, stream_id,
 * asynchronous, peer or -1: int */
static bool read_collective(object *const *arguments, struct rankscope_collective *collective)
{
    const char *texts[4];
    uint64_t numbers[COLLECTIVE_ARGUMENTS - COUNT_OF(texts)];

    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        texts[i] = PyBytes_AsString(arguments[i]);
        if (!texts[i])
            return false;
    }
    if (!read_numbers(arguments + COUNT_OF(texts), numbers, COUNT_OF(numbers)))
        return false;
    *collective = (struct rankscope_collective){
        .size = sizeof(struct rankscope_collective),
        .name = texts[0],
        .data_type = texts[1],
        .comm_name = texts[2],
        .alg_type = texts[3],
        .count = numbers[0],
        .correlation_id = numbers[1],
        .device_id = (uint32_t)numbers[2],
        .stream_id = (uint32_t)numbers[3],
        .asynchronous = numbers[4],
        .peer = (uint32_t)numbers[5],
        .has_peer = numbers[5] <= UINT32_MAX,
    };
    return true;
}

/* (a collective's arguments) -> span */
static object *collective_begin(object *self, object *const *arguments, ssize_t count)
{
    struct rankscope_collective collective;

    if (count != COLLECTIVE_ARGUMENTS)
        return wrong_count(COLLECTIVE_ARGUMENTS);
    if (!read_collective(arguments, &collective))
        return NULL;
    return PyLong_FromUnsignedLongLong(rankscope_collective_begin(&collective));
}

/* (comm_name: bytes) -> int */
static object *collective_count(object *self, object *const *arguments, ssize_t count)
{
    if (count != 1)
        return wrong_count(1);
    const char *name = PyBytes_AsString(arguments[0]);
    return name ? PyLong_FromUnsignedLongLong(rankscope_collective_count(name)) : NULL;
}

/* (start_ns, end_ns, unfinished, seq: int, a collective's arguments) -> span */
static object *timed_collective(object *self, object *const *arguments, ssize_t count)
{
    struct rankscope_collective collective;
    uint64_t numbers[4];

    if (count != COUNT_OF(numbers) + COLLECTIVE_ARGUMENTS)
        return wrong_count(COUNT_OF(numbers) + COLLECTIVE_ARGUMENTS);
    if (!read_numbers(arguments, numbers, COUNT_OF(numbers)) ||
        !read_collective(arguments + COUNT_OF(numbers), &collective))
        return NULL;
    return PyLong_FromUnsignedLongLong(rankscope_device_span(&(struct rankscope_device_span){
        .size = sizeof(struct rankscope_device_span),
        .start_ns = (int64_t)numbers[0],
        .end_ns = (int64_t)numbers[1],
        .unfinished = numbers[2],
        .seq = numbers[3],
        .collective = &collective,
    }));
}

/* (start_ns, end_ns, unfinished, queued_ns, untimed_waits, device_id, stream_id: int, name: bytes)
 * -> span */
static object *stream_span(object *self, object *const *arguments, ssize_t count)
{
    uint64_t numbers[7];

    if (count != COUNT_OF(numbers) + 1)
        return wrong_count(COUNT_OF(numbers) + 1);
    const char *name = PyBytes_AsString(arguments[COUNT_OF(numbers)]);
    if (!name || !read_numbers(arguments, numbers, COUNT_OF(numbers)))
        return NULL;
    return PyLong_FromUnsignedLongLong(rankscope_device_span(&(struct rankscope_device_span){
        .size = sizeof(struct rankscope_device_span),
        .start_ns = (int64_t)numbers[0],
        .end_ns = (int64_t)numbers[1],
        .unfinished = numbers[2],
        .queued_ns = numbers[3],
        .untimed_waits = numbers[4],
        .device_id = (uint32_t)numbers[5],
        .stream_id = (uint32_t)numbers[6],
        .name = name,
    }));
}

static object *call_with_span(void (*call)(rankscope_span span), object *const *arguments,
                              ssize_t count)
{
    rankscope_span span;

    if (count != 1)
        return wrong_count(1);
    if (!read_numbers(arguments, &span, 1))
        return NULL;
    call(span);
    return none();
}

static object *end(object *self, object *const *arguments, ssize_t count)
{
    return call_with_span(rankscope_end, arguments, count);
}

static object *withdraw(object *self, object *const *arguments, ssize_t count)
{
    return call_with_span(rankscope_withdraw, arguments, count);
}

/*
 * The entry in gc.callbacks. It is in C because Python would run a pending signal handler inside a
 * callback that had bytecode, and then discard the handler's KeyboardInterrupt or SystemExit.
 */
static object *on_collection(object *self, object *const *arguments, ssize_t count)
{
    static const char *const names[] = {"generation 0", "generation 1", "generation 2"};
    static rankscope_span collection; /* only one collection runs at a time */

    if (count != 2)
        return wrong_count(2);
    rankscope_end(collection);
    collection = 0;
    if (PyUnicode_CompareWithASCIIString(arguments[0], "start") || !rankscope_enabled())
        return none();
    object *generation = PyDict_GetItemString(arguments[1], "generation");
    collection = rankscope_range_begin(
        names[generation ? PyLong_AsUnsignedLongLongMask(generation) % 3 : 0], "gc");
    return none();
}

static object *deferred_error[3];

static int raise_deferred_error(void *unused)
{
    PyErr_Restore(deferred_error[0], deferred_error[1], deferred_error[2]);
    memset(deferred_error, 0, sizeof(deferred_error));
    return -1;
}

/*
 * An entry in gc.callbacks that calls `function` with the phase, "start" or "stop", of each full
 * collection. What a signal handler raises meanwhile is raised again after the collection.
 */
static object *on_full_collection(object *function, object *const *arguments, ssize_t count)
{
    if (count != 2)
        return wrong_count(2);
    object *generation = PyDict_GetItemString(arguments[1], "generation");
    if (!generation || PyLong_AsUnsignedLongLongMask(generation) != 2)
        return none();
    object *result = PyObject_CallFunctionObjArgs(function, arguments[0], NULL);
    if (result || deferred_error[0])
        return result;
    PyErr_Fetch(&deferred_error[0], &deferred_error[1], &deferred_error[2]);
    if (Py_AddPendingCall(raise_deferred_error, NULL) == 0)
        return none();
    raise_deferred_error(NULL);
    return NULL;
}

object *rankscope_python_collection_callback(object *function)
{
    static struct method method = {"on_full_collection", on_full_collection, METH_FASTCALL, NULL};

    return PyCFunction_NewEx(&method, function, NULL);
}

static object *in_phase(object *self, object *const *arguments, ssize_t count)
{
    return PyBool_FromLong(thread_is_in_phase());
}

/* Returns built-in function number `index`, or None. _native.py relies on the order. */
object *rankscope_python_function(size_t index)
{
    static struct method methods[] = {
        {"step", step, METH_FASTCALL, NULL},
        {"step_inferred", step_inferred, METH_FASTCALL, NULL},
        {"range_begin", range_begin, METH_FASTCALL, NULL},
        {"collective_begin", collective_begin, METH_FASTCALL, NULL},
        {"end", end, METH_FASTCALL, NULL},
        {"on_collection", on_collection, METH_FASTCALL, NULL},
        {"in_phase", in_phase, METH_FASTCALL, NULL},
        {"collective_count", collective_count, METH_FASTCALL, NULL},
        {"timed_collective", timed_collective, METH_FASTCALL, NULL},
        {"stream_span", stream_span, METH_FASTCALL, NULL},
        {"withdraw", withdraw, METH_FASTCALL, NULL},
    };

    return index < COUNT_OF(methods) ? PyCFunction_NewEx(&methods[index], NULL, NULL) : none();
}
