/* Formats error messages, and copies the option structs of the public API. */
#include "proto/util/base.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void error_format(error_text *error, const char *format, ...)
{
    va_list arguments;

    if (!error)
        return;
    va_start(arguments, format);
    vsnprintf(error->text, sizeof(error->text), format, arguments);
    va_end(arguments);
}

int fail_errno(error_text *error, const char *format, ...)
{
    int number = errno > 0 ? errno : EIO;
    char what[sizeof(error->text)];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(what, sizeof(what), format, arguments);
    va_end(arguments);
    return fail(error, -number, "%s: %s", what, strerror(number));
}

bool options_copy(void *ours, size_t our_size, const void *theirs)
{
    size_t their_size;

    memset(ours, 0, our_size);
    if (!theirs)
        return true;
    memcpy(&their_size, theirs, sizeof(their_size));
    memcpy(ours, theirs, MIN(our_size, their_size));
    return their_size >= sizeof(their_size);
}
