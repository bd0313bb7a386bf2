/* A rankscope trace. Like Kineto's file, it is NAME.tmp until it is whole. */
#include "plugin/helpers/file_writer/folder.h"
#include "plugin/helpers/file_writer/writer.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static struct folder folder;
static char name[PATH_MAX], temporary_name[PATH_MAX + 4];
static FILE *file;

static int open_trace(int root_fd, const struct file_writer_request *request,
                      struct file_writer_report *report)
{
    const char *last = strrchr(request->path, '/');
    int result = folder_open(&folder, root_fd, request->path, (size_t)(last - request->path),
                             request->makes_directories, &report->error);

    snprintf(name, sizeof(name), "%s", last + 1);
    snprintf(temporary_name, sizeof(temporary_name), "%s.tmp", name);
    snprintf(report->path, sizeof(report->path), "%s", request->path);
    if (!result)
        result = folder_check_free(&folder, name, &report->error);
    if (!result)
        result = folder_create(&folder, temporary_name, &report->error);
    if (result < 0)
        return result;
    file = fdopen(result, "w");
    return file ? 0 : fail_memory(&report->error);
}

static int write_trace(const void *page, size_t size, error_text *error)
{
    if (fwrite(page, 1, size, file) != size || fflush(file))
        return folder_fail(&folder, "write", temporary_name, error);
    return 0;
}

static int close_trace(struct file_writer_report *report)
{
    return fclose(file) ? folder_fail(&folder, "write", temporary_name, &report->error)
                        : folder_rename(&folder, temporary_name, name, &report->error);
}

static void cancel_trace(void)
{
    unlinkat(folder.fd, temporary_name, 0);
}

const struct writer trace_writer = {
    .open = open_trace,
    .write = write_trace,
    .close = close_trace,
    .cancel = cancel_trace,
};
