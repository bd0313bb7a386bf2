/* msMonitor's files in a directory: JSON Lines that rotate, or one database. */
#include "plugin/helpers/file_writer/folder.h"
#include "plugin/helpers/file_writer/writer.h"
#include "proto/codec/trace_file.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The limit on uncommitted database records, which are held in memory. */
#define MAX_UNCOMMITTED 50000
#define MAX_UNWRITTEN_BYTES (64 * (long)KIB)
#define JOURNAL_SUFFIX "-journal"
/* In SQLite's file format, the byte that a writer locks for as long as it has a journal. */
#define RESERVED_LOCK_BYTE 0x40000001

static const struct file_writer_request *request;
static struct msmonitor_rule rule;
static struct folder folder;
static struct msmonitor_name name; /* of the latest file */
static int64_t named_ms;
static uint64_t devices, filtered_out; /* a bit for each device seen; a count of records */

/* Lines gather in `file`, which is in memory, so that each write ends with a whole line. */
static FILE *file;
static char *unwritten;
static size_t unwritten_bytes;
static int lines_fd;
static off_t written_bytes;
static uint32_t lines;
static struct buffer kept; /* of int64_t: the time in each file's name, if kept_files is set */

static struct msmonitor_db *db;
static char db_path[64], journal_name[sizeof(name.text) + sizeof(JOURNAL_SUFFIX)];
static uint32_t uncommitted;
static int64_t uncommitted_since_ns;

static struct msmonitor_name name_at(int64_t unix_ms)
{
    return msmonitor_name("msmonitor", request->pid, unix_ms, request->rank,
                          request->msmonitor.is_database ? "db" : "jsonl");
}

static int create_next(error_text *error)
{
    named_ms = MAX(named_ms + 1, clock_ns(CLOCK_REALTIME) / MS_NS);
    name = name_at(named_ms);
    return folder_create(&folder, name.text, error);
}

static int check_write(int result, error_text *error)
{
    errno = -result;
    return result ? folder_fail(&folder, "write", name.text, error) : 0;
}

static int flush_lines(error_text *error)
{
    if (fflush(file) || ferror(file))
        return fail_memory(error);
    for (size_t done = 0; done < unwritten_bytes;) {
        ssize_t size = write(lines_fd, unwritten + done, unwritten_bytes - done);

        if (size < 0) {
            int result = -errno;
            const char *line_end = memrchr(unwritten, '\n', done);

            written_bytes += line_end ? line_end + 1 - unwritten : 0;
            (void)!ftruncate(lines_fd, written_bytes);
            return check_write(result, error);
        }
        done += (size_t)size;
    }
    written_bytes += (off_t)unwritten_bytes;
    rewind(file);
    return 0;
}

static int close_lines(error_text *error)
{
    int result = flush_lines(error);

    if (result)
        return result;
    return check_write(close(lines_fd) ? -errno : 0, error);
}

static int open_lines(error_text *error)
{
    uint32_t limit = request->msmonitor.kept_files;

    if (limit && BUFFER_COUNT(&kept, int64_t) >= limit) {
        unlinkat(folder.fd, name_at(*(int64_t *)kept.data).text, 0);
        buffer_drop_front(&kept, sizeof(int64_t));
    }
    lines_fd = create_next(error);
    if (lines_fd < 0)
        return lines_fd;
    lines = 0;
    written_bytes = 0;
    if (!file)
        file = open_memstream(&unwritten, &unwritten_bytes);
    if (!file || (limit && !buffer_append(&kept, &named_ms, sizeof(named_ms))))
        return fail_memory(error);
    return 0;
}

static int begin_line(error_text *error)
{
    int result = 0;

    if (lines >= request->msmonitor.lines_per_file) {
        result = close_lines(error);
        if (!result)
            result = open_lines(error);
    } else if (ftell(file) >= MAX_UNWRITTEN_BYTES) {
        result = flush_lines(error);
    }
    lines++;
    return result;
}

static int keep_path(sqlite3_vfs *vfs, const char *path, int size, char *out)
{
    sqlite3_snprintf(size, out, "%s", path);
    return SQLITE_OK;
}

static bool is_journal(const char *path)
{
    size_t length = strlen(db_path);

    return strncmp(path, db_path, length) == 0 && strcmp(path + length, JOURNAL_SUFFIX) == 0;
}

/* The journal is always a new file. SQLite gives it the mode of the database. */
static int open_for_sqlite(const char *path, int flags, int mode)
{
    if (is_journal(path))
        return openat(folder.fd, journal_name, O_RDWR | O_CREAT | O_EXCL | O_NOFOLLOW, mode);
    return open(path, flags & ~O_NOFOLLOW, mode);
}

static int unlink_for_sqlite(const char *path)
{
    return is_journal(path) ? unlinkat(folder.fd, journal_name, 0) : unlink(path);
}

static int open_folder_for_sqlite(const char *path, int *fd)
{
    *fd = openat(folder.fd, ".", O_RDONLY | O_DIRECTORY);
    return *fd < 0 ? SQLITE_CANTOPEN : SQLITE_OK;
}

/*
 * Takes SQLite's RESERVED lock. Without it, a reader would take the journal for a dead writer's,
 * and roll back a commit that is under way. No other lock is taken, so no reader can hold up a
 * commit. A failure is ignored: on file systems without locks, the readers' locks fail too.
 */
static void mark_as_being_written(int fd)
{
    struct flock lock = {
        .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = RESERVED_LOCK_BYTE, .l_len = 1};

    fcntl(fd, F_OFD_SETLK, &lock);
}

/*
 * SQLite takes only a path, and would look that up anew in the monitor's view of the file system.
 * This has it open /proc/self/fd/N as it stands, and keep the journal in the folder.
 */
static int open_database(error_text *error)
{
    static sqlite3_vfs vfs;
    int fd = create_next(error);

    if (fd < 0)
        return fd;
    mark_as_being_written(fd);
    vfs = *sqlite3_vfs_find("unix-none");
    vfs.zName = "descriptor";
    vfs.xFullPathname = keep_path;
    vfs.xSetSystemCall(&vfs, "open", (sqlite3_syscall_ptr)open_for_sqlite);
    vfs.xSetSystemCall(&vfs, "unlink", (sqlite3_syscall_ptr)unlink_for_sqlite);
    vfs.xSetSystemCall(&vfs, "openDirectory", (sqlite3_syscall_ptr)open_folder_for_sqlite);
    sqlite3_vfs_register(&vfs, true);
    snprintf(db_path, sizeof(db_path), "/proc/self/fd/%d", fd);
    snprintf(journal_name, sizeof(journal_name), "%s" JOURNAL_SUFFIX, name.text);
    return check_write(msmonitor_db_open(&db, db_path, request->host, request->rank, request->pid),
                       error);
}

static int commit(error_text *error)
{
    uncommitted = 0;
    return check_write(msmonitor_db_commit(db, devices), error);
}

static void remove_file(void)
{
    unlinkat(folder.fd, name.text, 0);
    if (db)
        unlinkat(folder.fd, journal_name, 0);
}

static int open_files(int root_fd, const struct file_writer_request *given,
                      struct file_writer_report *report)
{
    int result = folder_open(&folder, root_fd, given->path, strlen(given->path),
                             given->makes_directories, &report->error);

    request = given;
    rule = request->msmonitor.rule;
    if (*request->time_zone)
        setenv("TZ", request->time_zone, true);
    if (!result)
        result = (request->msmonitor.is_database ? open_database : open_lines)(&report->error);
    if (result && db)
        remove_file();
    /* For rotating files, the path is the directory's. */
    snprintf(report->path, sizeof(report->path), "%.3800s/%s", folder.path, db ? name.text : "");
    return result;
}

static int write_record(void *error, const struct rankscope_trainer *trainer,
                        const activity_t *activity)
{
    uint32_t kinds = msmonitor_rule_match(&rule, activity);
    int result = 0;

    if (!kinds && activity->kind != RANKSCOPE_GAP) {
        filtered_out++;
        return 0;
    }
    devices |= msmonitor_device_bit(activity);
    if (db) {
        if (!uncommitted++)
            uncommitted_since_ns = monotonic_ns();
        return check_write(msmonitor_db_record(db, activity), error);
    }
    if (!kinds) {
        result = begin_line(error);
        if (!result)
            msmonitor_jsonl_gap(file, activity);
    }
    for (; kinds && !result; kinds &= kinds - 1) {
        result = begin_line(error);
        if (!result)
            msmonitor_jsonl_record(file, __builtin_ctz(kinds), activity);
    }
    return result;
}

static int write_note(const char *text, error_text *error)
{
    int result = db ? check_write(msmonitor_db_note(db, text), error) : begin_line(error);

    if (!db && !result)
        msmonitor_jsonl_note(file, text);
    return result;
}

static int write_page(const void *page, size_t size, error_text *error)
{
    struct trace_reader reader;
    int result = trace_reader_open_page(&reader, page, size)
                     ? fail_memory(error)
                     : trace_reader_each(&reader, write_record, error, error);

    for (size_t at = 0; !result && at < reader.notes.size;
         at += strlen((char *)reader.notes.data + at) + 1)
        result = write_note((char *)reader.notes.data + at, error);
    trace_reader_close(&reader);
    return result || db ? result : flush_lines(error);
}

static int commit_if_due(int *wait_ms, error_text *error)
{
    int64_t left_ns = uncommitted_since_ns + rule.interval_s * SECOND_NS - monotonic_ns();

    if (uncommitted && (left_ns <= 0 || uncommitted >= MAX_UNCOMMITTED))
        return commit(error);
    if (uncommitted)
        *wait_ms = (int)MIN(left_ns / MS_NS + 1, INT32_MAX);
    return 0;
}

static void change_rule(const struct msmonitor_rule *given)
{
    rule = *given;
}

static int close_files(struct file_writer_report *report)
{
    error_text *error = &report->error;
    int result;

    report->filtered_out = filtered_out;
    if (db) {
        result = commit(error);
        msmonitor_db_free(db);
        return result;
    }
    if (devices) {
        result = begin_line(error);
        if (result)
            return result;
        msmonitor_jsonl_devices(file, request->rank, devices);
    }
    return close_lines(error);
}

const struct writer msmonitor_writer = {
    .open = open_files,
    .write = write_page,
    .close = close_files,
    .cancel = remove_file,
    .on_idle = commit_if_due,
    .change = change_rule,
};
