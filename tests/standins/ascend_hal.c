/* Stands in for the driver: plays bytes in short reads with errors, and holds some until a flush.
 */
#include "tests/standins/strict.h"

#define DEVICES 8
#define CHANNELS 64
#define HELD_BYTES 1000

struct channel_list {
    unsigned chip, count;
    struct {
        char name[32];
        unsigned type, id;
    } channels[160];
};

struct start_options {
    int type;
    unsigned period, real_time;
    uint32_t *config;
    unsigned config_size;
};

int prof_drv_get_channels(unsigned device, struct channel_list *list);
int prof_drv_start(unsigned device, unsigned id, struct start_options *options);
int prof_channel_read(unsigned device, unsigned id, char *buffer, unsigned size);
int halProfDataFlush(unsigned device, unsigned id, unsigned *pending);
int prof_stop(unsigned device, unsigned id);
int halGetDeviceInfo(uint32_t device, int32_t module, int32_t item, int64_t *value);
void standin_log(unsigned device, unsigned id, const char *data, size_t size);
int standin_open_channels(void);

/* The test sets these. The counter read `standin_ticks` at `standin_unix_ns`. */
int64_t standin_chip = 5, standin_khz = 50000, standin_ticks, standin_unix_ns;
int64_t standin_max_counter_reads = INT64_MAX;
int64_t standin_devices = 1; /* a bit for each that the process may touch */
int64_t standin_busy_channel, standin_busy_error = -3, standin_flush_error, standin_read_error,
                              standin_counter_reads;

static struct channel {
    bool is_open;
    char *data;
    size_t size, flushed, read;
    unsigned reads;
} channels[DEVICES][CHANNELS];

static bool has_channel(unsigned id)
{
    bool is_hwts = standin_chip == 1 || standin_chip == 2 || standin_chip == 4;

    return id == 44 || (standin_chip && id == (is_hwts ? 45 : 50));
}

static struct channel *channel_of(unsigned device, unsigned id)
{
    REQUIRE(device < DEVICES && standin_devices >> device & 1 && has_channel(id));
    return &channels[device][id];
}

int standin_open_channels(void)
{
    int count = 0;

    for (size_t device = 0; device < DEVICES; device++)
        for (size_t id = 0; id < CHANNELS; id++)
            count += channels[device][id].is_open;
    return count;
}

static bool is_in_use(void)
{
    return standin_open_channels();
}

void standin_log(unsigned device, unsigned id, const char *data, size_t size)
{
    struct channel *channel = channel_of(device, id);

    pthread_mutex_lock(&lock);
    if (channel->is_open && size) {
        char *grown = realloc(channel->data, channel->size + size);

        REQUIRE(grown);
        channel->data = grown;
        memcpy(channel->data + channel->size, data, size);
        channel->size += size;
    }
    pthread_mutex_unlock(&lock);
}

int prof_drv_get_channels(unsigned device, struct channel_list *list)
{
    ENTER();
    channel_of(device, 44);
    memset(list, 0, sizeof(*list));
    for (unsigned id = 0; id < CHANNELS; id++)
        if (has_channel(id))
            list->channels[list->count++].id = id;
    return 0;
}

int prof_drv_start(unsigned device, unsigned id, struct start_options *options)
{
    struct channel *channel = channel_of(device, id);
    const uint32_t *words = options->config;

    ENTER();
    REQUIRE(!channel->is_open && !options->type && options->real_time == 1);
    REQUIRE(options->period == (id == 45 || standin_chip >= 15 ? 0 : 20));
    REQUIRE(options->config_size == (id == 44 ? 36 : id == 45 ? 4 : 44));
    REQUIRE(id != 44 || (words[0] == 20 && words[4] == !standin_chip && words[6] == 1));
    REQUIRE(id != 45 || !words[0]);
    REQUIRE(id != 50 || (words[0] == 1 && words[6] == 1 && !words[9]));
    if (id == standin_busy_channel)
        return (int)standin_busy_error;
    construct();
    channel->is_open = true;
    return 0;
}

int prof_channel_read(unsigned device, unsigned id, char *buffer, unsigned size)
{
    struct channel *channel = channel_of(device, id);
    unsigned turn = ++channel->reads;
    size_t ready;

    ENTER();
    REQUIRE(channel->is_open && buffer && size);
    if (standin_read_error)
        return (int)standin_read_error;
    if (turn % 5 == 0)
        return turn % 10 ? -2 : -1;
    pthread_mutex_lock(&lock);
    ready = MAX(channel->flushed, channel->size - MIN(channel->size, HELD_BYTES));
    size = (unsigned)MIN(MIN(size, 1 + turn * 7919 % 9001), ready - channel->read);
    if (size)
        memcpy(buffer, channel->data + channel->read, size);
    channel->read += size;
    pthread_mutex_unlock(&lock);
    return (int)size;
}

int halProfDataFlush(unsigned device, unsigned id, unsigned *pending)
{
    struct channel *channel = channel_of(device, id);

    ENTER();
    REQUIRE(channel->is_open);
    if (standin_flush_error)
        return (int)standin_flush_error;
    pthread_mutex_lock(&lock);
    channel->flushed = channel->size;
    *pending = (unsigned)(channel->size - channel->read);
    pthread_mutex_unlock(&lock);
    return 0;
}

int prof_stop(unsigned device, unsigned id)
{
    struct channel *channel = channel_of(device, id);

    ENTER();
    REQUIRE(channel->is_open);
    pthread_mutex_lock(&lock);
    free(channel->data);
    *channel = (struct channel){0};
    pthread_mutex_unlock(&lock);
    return 0;
}

int halGetDeviceInfo(uint32_t device, int32_t module, int32_t item, int64_t *value)
{
    ENTER();
    REQUIRE(device < DEVICES && standin_devices >> device & 1);
    REQUIRE(!module && (item == 1 || item == 13 || item == 25));
    standin_counter_reads += item == 13;
    if (item == 13 && standin_counter_reads > standin_max_counter_reads)
        return 1;
    if (item == 13)
        *value = standin_ticks + (int64_t)((__int128)(clock_ns(CLOCK_REALTIME) - standin_unix_ns) *
                                           standin_khz / MS_NS);
    else
        *value = item == 1 ? 0x10000 | standin_chip << 8 | 0x21 : standin_khz;
    return 0;
}
