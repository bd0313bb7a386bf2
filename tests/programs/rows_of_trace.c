/* rows_of_trace FILE TABLE: prints a trace as a monitor would send it: the columns, and RowBinary.
 */
#include "plugin/clickhouse/rows.h"
#include "plugin/verdict/verdict.h"

int main(int argc, char **argv)
{
    struct verdict verdict;
    struct buffer out = {0};
    error_text error = {"usage: rows_of_trace FILE steps|standstills"};

    if (argc != 3 || verdict_read(&verdict, (const char *const[]){argv[1]}, 1, 1, NULL, &error)) {
        fprintf(stderr, "%s\n", error.text);
        return 2;
    }
    enum row_table table = strcmp(argv[2], "steps") ? TABLE_STANDSTILLS : TABLE_STEPS;
    bool ok = rows_put_columns(&out, table) && buffer_append(&out, "\n", 1);
    BUFFER_EACH(struct rank_steps *const, rank, &verdict.rank_list) {
        if (table == TABLE_STANDSTILLS)
            ok &= !(*rank)->tail.wall_ns || rows_put_standstill(&out, *rank);
        for (size_t i = 0; table == TABLE_STEPS && i < rank_steps_count(*rank); i++)
            ok &= rows_put_step(&out, *rank, rank_steps_at(*rank, i));
    }
    ok = ok && fwrite(out.data, 1, out.size, stdout) == out.size;
    buffer_free(&out);
    verdict_free(&verdict);
    return !ok;
}
