/* The few kernel types that we read. CO-RE finds their real layout when the programs are loaded. */
#pragma once

#include <linux/bpf.h>
#include <linux/bpf_perf_event.h>
#include <linux/magic.h>
#include <stdbool.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>

#define TASK_INTERRUPTIBLE 0x1
#define TASK_UNINTERRUPTIBLE 0x2
#define TASK_STOPPED_OR_TRACED 0xc
#define TASK_NOLOAD 0x400
#define TASK_FROZEN 0x8000
#define PF_EXITING 0x4
#define PF_KTHREAD 0x200000
#define SIGNAL_GROUP_EXIT 0x4

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct rq {
    __u64 clock;
};

struct cfs_rq {
    struct rq *rq;
    int throttle_count;
    __u64 throttled_clock;
    __u64 throttled_clock_task_time; /* until 5.18 */
    __u64 throttled_clock_pelt_time; /* since 5.18, and in later 5.10 releases */
    __u64 throttled_clock_self;      /* since 6.6 */
    __u64 throttled_clock_self_time;
};

struct sched_entity {
    struct cfs_rq *cfs_rq;
};

struct sched_info {
    unsigned long long run_delay, last_arrival, last_queued;
};

typedef struct {
    int counter;
} atomic_t;

struct rb_node {
    struct rb_node *rb_right, *rb_left;
};

struct rb_root {
    struct rb_node *rb_node;
};

struct super_block {
    unsigned long s_magic;
};

struct inode {
    struct super_block *i_sb;
};

struct file {
    struct inode *f_inode;
};

struct vm_area_struct {
    unsigned long vm_start, vm_end;
    struct rb_node vm_rb; /* until 6.1 */
    struct file *vm_file;
};

struct mm_struct {
    struct rb_root mm_rb; /* until 6.1 */
};

struct signal_struct {
    atomic_t live;
    int group_exit_code;
    unsigned int flags;
    struct mm_struct *oom_mm;
};

struct upid {
    int nr;
};

struct pid {
    unsigned int level;
    struct upid numbers[1];
};

struct vm_struct {
    unsigned long size;
    unsigned int nr_pages;
};

struct thread_info {
    __u32 cpu; /* since 5.16 */
};

struct task_struct {
    struct thread_info thread_info;
    unsigned int __state; /* since 5.14 */
    long state;           /* until 5.14 */
    unsigned int cpu;     /* until 5.16 */
    void *stack;
    struct vm_struct *stack_vm_area;
    unsigned int flags;
    struct sched_entity se;
    struct sched_info sched_info;
    struct mm_struct *mm;
    int exit_code;
    unsigned in_iowait : 1;
    unsigned frozen : 1;
    int pid, tgid;
    struct task_struct *group_leader;
    struct pid *thread_pid;
    char comm[16];
    struct signal_struct *signal;
};

struct linux_binprm {
    unsigned int secureexec : 1;
};

/* The number of the system call in progress, on x86-64 and on AArch64. */
struct pt_regs___syscall {
    unsigned long orig_ax;
    __s32 syscallno;
};

#pragma clang attribute pop
