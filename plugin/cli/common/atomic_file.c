/* Creates temporary files beside their targets, then renames or removes them. */
#include "plugin/cli/common/atomic_file.h"

#include "plugin/cli/common/cli.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>

/* The signal handler reads the list, so an entry is initialized before it is added. */
static struct atomic_file *volatile atomic_files;

static void remove_temporary_files(void)
{
    for (const struct atomic_file *file = atomic_files; file; file = file->next)
        if (file->path)
            unlink(file->path);
}

static void on_signal(int number)
{
    remove_temporary_files();
    signal(number, SIG_DFL);
    raise(number);
}

static void install_cleanup(void)
{
    static const int fatal[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE};

    atexit(remove_temporary_files);
    for (size_t i = 0; i < COUNT_OF(fatal); i++)
        if (signal(fatal[i], on_signal) == SIG_IGN)
            signal(fatal[i], SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

void atomic_file_fail(const struct atomic_file *file, const char *cause)
{
    if (file->stream)
        cli_die("cannot write a temporary file for %s: %s; set TMPDIR to another folder",
                file->name, cause);
    cli_die("cannot write %s: %s; choose another place with -o", file->name, cause);
}

/* The temporary file is hidden and has no extension, so tools that read the folder skip it. */
static void create_in(struct atomic_file *file, const char *folder, size_t length)
{
    /* SQLite would take a name that begins with "file:" for a URI. */
    file->path =
        cli_format("%s%.*s/.rankscope-XXXXXX", *folder == '/' ? "" : "./", (int)length, folder);
    int fd = mkostemp(file->path, O_CLOEXEC);
    if (fd < 0)
        atomic_file_fail(file, strerror(errno));
    file->out = fdopen(fd, "w+");
    cli_check_memory(file->out);
}

/*
 * `old` is the file to be replaced, or NULL. The new file does not take the old file's owner, who
 * may not be allowed to read the inputs.
 */
static void open_beside(struct atomic_file *file, const struct stat *old,
                        struct permissions permissions)
{
    const char *slash = strrchr(file->target, '/');

    if (old && access(file->target, W_OK))
        atomic_file_fail(file, strerror(errno));
    create_in(file, file->target, slash ? (size_t)(slash - file->target) : 0);
    if (old)
        permissions_limit(&permissions, file->target);
    if (old && fchown(fileno(file->out), (uid_t)-1, old->st_gid))
        errno = 0; /* we are not in that group */
    permissions_apply(&permissions, fileno(file->out));
}

/* The path may still give a regular file, as when it is a dangling symbolic link. */
static FILE *open_directly(const char *path, const struct permissions *permissions)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    struct stat status;

    if (fd < 0)
        return NULL;
    if (!fstat(fd, &status) && S_ISREG(status.st_mode))
        permissions_apply(permissions, fd);
    return fdopen(fd, "w");
}

static void open_stream(struct atomic_file *file, const char *path, bool needs_path,
                        const struct permissions *permissions)
{
    const char *folder = secure_getenv("TMPDIR");

    file->out = path ? open_directly(path, permissions) : stdout;
    if (!file->out)
        atomic_file_fail(file, strerror(errno));
    file->is_for_terminal = isatty(fileno(file->out));
    if (!needs_path)
        return;
    file->stream = file->out;
    folder = folder && *folder ? folder : "/tmp";
    create_in(file, folder, strlen(folder));
}

void atomic_file_refuse_inputs(const char *path, char *const *inputs)
{
    struct stat input, output;

    if (path ? stat(path, &output) : fstat(STDOUT_FILENO, &output))
        return;
    for (char *const *file = inputs; S_ISREG(output.st_mode) && *file; file++)
        if (!stat(*file, &input) && files_are_same(&input, &output))
            cli_die("%s is both input and output; choose another file with -o", *file);
}

struct atomic_file *atomic_file_open(const char *path, bool needs_path,
                                     const struct permissions *permissions)
{
    struct atomic_file *file = cli_calloc(1, sizeof(*file));
    struct stat old;
    bool exists = path && !stat(path, &old);

    if (!atomic_files)
        install_cleanup();
    file->name = cli_format("%s", path ? path : "standard output");
    file->next = atomic_files;
    atomic_files = file;
    if (exists && file_is_standard_output(&old))
        path = NULL;
    else if (exists && S_ISREG(old.st_mode))
        file->target = realpath(path, NULL); /* so a symbolic link is not replaced */
    else if (path && lstat(path, &old) && errno == ENOENT)
        file->target = cli_format("%s", path);
    if (file->target)
        open_beside(file, exists ? &old : NULL, *permissions);
    else
        open_stream(file, path, needs_path, permissions);
    return file;
}

static void close_out(struct atomic_file *file)
{
    if (ferror(file->out) || fclose(file->out))
        atomic_file_fail(file, strerror(errno));
    file->out = NULL;
}

void atomic_file_close(struct atomic_file *file)
{
    if (file->stream) {
        char bytes[64 * KIB];
        size_t size;

        do
            size = fread(bytes, 1, sizeof(bytes), file->out);
        while (size && fwrite(bytes, 1, size, file->stream) == size);
        close_out(file);
        file->out = file->stream;
        file->stream = NULL;
    }
    close_out(file);
}

void atomic_files_publish(void)
{
    while (atomic_files) {
        struct atomic_file *file = atomic_files;

        if (file->target && rename(file->path, file->target))
            atomic_file_fail(file, strerror(errno));
        if (file->path && !file->target)
            unlink(file->path);
        atomic_files = file->next;
        free(file->path);
        free(file->name);
        free(file->target);
        free(file);
    }
}
