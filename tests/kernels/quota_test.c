/* A disk quota, which `df` does not show, against the room that a trace leaves. */
#include "proto/disk_room.h"
#include "tests/kernels/machine.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mount.h>

static void a_trace_leaves_as_much_of_a_quota_as_it_takes(void **state)
{
    error_text error;
    int fd;

    need_guest("it mounts a file system");
    if (mount("none", "/tmp", "tmpfs", 0, "size=64m,usrquota,usrquota_block_hardlimit=4m")) {
        print_message("skipped: quotas on tmpfs need Linux 6.6, with CONFIG_TMPFS_QUOTA\n");
        skip();
    }
    fd = open("/tmp", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
    assert_true(fd >= 0);
    assert_int_equal(fallocate(fd, 0, 0, MIB), 0);
    assert_int_equal(disk_room_check(fd, 900 * KIB, &error), 0);
    assert_int_equal(disk_room_check(fd, 1100 * KIB, &error), -EDQUOT);
    assert_non_null(strstr(error.text, "quota"));
    close(fd);
    assert_int_equal(umount("/tmp"), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trace_leaves_as_much_of_a_quota_as_it_takes),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
