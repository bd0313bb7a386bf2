/* Fits a finding's advice to its evidence. */
#include "plugin/verdict/private.h"

static bool waits_on(const struct place *place, const char *kind)
{
    return place->wait_kind && !strcmp(place->wait_kind, kind);
}

static const char *for_exception(const struct finding *finding)
{
    const struct raised *raised = finding->exception;

    if (raised->class == EXCEPTION_NO_SHARED_MEMORY)
        return "shared memory has run out: enlarge /dev/shm, as with Docker's --shm-size, or use "
               "fewer workers or smaller batches";
    if (raised->class == EXCEPTION_NO_DESCRIPTORS)
        return "file descriptors have run out: raise the limit on open files, close files, or keep "
               "fewer of the loader's tensors";
    if (raised->class == EXCEPTION_OF_WAIT)
        return "";
    return raised->is_handled
               ? "fix that error, and wait for no other rank in the code that cleans "
                 "up after an exception"
               : "fix that error; the other ranks' errors follow from it";
}

static const char *for_wait(const struct finding *finding)
{
    const struct place *place = &finding->place;
    bool is_hung = finding->outcome != OUTCOME_SLOW;

    if (waits_on(place, WAIT_FILE) && (is_hung || place->is_in_worker))
        return is_hung ? "check that file system, and its server or daemon"
                       : "check that file system, or copy the data to a local disk";
    if (is_hung && waits_on(place, WAIT_SOCKET))
        return "check that peer, and give the call a time-out";
    if (is_hung && place->is_in_worker && waits_on(place, WAIT_LOCK))
        return "look at that line; a lock that was held at a fork stays held in the child";
    if (is_hung)
        return place->stack ? "look at that line, and at what should end its wait" : "";
    if (place->is_in_worker)
        return NULL;
    if (waits_on(place, WAIT_TIMER))
        return "shorten or remove that sleep";
    if (waits_on(place, WAIT_LOCK))
        return "see which thread holds that lock, or fills that queue, and why it is slow";
    return place->stack ? "do that less often, or from another thread" : NULL;
}

static const char *for_loader(const struct finding *finding)
{
    const struct place *place = &finding->place;

    if (finding->outcome != OUTCOME_SLOW || waits_on(place, WAIT_FILE))
        return for_wait(finding);
    if (place->stack && !place->is_in_worker && !finding->culprit_pid)
        return "the batches are made on the training thread: give the loader workers, with "
               "num_workers, or make that function cheaper";
    return NULL;
}

static const char *for_work(const struct finding *finding)
{
    if (!finding->place.stack)
        return NULL;
    if (finding->outcome != OUTCOME_SLOW)
        return "look at that line: it runs, and does not end";
    if (finding->is_rising)
        return "look for something there that grows with each step, such as a list";
    if (finding->is_outside_model)
        return "that time is outside the model: make it cheaper, or do it less often";
    return "that function takes longer: compare its inputs, such as their sizes, with a good "
           "rank's or step's; if they are alike, the CPU has become slower";
}

static const char *for_contention(const struct finding *finding)
{
    const char *cpus = rank_steps_fact(finding->rank, FACT_CPUS);

    if (cpus && !strcmp(cpus, "1") && rank_steps_fact(finding->rank, FACT_ONLY_CPU))
        return "its affinity is one CPU: widen that, as taskset, a launcher's binding or "
               "OMP_PROC_BIND may have set it";
    if (finding->culprit_rank)
        return "the job's own threads outnumber its CPUs: lower OMP_NUM_THREADS or the number of "
               "workers, or give it more CPUs";
    return NULL;
}

static const char *fit(struct verdict *verdict, const struct finding *finding)
{
    if (finding->exception)
        return for_exception(finding);
    switch (finding->cause) {
    case CAUSE_BLOCKED:
    case CAUSE_IO_WAIT:
        return finding->cause == CAUSE_BLOCKED || finding->place.is_in_worker ? for_wait(finding)
                                                                              : NULL;
    case CAUSE_DATALOADER:
        return for_loader(finding);
    case CAUSE_MORE_WORK:
        return for_work(finding);
    case CAUSE_CPU_CONTENTION:
        return finding->rank ? for_contention(finding) : NULL;
    case CAUSE_UNKNOWN:
        if (!finding->place.stack || finding->outcome != OUTCOME_SLOW)
            return NULL;
        return "look at that line; to see whether it ran or waited there, trace again with kernel "
               "events, and `rankscope doctor` says what this host lacks";
    case CAUSE_STOPPED:
        if (!finding->rank || finding->rank->exit.kind || finding->outcome == OUTCOME_SLOW)
            return NULL;
        return verdict_printf(verdict, "%s; on its host, `kill -CONT %u` resumes it",
                              cause_table[CAUSE_STOPPED].advice,
                              finding->culprit_pid ? finding->culprit_pid
                                                   : finding->rank->trainer.pid);
    default:
        return NULL;
    }
}

const char *advice_for(struct verdict *verdict, const struct finding *finding)
{
    const char *advice = fit(verdict, finding);

    return advice ? advice : cause_table[finding->cause].advice;
}
