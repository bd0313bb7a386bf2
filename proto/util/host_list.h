/* Parses and writes Slurm's host lists, such as "node[01-04,7],gpu[1-2]-ib[0-1]". */
#pragma once

#include "proto/util/table.h"

#define MAX_HOSTS 65536
#define MAX_HOST_NAME_BYTES 253

/* An element of a host list. table_key() is its label: "node01", "node01:7000" or "[::1]:7000". */
struct listed_host {
    struct entry entry;
    uint16_t port; /* 0: none was given */
    char name[];   /* without the port, and an IPv6 address without its brackets */
};

/*
 * Adds the hosts of `text` to a table of struct listed_host, in their order and each once. Commas
 * or white space separate the items, and each may end in ":PORT". Call table_clear() even on
 * failure.
 */
int host_list_parse(struct table *hosts, const char *text, error_text *error);

/*
 * Writes names or labels as a list that host_list_parse() reads, sorted and with ranges. If `size`,
 * at least 32, is too small for that, the list ends in " and N more". Returns `out`.
 */
char *host_list_fold(char *out, size_t size, const char *const *names, size_t count);
