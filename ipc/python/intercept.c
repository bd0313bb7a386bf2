/*
 * Intercepts calls of a Python function by changing its vectorcall pointer (PEP 590), the C entry
 * point through which the interpreter calls it, and those of a method in C by changing its table.
 */
#include "ipc/python/intercept.h"

#include <rankscope/agent.h>
#include <string.h>

#define MAX_HOOKS 48

/* Hooks are added with the GIL held, and never removed. */
static struct hook hooks[MAX_HOOKS];
static size_t hook_count;
static size_t entry_offset;         /* of the vectorcall pointer in a function */
static vectorcall interpreter_call; /* the entry point of a function that nobody has changed */

/* See intercept.h. It keeps a module called inside a forward pass from recording another one. */
static __thread bool in_phase;

bool thread_is_in_phase(void)
{
    return in_phase;
}

void rankscope_python_leave_phase(void)
{
    in_phase = false;
}

static vectorcall *entry_of(object *function)
{
    return (vectorcall *)((char *)function + entry_offset);
}

/* Owns `result`, which is NULL if the function raised. Returns it, or NULL if `after` raises. */
static object *run_after(const struct hook *hook, object *first, object *result)
{
    object *has_returned = PyBool_FromLong(result != NULL);
    object *kind, *value, *traceback;

    PyErr_Fetch(&kind, &value, &traceback);
    object *outcome = PyObject_CallFunctionObjArgs(hook->after, first, has_returned, NULL);
    Py_DecRef(has_returned);
    if (!outcome) {
        Py_DecRef(kind);
        Py_DecRef(value);
        Py_DecRef(traceback);
        Py_DecRef(result);
        return NULL;
    }
    Py_DecRef(outcome);
    PyErr_Restore(kind, value, traceback);
    return result;
}

static object *call_with_hook(const struct hook *hook, object *function, object *const *arguments,
                              size_t count_and_flag, object *keywords)
{
    const bool was_in_phase = in_phase;
    rankscope_span span = 0;

    if (hook->only_outside_phases && was_in_phase)
        return interpreter_call(function, arguments, count_and_flag, keywords);
    if (hook->before != Py_None) {
        object *name = interpreter_call(hook->before, arguments, count_and_flag, keywords);

        if (!name)
            return NULL;
        if (name == Py_None) {
            Py_DecRef(name);
            return interpreter_call(function, arguments, count_and_flag, keywords);
        }
        const char *text = PyBytes_AsString(name);
        if (text && *text) {
            span = rankscope_range_begin(text, PyBytes_AsString(hook->domain));
            in_phase = was_in_phase || !hook->may_hold_phases;
        }
        Py_DecRef(name);
        if (!text)
            return NULL;
    }
    object *result = interpreter_call(function, arguments, count_and_flag, keywords);
    in_phase = was_in_phase;
    rankscope_end(span);
    if (hook->after == Py_None)
        return result;
    return run_after(hook, count_and_flag & ~VECTORCALL_FLAG ? arguments[0] : Py_None, result);
}

/*
 * A Python function has no room for a pointer to its hook, so each hook has its own entry point. A
 * map from function to hook would cost a look-up for each call, and keep the functions alive.
 */
/* clang-format off */
#define FOR_EACH_HOOK(X) \
    X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15) \
    X(16) X(17) X(18) X(19) X(20) X(21) X(22) X(23) X(24) X(25) X(26) X(27) X(28) X(29) \
    X(30) X(31) X(32) X(33) X(34) X(35) X(36) X(37) X(38) X(39) X(40) X(41) X(42) X(43) \
    X(44) X(45) X(46) X(47)
/* clang-format on */
#define DEFINE_ENTRY(index)                                                                        \
    static object *entry_##index(object *function, object *const *arguments,                       \
                                 size_t count_and_flag, object *keywords)                          \
    {                                                                                              \
        return call_with_hook(&hooks[index], function, arguments, count_and_flag, keywords);       \
    }
#define LIST_ENTRY(index) entry_##index,

FOR_EACH_HOOK(DEFINE_ENTRY)
static const vectorcall entries[MAX_HOOKS] = {FOR_EACH_HOOK(LIST_ENTRY)};

/* It varies by build. */
static size_t object_header_size(void)
{
    object *size = PyObject_GetAttrString(&PyBaseObject_Type, "__basicsize__");
    size_t bytes = PyLong_AsUnsignedLongLongMask(size);

    Py_DecRef(size);
    return bytes;
}

/* Reads the function type's tp_vectorcall_offset. */
static size_t find_entry_offset(void)
{
    struct type_after_header {
        ssize_t size;
        const char *name;
        ssize_t basic_size, item_size;
        void (*dealloc)(object *);
        ssize_t vectorcall_offset;
    };
    const char *type = (char *)&PyFunction_Type + object_header_size();

    return (size_t)((const struct type_after_header *)type)->vectorcall_offset;
}

static bool hook_equals(const struct hook *a, const struct hook *b)
{
    return a->before == b->before && a->after == b->after && a->domain == b->domain &&
           a->only_outside_phases == b->only_outside_phases &&
           a->may_hold_phases == b->may_hold_phases;
}

/* Adds the hook to the table if it is new. NULL if there is no room. */
static vectorcall entry_for_hook(const struct hook *hook)
{
    for (size_t i = 0; i < hook_count; i++)
        if (hook_equals(&hooks[i], hook))
            return entries[i];
    if (hook_count == MAX_HOOKS)
        return NULL;
    Py_IncRef(hook->before);
    Py_IncRef(hook->after);
    Py_IncRef(hook->domain);
    hooks[hook_count] = *hook;
    return entries[hook_count++];
}

int rankscope_python_intercept(object *function, const struct hook *hook)
{
    if (!entry_offset) {
        entry_offset = find_entry_offset();
        interpreter_call = *entry_of(hook->before != Py_None ? hook->before : hook->after);
    }
    for (size_t i = 0; i < hook_count; i++)
        if (*entry_of(function) == entries[i])
            return 0;
    if (*entry_of(function) != interpreter_call)
        return -EBUSY;
    vectorcall entry = entry_for_hook(hook);
    if (!entry)
        return -ENOSPC;
    /* From Python 3.12, this setter also undoes the specialization of the function's callers. */
    if (PyFunction_SetVectorcall)
        PyFunction_SetVectorcall(function, entry);
    else
        *entry_of(function) = entry;
    return 0;
}

/* Whatever its flags, a method takes at most five pointers or sizes, which come in registers. */
typedef object *(*any_method)(object *self, void *a, void *b, void *c, void *d);

static struct hooked_method {
    struct method definition; /* a copy, with our entry point */
    any_method original;
    struct hook hook;
} methods[MAX_HOOKS];
static size_t method_count;

static object *call_method(const struct hooked_method *method, object *self, void *a, void *b,
                           void *c, void *d)
{
    object *answer = PyObject_CallFunctionObjArgs(method->hook.before, self, NULL);
    bool wants_after = answer != Py_None && method->hook.after != Py_None;

    if (!answer)
        return NULL;
    Py_DecRef(answer);
    object *result = method->original(self, a, b, c, d);
    return wants_after ? run_after(&method->hook, self, result) : result;
}

#define DEFINE_METHOD_ENTRY(index)                                                                 \
    static object *method_entry_##index(object *self, void *a, void *b, void *c, void *d)          \
    {                                                                                              \
        return call_method(&methods[index], self, a, b, c, d);                                     \
    }
#define LIST_METHOD_ENTRY(index) method_entry_##index,

FOR_EACH_HOOK(DEFINE_METHOD_ENTRY)
static const any_method method_entries[MAX_HOOKS] = {FOR_EACH_HOOK(LIST_METHOD_ENTRY)};

int rankscope_python_intercept_method(object *descriptor, const struct hook *hook)
{
    struct descriptor_after_header {
        object *type, *name, *qualified_name;
        struct method *definition;
    } *fields = (void *)((char *)descriptor + object_header_size());

    for (size_t i = 0; i < method_count; i++)
        if (fields->definition == &methods[i].definition)
            return 0;
    if (method_count == MAX_HOOKS)
        return -ENOSPC;
    Py_IncRef(hook->before);
    Py_IncRef(hook->after);
    struct hooked_method *method = &methods[method_count];
    *method = (struct hooked_method){.definition = *fields->definition, .hook = *hook};
    memcpy(&method->original, &method->definition.call, sizeof(any_method));
    memcpy(&method->definition.call, &method_entries[method_count++], sizeof(any_method));
    fields->definition = &method->definition;
    return 0;
}
