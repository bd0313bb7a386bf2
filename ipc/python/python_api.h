/*
 * The part of Python's C API that we use. It is the same in every version from 3.9, so one build
 * serves all those versions and needs no Python headers.
 */
#pragma once

#include "proto/util/base.h"

typedef struct object object;
typedef object *(*vectorcall)(object *callable, object *const *arguments, size_t count_and_flag,
                              object *keywords);
#define VECTORCALL_FLAG ((size_t)1 << (8 * sizeof(size_t) - 1))

struct method {
    const char *name;
    object *(*call)(object *self, object *const *arguments, ssize_t count);
    int flags;
    const char *doc;
};
#define METH_FASTCALL 0x80

/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
extern object _Py_NoneStruct;
#define Py_None (&_Py_NoneStruct)
extern object PyBaseObject_Type, PyFunction_Type;
extern object *PyExc_TypeError;

/* These two accept NULL. */
void Py_DecRef(object *value);
void Py_IncRef(object *value);

int Py_AddPendingCall(int (*call)(void *argument), void *argument);
object *Py_BuildValue(const char *format, ...);
object *PyBool_FromLong(long value);
char *PyBytes_AsString(object *bytes);
object *PyCFunction_NewEx(struct method *method, object *self, object *module);
object *PyDict_GetItemString(object *dict, const char *key);
void PyErr_Fetch(object **kind, object **value, object **traceback);
object *PyErr_Format(object *kind, const char *format, ...);
object *PyErr_Occurred(void);
void PyErr_Restore(object *kind, object *value, object *traceback);
unsigned long long PyLong_AsUnsignedLongLongMask(object *number);
object *PyLong_FromUnsignedLongLong(unsigned long long number);
object *PyObject_CallFunctionObjArgs(object *callable, ...);
object *PyObject_GetAttrString(object *owner, const char *name);
int PyUnicode_CompareWithASCIIString(object *text, const char *other);

/* NULL before Python 3.12. */
__attribute__((weak)) void PyFunction_SetVectorcall(object *function, vectorcall entry);
