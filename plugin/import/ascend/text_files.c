/* Reads a capture's small text files, tolerating a byte order mark and any line endings. */
#include "plugin/import/ascend/private.h"
#include "proto/util/text.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>

#define MAX_TEXT_BYTES MIB

void capture_note(const struct capture_context *context, const char *format, ...)
{
    char text[2 * PATH_MAX];
    int length =
        snprintf(text, PATH_MAX, "%.*s%s", PATH_MAX / 2, context->name, *context->name ? ": " : "");
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text + length, PATH_MAX, format, arguments);
    va_end(arguments);
    context->sink->note(context->sink->context, text);
}

/* "" if the file cannot be read. Free the buffer. */
static const char *read_text(const char *path, struct buffer *text)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    char bytes[4 * KIB];

    if (fd < 0)
        return "";
    while (text->size < MAX_TEXT_BYTES) {
        ssize_t size = read(fd, bytes, sizeof(bytes));

        if (size <= 0 || !buffer_append(text, bytes, (size_t)size))
            break;
    }
    close(fd);
    if (!buffer_append(text, "", 1))
        return "";
    return (char *)text->data + byte_order_mark_size(text->data, text->size);
}

bool capture_log_number(const char *path, const char *key, uint64_t *value)
{
    struct buffer text = {0};
    bool found = false;

    for (const char *at = read_text(path, &text); *at && !found; at += strspn(at, "\r\n")) {
        char line[128], name[64], digits[32];
        size_t length = strcspn(at, "\r\n");

        snprintf(line, sizeof(line), "%.*s", (int)length, at);
        found = sscanf(line, "%63[^:]: %31s", name, digits) == 2 && !strcmp(name, key) &&
                text_to_number(digits, INT64_MAX, value);
        at += length;
    }
    buffer_free(&text);
    return found;
}

const char *capture_text_path(const struct capture_file *file, const char *name, char *path)
{
    snprintf(path, PATH_MAX, capture_file_is_device(file) ? "%.*s/%s.%u" : "%.*s/%s",
             (int)file->folder_length, file->path, name, file->device_id);
    return path;
}

json_object *capture_read_json(const char *path)
{
    struct buffer text = {0};
    json_object *object = json_tokener_parse(read_text(path, &text));

    buffer_free(&text);
    return object;
}

static json_object *read_json(const struct capture_file *file, const char *name)
{
    char path[PATH_MAX];

    return capture_read_json(capture_text_path(file, name, path));
}

json_object *capture_json(const struct capture *capture, const struct capture_file *file,
                          const char *name)
{
    json_object *object = read_json(file, name);
    uint32_t tried = file->device_id;

    BUFFER_EACH(const struct capture_file, other, &capture->files) {
        if (!object && other->device_id != tried)
            object = read_json(other, name);
        tried = other->device_id;
    }
    return object;
}

const char *capture_json_text(json_object *object, const char *pointer)
{
    json_object *value;

    if (!object || json_pointer_get(object, pointer, &value) || !value)
        return "";
    return json_object_get_string(value);
}

bool capture_json_number(json_object *object, const char *pointer, uint64_t max, uint64_t *value)
{
    return text_to_number(capture_json_text(object, pointer), max, value);
}
