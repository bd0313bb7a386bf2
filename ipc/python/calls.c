/*
 * The agent's hot calls, as built-in functions of Python. A training step leaves the CPU's caches
 * cold, and a call through ctypes would then take many times longer than the agent's own work.
 */
#include "ipc/python/intercept.h"

#include <rankscope/agent.h>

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

/* (name, data_type, comm_name, alg_type: bytes, count, correlation_id, device_id, stream_id,
 * asynchronous, peer or -1: int) -> span */
static object *collective_begin(object *self, object *const *arguments, ssize_t count)
{
    const char *texts[4];
    uint64_t numbers[6];

    if (count != COUNT_OF(texts) + COUNT_OF(numbers))
        return wrong_count(COUNT_OF(texts) + COUNT_OF(numbers));
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        texts[i] = PyBytes_AsString(arguments[i]);
        if (!texts[i])
            return NULL;
    }
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        numbers[i] = PyLong_AsUnsignedLongLongMask(arguments[COUNT_OF(texts) + i]);
        if (numbers[i] == UINT64_MAX && PyErr_Occurred())
            return NULL;
    }
    return PyLong_FromUnsignedLongLong(rankscope_collective_begin(&(struct rankscope_collective){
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
    }));
}

/* (span) */
static object *end(object *self, object *const *arguments, ssize_t count)
{
    if (count != 1)
        return wrong_count(1);
    rankscope_span span = PyLong_AsUnsignedLongLongMask(arguments[0]);
    if (span == UINT64_MAX && PyErr_Occurred())
        return NULL;
    rankscope_end(span);
    return none();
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
    };

    return index < COUNT_OF(methods) ? PyCFunction_NewEx(&methods[index], NULL, NULL) : none();
}
