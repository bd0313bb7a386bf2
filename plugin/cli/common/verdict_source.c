/* A verdict is read from files, so a monitor's trace is first fetched into temporary ones. */
#include "plugin/cli/common/verdict_source.h"

#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/download.h"
#include "plugin/cli/common/inputs.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* The encoded size of a TraceEnd message with no notes. */
#define EMPTY_END_BYTES 2

int verdict_from_files(struct verdict *verdict, char *const *files, error_text *error)
{
    const struct analysis_listener listener = {.progress = cli_progress_bytes};
    char **distinct = inputs_distinct(files);
    int result = verdict_read(verdict, (const char *const *)distinct, inputs_count(distinct), 0,
                              &listener, error);

    free(distinct);
    return result;
}

static int fail_to_store(const struct temp_trace *trace, error_text *error)
{
    return fail_errno(error, trace->prefers_disk ? "cannot keep the trace"
                                                 : "cannot hold the trace in memory");
}

static int append_to_last(struct temp_trace *trace, const void *data, size_t size,
                          error_text *error)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = write(trace->last_fd, (const char *)data + done, size - done);

        if (count < 0)
            return fail_to_store(trace, error);
        done += (size_t)count;
    }
    trace->last_size += size;
    return 0;
}

static int add_file(struct temp_trace *trace, error_text *error)
{
    const char *folder = secure_getenv("TMPDIR") ?: "/tmp";
    int fd = trace->prefers_disk ? open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600) : -1;

    if (fd < 0)
        fd = memfd_create("rankscope-trace", MFD_CLOEXEC);
    if (fd < 0)
        return fail_to_store(trace, error);
    if (!buffer_append(&trace->fds, &fd, sizeof(fd))) {
        close(fd);
        return fail_memory(error);
    }
    trace->last_fd = fd;
    trace->last_size = 0;
    return 0;
}

/* Ends the last file, and begins another, so that each is a complete trace. */
static int roll_over(struct temp_trace *trace, error_text *error)
{
    struct buffer end = {0}, version = {0};
    bool has_memory = trace_append_end(&end, NULL, 0) && trace_append_version(&version);
    int result = has_memory ? append_to_last(trace, end.data, end.size, error) : fail_memory(error);

    if (!result)
        result = add_file(trace, error);
    if (!result)
        result = append_to_last(trace, version.data, version.size, error);
    buffer_free(&end);
    buffer_free(&version);
    return result;
}

static int add_page(void *context, const struct rankscope_page *page, error_text *error)
{
    struct temp_trace *trace = context;
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    int result = 0;

    getrlimit(RLIMIT_FSIZE, &limit);
    if (!trace->fds.size)
        result = add_file(trace, error);
    else if (trace->last_size + page->size + EMPTY_END_BYTES > limit.rlim_cur)
        result = roll_over(trace, error);
    return result ? result : append_to_last(trace, page->data, page->size, error);
}

int temp_trace_fetch(struct temp_trace *trace, struct rankscope_client *client,
                     const struct rankscope_trace_request *request, error_text *error)
{
    int result = rankscope_trace_start(client, request, error);

    return result ? result : download_each_page(client, add_page, trace, error);
}

void temp_trace_free(struct temp_trace *trace)
{
    BUFFER_EACH(const int, fd, &trace->fds)
        close(*fd);
    buffer_free(&trace->fds);
}

int verdict_from_temp_trace(struct verdict *verdict, const struct temp_trace *trace,
                            error_text *error)
{
    size_t count = BUFFER_COUNT(&trace->fds, int);
    char **paths = cli_calloc(count + 1, sizeof(*paths));

    for (size_t i = 0; i < count; i++)
        paths[i] = cli_format("/proc/self/fd/%d", ((const int *)trace->fds.data)[i]);
    verdict_free(verdict);
    int result = verdict_read(verdict, (const char *const *)paths, count, 0, NULL, error);
    for (size_t i = 0; i < count; i++)
        free(paths[i]);
    free(paths);
    return result;
}
