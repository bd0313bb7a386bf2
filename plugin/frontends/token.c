/* Reads a token from a file that a person, or Kubernetes, has saved. */
#include "plugin/frontends/token.h"

#include "proto/util/small_file.h"
#include "proto/util/text.h"

#include <stdlib.h>
#include <string.h>

#define WHITE_SPACE " \t\r\n"

int token_parse(struct token *token, const char *text)
{
    size_t length = 0;

    if (!strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)))
        text += strlen(BYTE_ORDER_MARK);
    text += strspn(text, WHITE_SPACE);
    while (text[length] > ' ' && text[length] <= '~')
        length++;
    if (!length || length > MAX_TOKEN_BYTES)
        return -EINVAL;
    *token = (struct token){0};
    memcpy(token->text, text, length);
    return text[length + strspn(text + length, WHITE_SPACE)] ? -EINVAL : 0;
}

bool token_equals(const struct token *a, const struct token *b)
{
    volatile unsigned char difference = 0;

    for (size_t i = 0; i < sizeof(a->text); i++)
        difference |= (unsigned char)(a->text[i] ^ b->text[i]);
    return !difference;
}

/*
 * Kubernetes keeps a Secret's files in a folder whose name begins with two dots. Their mode is 0644
 * by default, but only the pod has the volume.
 */
static bool is_in_secret_volume(const char *path)
{
    char resolved[PATH_MAX];

    return realpath(path, resolved) && strstr(resolved, "/..");
}

int token_read(struct token *token, const char *path, error_text *error)
{
    char text[MAX_TOKEN_BYTES + 2];
    struct stat status;
    int size = small_file_read("the token file", path, text, sizeof(text), &status, error);

    if (size < 0)
        return size;
    if (!S_ISREG(status.st_mode))
        return fail(error, -EINVAL, "%s is no plain file; save the token in one", path);
    if ((status.st_mode & (S_IROTH | S_IWOTH)) && !is_in_secret_volume(path))
        return fail(error, -EPERM, "other users can open the token file %s; chmod 600 it", path);
    if (size > MAX_TOKEN_BYTES)
        return fail(error, -EINVAL, "%s is larger than a token file may be, 4 KiB", path);
    if (memchr(text, '\0', (size_t)size))
        return fail(error, -EINVAL, "%s is not UTF-8 text; save it as that", path);
    if (token_parse(token, text))
        return fail(
            error, -EINVAL,
            "%s must hold one token, in ASCII with no space; `openssl rand -hex 32` makes one",
            path);
    return 0;
}
