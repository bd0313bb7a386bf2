/* The processes that the collector watches: trainers, and workers that have their own agent. */
#pragma once

#include "control.pb-c.h"
#include "plugin/sources/collector.h"

/* The watched process with this pid, or NULL. If it has exited, drops it and returns NULL. */
struct process *collector_find(struct collector *collector, pid_t pid);
/* Like collector_find(), but does not check for an exit, so the process may have just ended. */
struct process *collector_peek(const struct collector *collector, pid_t pid);
/* How many processes the tenant's trainers have, not counting `skip`. */
unsigned collector_count_processes(const struct collector *collector, tenant_id tenant, pid_t skip);
/* Starts to watch a process, which belongs to no trainer until it is assigned to one. */
int collector_watch(struct collector *collector, pid_t pid, struct process **process,
                    error_text *error);
/* Counts, and logs, that a process of the trainer has a ring that the monitor cannot read. */
void collector_note_lost_ring(struct collector *collector, struct trainer *trainer, pid_t pid,
                              const char *why);

pid_t process_pid(const struct process *process);
uint64_t process_start_ticks(const struct process *process);
/* NULL if `process` is NULL, or has not been assigned. */
struct trainer *process_trainer(const struct process *process);
/* Moves the process to `trainer`. If it was another trainer's own process, that trainer ends. */
void process_assign(struct process *process, struct trainer *trainer);
/* Stops watching the process, as if it had exited, and frees it. */
void process_drop(struct process *process);

/* Copies the process's descriptor `ring_fd` to `*fd`, or sets -1 if the agent must send it. */
int process_copy_ring_fd(const struct process *process, int ring_fd, int *fd, error_text *error);
/* Maps the ring of `fd`, which stays the caller's. If -1, notes the ring as pending or lost. */
int process_register_ring(struct process *process, const Rankscope__V1__Register *request, int fd,
                          error_text *error);
/* Maps a ring that the agent has sent. `fd` stays the caller's. */
void process_take_ring(struct process *process, int fd);
