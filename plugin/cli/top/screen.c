/* Draws on the alternate screen, and restores the terminal however the command ends or stops. */
#include "plugin/cli/common/cli.h"
#include "plugin/cli/top/top.h"

#include <locale.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <termios.h>
#include <wchar.h>

/* The alternate screen, with no cursor and no wrapping. */
#define ENTER "\033[?1049h\033[?25l\033[?7l"
#define LEAVE "\033[?7h\033[?25h\033[?1049l"

/* flockfile(stdout) guards the terminal, and the members that change after screen_open(). */
static struct {
    struct termios saved_mode;
    bool has_keys, is_entered;
    int signal_fd, redraw_fd;
    size_t width, height, row;
} screen;

static void enter_screen(void)
{
    struct termios keys = screen.saved_mode;

    keys.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    keys.c_cc[VMIN] = 1;
    keys.c_cc[VTIME] = 0;
    /* In the background, this stops the process until it is brought back. */
    if (screen.has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &keys);
    if (!screen.is_entered)
        fputs(ENTER, stdout);
    fflush(stdout);
    screen.is_entered = true;
}

static void leave_screen(void)
{
    if (!screen.is_entered)
        return;
    if (screen.has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &screen.saved_mode);
    fputs(LEAVE, stdout);
    fflush(stdout);
    screen.is_entered = false;
}

/* Raises a blocked signal, so that its default action happens. */
static void raise_unblocked(int number)
{
    sigset_t one;

    sigemptyset(&one);
    sigaddset(&one, number);
    pthread_sigmask(SIG_UNBLOCK, &one, NULL);
    raise(number);
    pthread_sigmask(SIG_BLOCK, &one, NULL);
}

static void on_signal(int number)
{
    flockfile(stdout);
    if (number != SIGWINCH && number != SIGCONT) {
        leave_screen();
        /* Not exit(): the main thread may be inside nng. */
        if (number == SIGINT)
            _exit(0);
        raise_unblocked(number);
    }
    enter_screen();
    funlockfile(stdout);
    eventfd_write(screen.redraw_fd, 1);
}

static void *handle_input(void *unused)
{
    struct pollfd sources[] = {{screen.signal_fd, POLLIN, 0},
                               {screen.has_keys ? STDIN_FILENO : -1, POLLIN, 0}};

    for (;;) {
        struct signalfd_siginfo info;
        char key = 0;

        if (poll(sources, COUNT_OF(sources), -1) < 0)
            continue;
        if (sources[0].revents && read(screen.signal_fd, &info, sizeof(info)) > 0)
            on_signal((int)info.ssi_signo);
        /* The command also ends if the terminal has gone away. */
        else if (sources[1].revents && (read(STDIN_FILENO, &key, 1) <= 0 || key == 'q'))
            on_signal(SIGINT);
    }
    return NULL;
}

void screen_open(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGCONT, SIGWINCH};
    static char frame[64 * KIB];
    pthread_t thread;
    sigset_t signals;

    setlocale(LC_CTYPE, "C.UTF-8");
    /* A frame that is written at once does not flicker. */
    setvbuf(stdout, frame, _IOFBF, sizeof(frame));
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        sigaddset(&signals, numbers[i]);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    screen.signal_fd = signalfd(-1, &signals, SFD_CLOEXEC);
    screen.redraw_fd = eventfd(0, EFD_CLOEXEC);
    screen.has_keys = !tcgetattr(STDIN_FILENO, &screen.saved_mode);
    flockfile(stdout);
    bool has_fds = screen.signal_fd >= 0 && screen.redraw_fd >= 0;
    int failure = has_fds ? pthread_create(&thread, NULL, handle_input, NULL) : errno;
    if (!has_fds || failure)
        cli_die("cannot watch the terminal: %s; use --once", strerror(failure));
    atexit(leave_screen);
    enter_screen();
    funlockfile(stdout);
}

/* How many bytes of the line fit in `width` columns. */
static int fitting_bytes(const char *line, size_t width)
{
    size_t size = 0, columns = 0;
    mbstate_t state = {0};

    while (line[size]) {
        wchar_t character = L'?';
        size_t length = mbrtowc(&character, line + size, MB_CUR_MAX, &state);

        columns += (size_t)abs(wcwidth(character));
        if (columns > width)
            break;
        size += length > MB_CUR_MAX ? 1 : length;
    }
    return (int)size;
}

static void put_line(enum line_style style, const char *line)
{
    static const int sgr_codes[] = {[LINE_PLAIN] = 0, [LINE_STRONG] = 1, [LINE_MARKED] = 7};
    /* A cut line ends with ~, or 15 could be read as 1. */
    bool is_cut = line[fitting_bytes(line, screen.width)];

    if (screen.row < screen.height)
        printf("\033[%zuH\033[K\033[%dm%.*s%s\033[m", ++screen.row, sgr_codes[style],
               fitting_bytes(line, screen.width - is_cut), line, is_cut ? "~" : "");
}

struct canvas screen_begin(void)
{
    struct winsize size = {0};

    flockfile(stdout);
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    screen.width = size.ws_col ? size.ws_col : 80;
    screen.height = size.ws_row ? size.ws_row : 24;
    screen.row = 0;
    return (struct canvas){screen.width, screen.height, put_line};
}

void screen_end(void)
{
    if (screen.row < screen.height)
        printf("\033[%zuH\033[J", screen.row + 1);
    fputs("\033[H", stdout);
    cli_flush_output();
    funlockfile(stdout);
}

bool screen_wait(int64_t until_ns)
{
    int64_t left_ns = until_ns - monotonic_ns();
    const struct timespec left = {left_ns / SECOND_NS, left_ns % SECOND_NS};
    eventfd_t count;

    if (left_ns <= 0 || ppoll(&(struct pollfd){screen.redraw_fd, POLLIN, 0}, 1, &left, NULL) <= 0)
        return false;
    return !eventfd_read(screen.redraw_fd, &count);
}
