/* Reads a credentials file. Blank lines, # comments and space around each field are ignored. */
#include "plugin/clickhouse/credentials.h"
#include "proto/util/small_file.h"
#include "proto/util/text.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#define MAX_FILE_BYTES 4096

static char *trim(char *text)
{
    char *end = text + strlen(text);

    while (end > text && isspace((unsigned char)end[-1]))
        *--end = '\0';
    return text + strspn(text, " \t");
}

static int parse(struct credentials *out, char *text, const char *path, error_text *error)
{
    char *line, *found = NULL;
    size_t count = 0;

    if (strncmp(text, BYTE_ORDER_MARK, 3) == 0)
        text += 3;
    while ((line = strsep(&text, "\r\n"))) {
        line = trim(line);
        if (*line && *line != '#') {
            found = line;
            count++;
        }
    }
    char *password = count == 1 ? strchr(found, ':') : NULL;
    if (!password || password == found)
        return fail(error, -EINVAL, "%s is no credentials file; write one line, USER:PASSWORD",
                    path);
    *password++ = '\0';
    char *user = trim(found);
    password = trim(password);
    if (strlen(user) >= sizeof(out->user) || strlen(password) >= sizeof(out->password))
        return fail(error, -EINVAL, "%s: a user may have %zu bytes, and a password %zu", path,
                    sizeof(out->user) - 1, sizeof(out->password) - 1);
    snprintf(out->user, sizeof(out->user), "%s", user);
    snprintf(out->password, sizeof(out->password), "%s", password);
    return 0;
}

int credentials_read(struct credentials *credentials, const char *path, error_text *error)
{
    char text[MAX_FILE_BYTES + 2];
    struct stat status;
    int size = small_file_read("the credentials file", path, text, sizeof(text), &status, error);
    int result;

    if (size < 0)
        result = size;
    else if (!S_ISREG(status.st_mode))
        result = fail(error, -EINVAL, "%s is no plain file; save the credentials in one", path);
    else if (status.st_mode & (S_IROTH | S_IWOTH))
        result =
            fail(error, -EPERM, "other users can open the credentials file %s; chmod 600 it", path);
    else if (size > MAX_FILE_BYTES)
        result = fail(error, -EINVAL, "%s is too long; write one line, USER:PASSWORD", path);
    else if (memchr(text, '\0', (size_t)size))
        result = fail(error, -EINVAL, "%s is not UTF-8 text; save it as that", path);
    else
        result = parse(credentials, text, path, error);
    explicit_bzero(text, sizeof(text));
    return result;
}
