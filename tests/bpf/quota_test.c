/* A user's disk quota, which `df` does not show, against the room that a trace leaves. */
#include "proto/util/disk_room.h"
#include "tests/bpf/machine.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/quota.h>
#include <sys/syscall.h>

#define DISK "/dev/nvme0n1"
#define QUOTA_FILE "/disk/aquota.user"
#define USER 61001
#define FORMAT_VFS_V1 4

static int control(unsigned command, int id, void *data)
{
    return quotactl((int)QCMD(command, USRQUOTA), DISK, id, data);
}

/* An empty quota file is a block with its magic number, version and size, and one for its tree. */
static void turn_quotas_on(void)
{
    const uint32_t blocks[512] = {[0] = 0xd9c01f11, [1] = 1, [5] = 2};
    int fd = open(QUOTA_FILE, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

    assert_int_equal(write(fd, blocks, sizeof(blocks)), sizeof(blocks));
    close(fd);
    assert_int_equal(mount(NULL, "/disk", NULL, MS_REMOUNT, "usrquota"), 0);
    assert_int_equal(control(Q_QUOTAON, FORMAT_VFS_V1, QUOTA_FILE), 0);
}

static void a_trace_leaves_as_much_of_a_quota_as_it_takes(void **state)
{
    static char zeros[MIB];
    struct dqblk limit = {.dqb_bhardlimit = 4096, .dqb_valid = QIF_BLIMITS};
    error_text error;
    int fd;

    need_guest("turns disk quotas on");
    if (syscall(SYS_quotactl_fd, -1, 0, 0, NULL) && errno == ENOSYS) {
        print_message("skipped: quotactl_fd needs Linux 5.14\n");
        skip();
    }
    turn_quotas_on();
    assert_int_equal(control(Q_SETQUOTA, USER, &limit), 0);
    fd = open("/disk", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
    assert_int_equal(fchown(fd, USER, USER), 0);
    assert_int_equal(write(fd, zeros, sizeof(zeros)), sizeof(zeros));
    assert_int_equal(disk_room_check(fd, 900 * KIB, &error), 0);
    assert_int_equal(disk_room_check(fd, 1100 * KIB, &error), -EDQUOT);
    assert_non_null(strstr(error.text, "quota"));
    close(fd);
    assert_int_equal(control(Q_QUOTAOFF, 0, NULL), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trace_leaves_as_much_of_a_quota_as_it_takes),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
