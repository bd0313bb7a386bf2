/* rankscope report: writes the verdict, step times and ledgers as one HTML page. */
#include "plugin/cli/common/atomic_file.h"
#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/verdict_source.h"
#include "plugin/verdict/output/page.h"

#include <limits.h>
#include <string.h>

static const struct argp_option options[] = {
    {"output", 'o', "OUT.html", 0, "The page to write; - is standard output", 0},
    {0},
};

static int report(struct command_line *line)
{
    char **files = cli_parse(line, 1, INT_MAX, NULL, NULL);
    const char *path = line->values['o'];
    struct verdict verdict = {0};
    error_text error;

    if (!path || !*path)
        cli_die("report: the page has no name; give it one, such as -o report.html");
    path = strcmp(path, "-") ? path : NULL;
    atomic_file_refuse_inputs(path, files);
    struct permissions permissions = inputs_permissions(files);
    struct atomic_file *page = atomic_file_open(path, false, &permissions);
    int result = verdict_from_files(&verdict, files, &error);
    if (!result && page_write(page->out, &verdict))
        result = fail_memory(&error);
    verdict_free(&verdict);
    cli_check(result, &error);
    atomic_file_close(page);
    atomic_files_publish();
    return 0;
}

const struct command report_command = {
    .name = "report",
    .arguments = "FILE... -o OUT.html",
    .summary = "Write one HTML page with the verdict, a heat map and the ledgers.",
    .options = options,
    .run = report,
};
