/* Temporary files beside their targets, and their removal. */
#include "plugin/cli/common/atomic_file.h"

#include "plugin/cli/common/cli.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The signal handler reads the list, so an entry is whole before it is added. */
static struct atomic_file *volatile atomic_files;

static void remove_temporary_files(void)
{
    for (const struct atomic_file *atomic_file = atomic_files; atomic_file;
         atomic_file = atomic_file->next)
        if (atomic_file->path)
            unlink(atomic_file->path);
}

static void on_signal(int number)
{
    remove_temporary_files();
    signal(number, SIG_DFL);
    raise(number);
}

static void arrange_removal(void)
{
    static const int fatal[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE};

    atexit(remove_temporary_files);
    for (size_t i = 0; i < COUNT_OF(fatal); i++)
        if (signal(fatal[i], on_signal) == SIG_IGN)
            signal(fatal[i], SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

static void *needed(void *memory)
{
    if (!memory)
        cli_die("out of memory");
    return memory;
}

void atomic_file_fail(const struct atomic_file *atomic_file, const char *cause)
{
    if (atomic_file->stream)
        cli_die("cannot write a temporary file for %s: %s; set TMPDIR to another folder",
                atomic_file->name, cause);
    cli_die("cannot write %s: %s; choose another place with -o", atomic_file->name, cause);
}

/* The name is hidden and has no extension, so that no tool that reads the folder takes it. */
static void create_in(struct atomic_file *atomic_file, const char *folder, size_t length)
{
    char *path;
    int fd;

    /* SQLite would take a name that begins with "file:" for a URI. */
    if (asprintf(&path, "%s%.*s/.rankscope-XXXXXX", *folder == '/' ? "" : "./", (int)length,
                 folder) < 0)
        cli_die("out of memory");
    atomic_file->path = path;
    fd = mkostemp(path, O_CLOEXEC);
    if (fd < 0)
        atomic_file_fail(atomic_file, strerror(errno));
    atomic_file->out = needed(fdopen(fd, "w+"));
}

/* `old` is NULL if there is no such file yet. Its owner may have no right to the inputs. */
static void open_beside(struct atomic_file *atomic_file, const struct stat *old,
                        struct permissions permissions)
{
    const char *slash = strrchr(atomic_file->target, '/');

    if (old && access(atomic_file->target, W_OK))
        atomic_file_fail(atomic_file, strerror(errno));
    create_in(atomic_file, atomic_file->target, slash ? (size_t)(slash - atomic_file->target) : 0);
    if (old)
        permissions_limit(&permissions, atomic_file->target);
    if (old && fchown(fileno(atomic_file->out), (uid_t)-1, old->st_gid))
        errno = 0; /* we are not in that group */
    permissions_apply(&permissions, fileno(atomic_file->out));
}

/* It may prove to be a file after all, as behind a link that led nowhere. */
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

static void open_stream(struct atomic_file *atomic_file, const char *path, bool needs_path,
                        const struct permissions *permissions)
{
    const char *folder = secure_getenv("TMPDIR");

    atomic_file->out = path ? open_directly(path, permissions) : stdout;
    if (!atomic_file->out)
        atomic_file_fail(atomic_file, strerror(errno));
    if (!needs_path)
        return;
    atomic_file->stream = atomic_file->out;
    folder = folder && *folder ? folder : "/tmp";
    create_in(atomic_file, folder, strlen(folder));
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
    struct atomic_file *atomic_file = needed(calloc(1, sizeof(*atomic_file)));
    struct stat old;
    bool exists = path && !stat(path, &old);

    if (!atomic_files)
        arrange_removal();
    atomic_file->name = needed(strdup(path ? path : "standard output"));
    atomic_file->next = atomic_files;
    atomic_files = atomic_file;
    if (exists && file_is_standard_output(&old))
        path = NULL;
    else if (exists && S_ISREG(old.st_mode))
        atomic_file->target = realpath(path, NULL); /* a link stays a link */
    else if (path && lstat(path, &old) && errno == ENOENT)
        atomic_file->target = needed(strdup(path));
    if (atomic_file->target)
        open_beside(atomic_file, exists ? &old : NULL, *permissions);
    else
        open_stream(atomic_file, path, needs_path, permissions);
    return atomic_file;
}

bool atomic_file_is_for_terminal(const struct atomic_file *atomic_file)
{
    return isatty(fileno(atomic_file->stream ? atomic_file->stream : atomic_file->out));
}

static void copy_to_stream(struct atomic_file *atomic_file)
{
    char bytes[64 * KIB];
    size_t size;

    while ((size = fread(bytes, 1, sizeof(bytes), atomic_file->out)) &&
           fwrite(bytes, 1, size, atomic_file->stream) == size)
        ;
    if (ferror(atomic_file->out) || fclose(atomic_file->out))
        atomic_file_fail(atomic_file, strerror(errno));
    atomic_file->out = atomic_file->stream;
    atomic_file->stream = NULL;
}

void atomic_file_close(struct atomic_file *atomic_file)
{
    if (atomic_file->stream)
        copy_to_stream(atomic_file);
    if (ferror(atomic_file->out) || fclose(atomic_file->out))
        atomic_file_fail(atomic_file, strerror(errno));
    atomic_file->out = NULL;
}

void atomic_files_publish(void)
{
    while (atomic_files) {
        struct atomic_file *atomic_file = atomic_files;

        if (atomic_file->target && rename(atomic_file->path, atomic_file->target))
            atomic_file_fail(atomic_file, strerror(errno));
        if (atomic_file->path && !atomic_file->target)
            unlink(atomic_file->path);
        atomic_files = atomic_file->next;
        free(atomic_file->path);
        free(atomic_file->name);
        free(atomic_file->target);
        free(atomic_file);
    }
}
