/* rankscope diff: says what changed between two runs. */
#include "plugin/verdict/diff/diff.h"

#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/verdict_source.h"

static const struct argp_option options[] = {
    {"json", 'j', NULL, 0, "Print one JSON object", 0},
    {0},
};

static int read_run(struct verdict *verdict, char *path, const struct judged_job **job,
                    error_text *error)
{
    int result = verdict_from_files(verdict, (char *[]){path, NULL}, error);

    if (result)
        return result;
    BUFFER_EACH(const struct verdict_note, note, &verdict->notes)
        if (!note->job)
            cli_message("%s: %s", path, note->text);
    *job = diff_choose_job(verdict);
    if (!*job)
        return fail(error, -ENODATA, "%s has no job with two steps after its warm-up", path);
    if (BUFFER_COUNT(&verdict->jobs, void *) > 1)
        cli_message("%s has several jobs; comparing %s, which has the most steps", path,
                    (*job)->ranks[0]->trainer.job);
    return 0;
}

static enum cause first_cause(const struct verdict *verdict, const struct judged_job *job)
{
    BUFFER_EACH(const struct finding, finding, &verdict->findings)
        if (finding->job == job)
            return finding->cause;
    return CAUSE_UNKNOWN;
}

static int compare(struct command_line *line)
{
    char **files = cli_parse(line, 2, 2, NULL, NULL);
    struct verdict verdicts[2] = {0};
    struct diff diff = {0};
    error_text error;
    int result = 0;

    for (int i = 0; !result && i < 2; i++)
        result = read_run(&verdicts[i], files[i], &diff.jobs[i], &error);
    for (int i = 0; !result && i < 2; i++)
        diff.causes[i] = first_cause(&verdicts[i], diff.jobs[i]);
    if (!result && !diff_compare(&diff))
        result = fail_memory(&error);
    if (!result && diff_add_kernels(&diff, (const char *const *)files, &error))
        cli_message("the kernels are not compared: %s", error.text);
    if (!result)
        (line->values['j'] ? diff_print_json : diff_print)(&diff, stdout);
    buffer_free(&diff.changes);
    verdict_free(&verdicts[0]);
    verdict_free(&verdicts[1]);
    cli_check(result, &error);
    cli_flush_output();
    return diff.outcome == DIFF_SLOWER;
}

const struct command diff_command = {
    .name = "diff",
    .arguments = "BEFORE AFTER",
    .summary = "Say what changed between two runs, by phase, function and kernel.\v"
               "The exit status is 1 if the second is slower, and otherwise 0.",
    .options = options,
    .run = compare,
};
