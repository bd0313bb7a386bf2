/* Stands in for the vendor's profiler, as far as it says that aclprofInit() has been called. */
#include <stdbool.h>
#include <stdint.h>

bool ProfIsInited(void);

int64_t standin_is_inited;

bool ProfIsInited(void)
{
    return standin_is_inited;
}
