// A daemon that embeds the monitor and hands its metrics to its own logger, one entry for each set
// of labels. It runs until its standard input ends.
//   g++ host_logger.cpp -lrankscope-monitor && ./a.out interval=10s
#include <iomanip>
#include <iostream>
#include <map>
#include <rankscope/monitor.h>
#include <sstream>
#include <string>
#include <vector>

// Stands for the host's own. dynolog's loggers have calls of these names.
class Logger
{
  public:
    void logStr(const std::string &key, const std::string &value)
    {
        next(key) << std::quoted(value);
    }
    void logFloat(const std::string &key, double value)
    {
        next(key) << value;
    }
    void finalize()
    {
        std::cout << '{' << entry.str() << '}' << std::endl;
        entry.str("");
    }

  private:
    std::ostream &next(const std::string &key)
    {
        return entry << (entry.tellp() > 0 ? ", " : "") << std::quoted(key) << ": ";
    }
    std::ostringstream entry;
};

using Labels = std::map<std::string, std::string>;

// No exception may leave a callback: the monitor is C.
static void log_metrics(void *context, const rankscope_metric *metrics, size_t count) noexcept
try {
    auto &logger = *static_cast<Logger *>(context);
    std::map<Labels, std::vector<const rankscope_metric *>> entries;

    for (const auto *metric = metrics; metric < metrics + count; metric++) {
        Labels labels;

        for (size_t i = 0; i < metric->label_count; i++)
            labels[metric->labels[i].name] = metric->labels[i].value;
        entries[labels].push_back(metric);
    }
    for (const auto &[labels, values] : entries) {
        for (const auto &[name, value] : labels)
            logger.logStr(name, value);
        for (const auto *metric : values)
            logger.logFloat(metric->name, metric->value);
        logger.finalize();
    }
} catch (const std::exception &error) {
    std::cerr << "metrics were not logged: " << error.what() << '\n';
}

int main(int, char **argv)
{
    Logger logger;
    rankscope_monitor_options options{};
    rankscope_monitor *monitor = nullptr;
    rankscope_error error;

    options.size = sizeof(options);
    options.settings = argv + 1;
    options.log = [](void *, rankscope_log_level, const char *line) { std::cerr << line << '\n'; };
    options.metrics = log_metrics;
    options.metrics_context = &logger;
    if (rankscope_monitor_start(&monitor, &options, &error)) {
        std::cerr << error.text << '\n';
        return 1;
    }
    while (std::cin.get() != EOF)
        continue;
    rankscope_monitor_stop(monitor);
}
