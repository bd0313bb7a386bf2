/* What every rankscope library shares: the version and the way errors are described. */
#ifndef RANKSCOPE_COMMON_H
#define RANKSCOPE_COMMON_H

#define RANKSCOPE_VERSION "0.1.0"

/* The monitor's socket where $RANKSCOPE_SOCKET names none. */
#define RANKSCOPE_DEFAULT_SOCKET "/run/rankscope/monitor.sock"

/* A call that fails returns a negative errno and, unless given NULL, writes one line here. */
struct rankscope_error {
    char text[512];
};

#endif
