/* librankscope-preload.so: under LD_PRELOAD, it registers a trainer that knows nothing of us. */
#include <rankscope/agent.h>

__attribute__((constructor)) static void on_load(void)
{
    rankscope_register_if_trainer();
}
