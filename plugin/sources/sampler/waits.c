/* Finds what a sleeping thread waits on, from its system call. */
#include "plugin/sources/sampler/private.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <inttypes.h>
#include <mntent.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>

#define MOUNTS_TTL_NS (30 * SECOND_NS)
#define MAX_MOUNTS_BYTES (256 * KIB)
/* Linux walks all its sockets to list them. That may take so long for each sample. */
#define PEER_BUDGET_NS (20 * US_NS)

enum call_kind {
    CALL_OTHER,
    CALL_LOCK,
    CALL_TIMER,
    CALL_DESCRIPTOR, /* this and the next two say what the first argument is */
    CALL_POLL,
    CALL_PATH,
    CALL_PATH_AT, /* the second argument is a path */
    CALL_SELECT,
};

static enum call_kind kind_of_call(uint64_t number)
{
    /* clang-format off */
    switch (number) {
    case SYS_futex:
        return CALL_LOCK;
    case SYS_nanosleep: case SYS_clock_nanosleep:
        return CALL_TIMER;
    case SYS_read: case SYS_readv: case SYS_pread64: case SYS_preadv:
    case SYS_write: case SYS_writev: case SYS_pwrite64: case SYS_pwritev:
    case SYS_recvfrom: case SYS_recvmsg: case SYS_sendto: case SYS_sendmsg: case SYS_sendfile:
    case SYS_connect: case SYS_accept: case SYS_accept4:
    case SYS_fsync: case SYS_fdatasync: case SYS_flock: case SYS_fcntl: case SYS_fstat:
    case SYS_getdents64: case SYS_ftruncate: case SYS_fallocate:
        return CALL_DESCRIPTOR;
    case SYS_openat: case SYS_newfstatat: case SYS_statx: case SYS_faccessat:
    case SYS_unlinkat: case SYS_mkdirat: case SYS_renameat:
        return CALL_PATH_AT;
    case SYS_ppoll:
        return CALL_POLL;
    case SYS_pselect6:
        return CALL_SELECT;
#ifdef SYS_poll /* newer architectures lack these */
    case SYS_poll:
        return CALL_POLL;
    case SYS_select:
        return CALL_SELECT;
    case SYS_open: case SYS_stat: case SYS_lstat: case SYS_access:
    case SYS_unlink: case SYS_mkdir: case SYS_rename:
        return CALL_PATH;
#endif
    default:
        return CALL_OTHER;
    }
    /* clang-format on */
}

void wait_read(struct target *target, pid_t tid, struct wait *wait)
{
    char text[256], *at = text;

    wait->kind = "";
    *wait->name = *wait->mount = '\0';
    /* The main thread is read most often, so only its descriptor stays open. */
    snprintf(text, sizeof(text), "task/%d/syscall", tid);
    int fd = tid == target->pid ? target->syscall_fd : -1;
    if (fd < 0)
        fd = openat(target->folder_fd, text, O_RDONLY | O_CLOEXEC);
    ssize_t got = pread(fd, text, sizeof(text) - 1, 0);
    if (tid == target->pid)
        target->syscall_fd = fd;
    else
        close_if_open(fd);
    if (got <= 0 || text[0] == 'r') /* "running" */
        return;
    text[got] = '\0';
    for (size_t i = 0; i < COUNT_OF(wait->call); i++)
        wait->call[i] = strtoull(at, &at, 0);

    enum call_kind kind = kind_of_call(wait->call[0]);
    if (kind == CALL_LOCK)
        wait->kind = WAIT_LOCK;
    else if (kind == CALL_TIMER || (kind == CALL_SELECT && !wait->call[1]) ||
             (kind == CALL_POLL && !wait->call[2]))
        wait->kind = WAIT_TIMER;
    else
        wait->kind = WAIT_OTHER;
}

static FILE *open_listing(const struct target *target, const char *name)
{
    int fd = openat(target->folder_fd, name, O_RDONLY | O_CLOEXEC);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "r");

    if (!file)
        close_if_open(fd);
    return file;
}

/* The address is in groups of eight hexadecimal digits, each a word as it lies in memory. */
static void format_peer(const char *digits, unsigned long port, char *out, size_t size)
{
    char address[INET6_ADDRSTRLEN];
    uint32_t words[4] = {0};
    size_t count = MIN(strlen(digits) / 8, COUNT_OF(words));

    for (size_t i = 0; i < count; i++) {
        char word[9] = "";

        words[i] = (uint32_t)strtoul(memcpy(word, digits + 8 * i, 8), NULL, 16);
    }
    inet_ntop(count == 1 ? AF_INET : AF_INET6, words, address, sizeof(address));
    snprintf(out, size, count == 1 ? "%s:%lu" : "[%s]:%lu", address, port);
}

static void find_peer(struct target *target, const char *listing, uint64_t inode)
{
    FILE *file = open_listing(target, listing);
    char line[256], digits[33], port[5], number[21];

    while (file && fgets(line, sizeof(line), file)) {
        if (sscanf(line, "%*s %*s %32[0-9A-F]:%4s %*s %*s %*s %*s %*s %*s %20s", digits, port,
                   number) != 3 ||
            strtoull(number, NULL, 10) != inode)
            continue;
        format_peer(digits, strtoul(port, NULL, 16), target->names.peer,
                    sizeof(target->names.peer));
        target->names.socket = inode;
        break;
    }
    if (file)
        fclose(file);
}

/* A copy of the descriptor would give the peer at once, but would change the socket's cgroup. */
static void name_socket(struct target *target, int fd, uint64_t inode, int64_t period_ns,
                        struct wait *wait)
{
    static const char *const listings[][2] = {
        {"TCP", "net/tcp"}, {"TCPv6", "net/tcp6"}, {"UDP", "net/udp"}, {"UDPv6", "net/udp6"}};
    struct wait_names *names = &target->names;
    int64_t now_ns = monotonic_ns();
    char path[64], protocol[32] = "";

    wait->kind = WAIT_SOCKET;
    *wait->name = '\0';
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", target->pid, fd);
    if (names->socket != inode)
        getxattr(path, "system.sockprotoname", protocol, sizeof(protocol) - 1);
    if (!strncmp(protocol, "UNIX", strlen("UNIX")))
        snprintf(wait->name, sizeof(wait->name), "a local process");
    for (size_t i = 0; i < COUNT_OF(listings) && now_ns >= names->next_peer_ns; i++) {
        if (strcmp(protocol, listings[i][0]) != 0)
            continue;
        int64_t cpu_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
        find_peer(target, listings[i][1], inode);
        cpu_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID) - cpu_ns;
        names->next_peer_ns = now_ns + cpu_ns / PEER_BUDGET_NS * period_ns;
    }
    if (names->socket == inode)
        snprintf(wait->name, sizeof(wait->name), "%s", names->peer);
}

static void read_mounts(struct target *target)
{
    struct buffer *mounts = &target->names.mounts;
    FILE *file = open_listing(target, "mounts");
    struct mntent mount;
    char line[2048], entry[sizeof(line)];

    mounts->size = 0;
    while (file && mounts->size < MAX_MOUNTS_BYTES &&
           getmntent_r(file, &mount, line, sizeof(line))) {
        char *end = stpcpy(stpcpy(entry, mount.mnt_dir) + 1, mount.mnt_type) + 1;

        buffer_append(mounts, entry, (size_t)(end - entry));
    }
    if (file)
        fclose(file);
}

/* By the path alone. Asking the file system would block where it does not answer. */
static void name_mount(struct target *target, struct wait *wait)
{
    const struct buffer *mounts = &target->names.mounts;
    size_t longest = 0;

    wait->kind = WAIT_FILE;
    if (monotonic_ns() >= target->names.next_mounts_ns) {
        read_mounts(target);
        target->names.next_mounts_ns = monotonic_ns() + MOUNTS_TTL_NS;
    }
    for (size_t at = 0; at < mounts->size;) {
        const char *folder = (const char *)mounts->data + at, *type = folder + strlen(folder) + 1;
        size_t length = strlen(folder);

        at += length + strlen(type) + 2;
        if (length < longest || strncmp(wait->name, folder, length) != 0 ||
            (length > 1 && wait->name[length] && wait->name[length] != '/'))
            continue;
        longest = length;
        snprintf(wait->mount, sizeof(wait->mount), "%.200s (%.50s)", folder, type);
    }
}

static void read_link(const struct target *target, const char *link, struct wait *wait)
{
    ssize_t length = readlinkat(target->folder_fd, link, wait->name, sizeof(wait->name) - 1);

    wait->name[MAX(length, 0)] = '\0';
}

static void name_descriptor(struct target *target, int fd, int64_t period_ns, struct wait *wait)
{
    char link[32];

    snprintf(link, sizeof(link), "fd/%d", fd);
    read_link(target, link, wait);
    if (*wait->name == '/')
        name_mount(target, wait);
    else if (!strncmp(wait->name, "pipe:", strlen("pipe:")))
        wait->kind = WAIT_PIPE;
    else if (!strncmp(wait->name, "socket:[", strlen("socket:[")))
        name_socket(target, fd, strtoull(wait->name + strlen("socket:["), NULL, 10), period_ns,
                    wait);
}

static void name_path(struct target *target, int folder_fd, uint64_t address, struct wait *wait)
{
    char path[sizeof(wait->name)], link[32] = "cwd";

    memory_text(target->python.memory, address, path, sizeof(path));
    if (folder_fd != AT_FDCWD)
        snprintf(link, sizeof(link), "fd/%d", folder_fd);
    if (*path != '/')
        read_link(target, link, wait);
    size_t used = strlen(wait->name);
    if (used && *path && used + 1 < sizeof(wait->name))
        wait->name[used++] = '/';
    path[sizeof(wait->name) - used - 1] = '\0';
    memcpy(wait->name + used, path, strlen(path) + 1);
    name_mount(target, wait);
}

/* A process that has run a privileged program has folders in /proc that belong to root. */
static bool is_still_the_users(const struct target *target)
{
    struct stat status;

    return !target->uid ||
           (!fstatat(target->folder_fd, "fd", &status, 0) && status.st_uid == target->uid);
}

void wait_name(struct target *target, struct wait *wait, int64_t period_ns)
{
    struct memory *memory = target->python.memory;
    enum call_kind kind = *wait->kind ? kind_of_call(wait->call[0]) : CALL_OTHER;

    memory_begin(memory, 2);
    if (kind == CALL_OTHER)
        return;
    if (!strcmp(wait->kind, WAIT_TIMER))
        snprintf(wait->name, sizeof(wait->name), "sleep");
    else if (kind == CALL_LOCK)
        snprintf(wait->name, sizeof(wait->name), "0x%" PRIx64, wait->call[1]);
    else if (kind == CALL_DESCRIPTOR)
        name_descriptor(target, (int)wait->call[1], period_ns, wait);
    else if (kind == CALL_POLL)
        name_descriptor(target, (int)memory_u32(memory, wait->call[1]), period_ns, wait);
    else if (kind == CALL_SELECT) /* whose first argument follows its highest descriptor */
        name_descriptor(target, (int)(wait->call[1] - 1), period_ns, wait);
    else if (kind == CALL_PATH)
        name_path(target, AT_FDCWD, wait->call[1], wait);
    else
        name_path(target, (int)wait->call[1], wait->call[2], wait);
    if (!is_still_the_users(target))
        *wait->name = *wait->mount = '\0';
}
