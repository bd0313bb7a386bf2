/* The field table of each kind. Include activity.h instead, unless code is specialized by kind. */
#pragma once

#include "proto/record/activity.h"

static inline const char *source_kind_name(uint32_t source_kind)
{
    return source_kind == RANKSCOPE_DEVICE ? "Device" : "Host";
}

/* clang-format off */
#define ROW(label, member, type, optional, names) \
    {label, #member, offsetof(activity_t, member), FIELD_##type, optional, names}
#define ALWAYS(label, member, type) ROW(label, member, type, false, NULL)
#define IF_SET(label, member, type) ROW(label, member, type, true, NULL)

static const struct field api_fields[] = {
    ALWAYS("name", name, TEXT),
    ALWAYS("pid", pid, U32),
    ALWAYS("tid", tid, U32),
    ALWAYS("correlationId", correlation_id, U64),
    IF_SET("op", op, TEXT),
    IF_SET("layer", layer, TEXT),
};

static const struct field task_fields[] = {
    ALWAYS("name", name, TEXT),
    ALWAYS("deviceId", device_id, U32),
    ALWAYS("streamId", stream_id, U32),
    ALWAYS("correlationId", correlation_id, U64),
    ALWAYS("type", type, TEXT),
    ALWAYS("taskId", task_id, U32),
    IF_SET("coreStartNs", core_start_ns, TIME),
    IF_SET("coreEndNs", core_end_ns, TIME),
    IF_SET("kernelName", kernel_name, TEXT),
    IF_SET("opType", op_type, TEXT),
};

static const struct field communication_fields[] = {
    ALWAYS("name", name, TEXT),
    ALWAYS("deviceId", device_id, U32),
    ALWAYS("streamId", stream_id, U32),
    ALWAYS("count", count, U64),
    ALWAYS("dataType", data_type, TEXT),
    ALWAYS("commName", comm_name, TEXT),
    ALWAYS("algType", alg_type, TEXT),
    ALWAYS("correlationId", correlation_id, U64),
    ALWAYS("seq", seq, U64),
    IF_SET("pid", pid, U32),
    IF_SET("tid", tid, U32),
    IF_SET("asynchronous", asynchronous, BOOL),
    IF_SET("peer", peer, PEER),
};

static const struct field marker_fields[] = {
    ALWAYS("name", name, TEXT),
    ROW("sourceKind", source_kind, ENUM, false, source_kind_name),
    ALWAYS("domain", domain, TEXT),
    ALWAYS("id", id, U64),
    ALWAYS("pid", pid, U32),
    ALWAYS("tid", tid, U32),
    ALWAYS("deviceId", device_id, U32),
    ALWAYS("streamId", stream_id, U32),
    IF_SET("queuedNs", queued_ns, U64),
    IF_SET("count", count, U64),
};

static const struct field block_fields[] = {
    ALWAYS("deviceId", device_id, U32),
    ALWAYS("streamId", stream_id, U32),
    ALWAYS("taskId", task_id, U32),
    ALWAYS("coreId", core_id, U32),
    ALWAYS("blockId", block_id, U32),
    ALWAYS("warnStatus", warn_status, U64),
};

static const struct field off_cpu_fields[] = {
    ALWAYS("pid", pid, U32),
    ALWAYS("tid", tid, U32),
    ALWAYS("comm", comm, TEXT),
    ALWAYS("runDelayNs", run_delay_ns, U64),
    ALWAYS("nextPid", next_pid, U32),
    ALWAYS("nextComm", next_comm, TEXT),
    ROW("state", state, ENUM, false, thread_state_name),
    IF_SET("throttledNs", throttled_ns, U64),
    IF_SET("leadNs", lead_ns, U64),
    ALWAYS("cpu", cpu, U32),
    IF_SET("onLock", on_lock, BOOL),
    IF_SET("onTimer", on_timer, BOOL),
    IF_SET("nested", nested, BOOL),
    IF_SET("holders", holders, HOLDERS),
    IF_SET("wakerPid", waker_pid, U32),
    IF_SET("wakerTid", waker_tid, U32),
    IF_SET("wakerComm", waker_comm, TEXT),
    IF_SET("userStack", user_stack, TEXT),
    IF_SET("kernelStack", kernel_stack, TEXT),
};

static const struct field stall_fields[] = {
    ALWAYS("pid", pid, U32),
    ALWAYS("tid", tid, U32),
    ALWAYS("comm", comm, TEXT),
    ALWAYS("ownNs", own_ns, U64),
};

static const struct field sum_fields[] = {
    ROW("of", of, ENUM, false, kind_name),
    ALWAYS("pid", pid, U32),
    ALWAYS("tid", tid, U32),
    ALWAYS("count", count, U64),
    ALWAYS("totalNs", total_ns, U64),
    IF_SET("ownNs", own_ns, U64),
    ROW("state", state, ENUM, true, thread_state_name),
    ALWAYS("runDelayNs", run_delay_ns, U64),
    IF_SET("throttledNs", throttled_ns, U64),
    IF_SET("leadNs", lead_ns, U64),
    IF_SET("onLock", on_lock, BOOL),
    IF_SET("nested", nested, BOOL),
    IF_SET("holders", holders, HOLDERS),
};

static const struct field gap_fields[] = {
    ALWAYS("source", source, TEXT),
    ALWAYS("lost", lost, U64),
};

static const struct field exit_fields[] = {
    ALWAYS("pid", pid, U32),
    ALWAYS("comm", comm, TEXT),
    ALWAYS("status", status, U32),
    ALWAYS("signal", signal, U32),
    ALWAYS("oomKilled", oom_killed, BOOL),
};

static const struct field sample_fields[] = {
    ALWAYS("pid", pid, U32),
    ALWAYS("tid", tid, U32),
    ALWAYS("comm", comm, TEXT),
    ALWAYS("userStack", user_stack, TEXT),
    IF_SET("weightNs", weight_ns, U64),
    IF_SET("waitKind", wait_kind, TEXT),
    IF_SET("waitName", wait_name, TEXT),
    IF_SET("mount", mount, TEXT),
};

static const struct field exception_fields[] = {
    ALWAYS("name", name, TEXT),
    ALWAYS("text", text, TEXT),
    ALWAYS("userStack", user_stack, TEXT),
    ALWAYS("source", source, TEXT),
    ALWAYS("pid", pid, U32),
    ALWAYS("tid", tid, U32),
};

static const struct field fact_fields[] = {
    ALWAYS("name", name, TEXT),
    ALWAYS("text", text, TEXT),
    ALWAYS("pid", pid, U32),
};

static const struct field counter_fields[] = {
    ALWAYS("name", name, TEXT),
    ALWAYS("scope", scope, TEXT),
    ALWAYS("value", value, U64),
    IF_SET("pid", pid, U32),
};

static const struct field group_fields[] = {
    ALWAYS("commName", comm_name, TEXT),
    ALWAYS("ranks", ranks, RANKS),
    IF_SET("description", description, TEXT),
};

#define EACH_KIND(do) \
    do(RANKSCOPE_API, "API", "api", api_fields) \
    do(RANKSCOPE_KERNEL, "Kernel", "kernel", task_fields) \
    do(RANKSCOPE_COMMUNICATION, "Communication", "communication", communication_fields) \
    do(RANKSCOPE_MARKER, "Marker", "marker", marker_fields) \
    do(RANKSCOPE_DEVICE_TASK, "DeviceTask", "device_task", task_fields) \
    do(RANKSCOPE_DEVICE_BLOCK, "DeviceBlock", "device_block", block_fields) \
    do(RANKSCOPE_OFF_CPU, "OffCpu", "off_cpu", off_cpu_fields) \
    do(RANKSCOPE_PAGE_FAULT, "PageFault", "page_fault", stall_fields) \
    do(RANKSCOPE_SWAP, "Swap", "swap", stall_fields) \
    do(RANKSCOPE_COMPACTION, "Compaction", "compaction", stall_fields) \
    do(RANKSCOPE_RECLAIM, "Reclaim", "reclaim", stall_fields) \
    do(RANKSCOPE_IRQ, "Irq", "irq", stall_fields) \
    do(RANKSCOPE_SUM, "Sum", "sum", sum_fields) \
    do(RANKSCOPE_GAP, "Gap", "gap", gap_fields) \
    do(RANKSCOPE_EXIT, "Exit", "exit", exit_fields) \
    do(RANKSCOPE_SAMPLE, "Sample", "sample", sample_fields) \
    do(RANKSCOPE_COUNTER, "Counter", "counter", counter_fields) \
    do(RANKSCOPE_GROUP, "Group", "group", group_fields) \
    do(RANKSCOPE_EXCEPTION, "Exception", "exception", exception_fields) \
    do(RANKSCOPE_FACT, "Fact", "fact", fact_fields)
/* clang-format on */
