/* The bearer token that a scrape must send. */
#pragma once

#include "proto/util/base.h"

#define MAX_TOKEN_BYTES 4096

/* The text is padded with zeros, so that token_equals() can always compare the whole array. */
struct token {
    char text[MAX_TOKEN_BYTES + 1];
};

/*
 * Copies `text`, and fails unless it is one word of printable ASCII. It ignores the space
 * around it, and a byte order mark, which Prometheus sends if its own file has one.
 */
int token_parse(struct token *token, const char *text);
/* Refuses a file that every user may read or write, unless it is in a Kubernetes Secret. */
int token_read(struct token *token, const char *path, error_text *error);
/* Compares in constant time. */
bool token_equals(const struct token *a, const struct token *b);
