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
static struct draft *volatile drafts;

static void remove_drafts(void)
{
    for (const struct draft *draft = drafts; draft; draft = draft->next)
        if (draft->path)
            unlink(draft->path);
}

static void on_signal(int number)
{
    remove_drafts();
    signal(number, SIG_DFL);
    raise(number);
}

static void arrange_removal(void)
{
    static const int fatal[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE};

    atexit(remove_drafts);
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

void draft_fail(const struct draft *draft, const char *cause)
{
    if (draft->stream)
        cli_die("cannot write a temporary file for %s: %s; set TMPDIR to another folder",
                draft->name, cause);
    cli_die("cannot write %s: %s; choose another place with -o", draft->name, cause);
}

/* The name is hidden and has no extension, so that no tool that reads the folder takes it. */
static void create_in(struct draft *draft, const char *folder, size_t length)
{
    char *path;
    int fd;

    /* SQLite would take a name that begins with "file:" for a URI. */
    if (asprintf(&path, "%s%.*s/.rankscope-XXXXXX", *folder == '/' ? "" : "./", (int)length,
                 folder) < 0)
        cli_die("out of memory");
    draft->path = path;
    fd = mkostemp(path, O_CLOEXEC);
    if (fd < 0)
        draft_fail(draft, strerror(errno));
    draft->out = needed(fdopen(fd, "w+"));
}

/* `old` is NULL if there is no such file yet. Its owner may have no right to the inputs. */
static void open_beside(struct draft *draft, const struct stat *old, struct permissions permissions)
{
    const char *slash = strrchr(draft->target, '/');

    if (old && access(draft->target, W_OK))
        draft_fail(draft, strerror(errno));
    create_in(draft, draft->target, slash ? (size_t)(slash - draft->target) : 0);
    if (old)
        permissions_limit(&permissions, draft->target);
    if (old && fchown(fileno(draft->out), (uid_t)-1, old->st_gid))
        errno = 0; /* we are not in that group */
    permissions_apply(&permissions, fileno(draft->out));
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

static void open_stream(struct draft *draft, const char *path, bool needs_path,
                        const struct permissions *permissions)
{
    const char *folder = secure_getenv("TMPDIR");

    draft->out = path ? open_directly(path, permissions) : stdout;
    if (!draft->out)
        draft_fail(draft, strerror(errno));
    if (!needs_path)
        return;
    draft->stream = draft->out;
    folder = folder && *folder ? folder : "/tmp";
    create_in(draft, folder, strlen(folder));
}

void draft_refuse_inputs(const char *path, char *const *inputs)
{
    struct stat input, output;

    if (path ? stat(path, &output) : fstat(STDOUT_FILENO, &output))
        return;
    for (char *const *file = inputs; S_ISREG(output.st_mode) && *file; file++)
        if (!stat(*file, &input) && files_are_same(&input, &output))
            cli_die("%s is both input and output; choose another file with -o", *file);
}

struct draft *draft_open(const char *path, bool needs_path, const struct permissions *permissions)
{
    struct draft *draft = needed(calloc(1, sizeof(*draft)));
    struct stat old;
    bool exists = path && !stat(path, &old);

    if (!drafts)
        arrange_removal();
    draft->name = needed(strdup(path ? path : "standard output"));
    draft->next = drafts;
    drafts = draft;
    if (exists && file_is_standard_output(&old))
        path = NULL;
    else if (exists && S_ISREG(old.st_mode))
        draft->target = realpath(path, NULL); /* a link stays a link */
    else if (path && lstat(path, &old) && errno == ENOENT)
        draft->target = needed(strdup(path));
    if (draft->target)
        open_beside(draft, exists ? &old : NULL, *permissions);
    else
        open_stream(draft, path, needs_path, permissions);
    return draft;
}

bool draft_is_for_terminal(const struct draft *draft)
{
    return isatty(fileno(draft->stream ? draft->stream : draft->out));
}

static void copy_to_stream(struct draft *draft)
{
    char bytes[64 * KIB];
    size_t size;

    while ((size = fread(bytes, 1, sizeof(bytes), draft->out)) &&
           fwrite(bytes, 1, size, draft->stream) == size)
        ;
    if (ferror(draft->out) || fclose(draft->out))
        draft_fail(draft, strerror(errno));
    draft->out = draft->stream;
    draft->stream = NULL;
}

void draft_close(struct draft *draft)
{
    if (draft->stream)
        copy_to_stream(draft);
    if (ferror(draft->out) || fclose(draft->out))
        draft_fail(draft, strerror(errno));
    draft->out = NULL;
}

void drafts_publish(void)
{
    while (drafts) {
        struct draft *draft = drafts;

        if (draft->target && rename(draft->path, draft->target))
            draft_fail(draft, strerror(errno));
        if (draft->path && !draft->target)
            unlink(draft->path);
        drafts = draft->next;
        free(draft->path);
        free(draft->name);
        free(draft->target);
        free(draft);
    }
}
