/* Each failure is a debt of time, and past a limit of debt an address is not let in. */
#include "ipc/transport/handshake_limit.h"

#include "proto/util/base.h"

#define FAILURE_NS (100 * MS_NS)
#define MAX_DEBT_NS (32 * FAILURE_NS)
/* Of all addresses together. Past it, only those that have never failed are let in. */
#define SHARED_FAILURE_NS (25 * MS_NS)
#define MAX_DEBTORS 4096

struct debt {
    struct entry entry;
    int64_t until_ns;
};

struct origin origin_of(nng_stream *stream)
{
    struct origin origin = {"an unknown address"};
    nng_sockaddr address;

    if (nng_stream_get_addr(stream, NNG_OPT_REMADDR, &address))
        return origin;
    if (address.s_family == NNG_AF_INET)
        inet_ntop(AF_INET, &address.s_in.sa_addr, origin.text, sizeof(origin.text));
    else
        inet_ntop(AF_INET6, address.s_in6.sa_addr, origin.text, sizeof(origin.text));
    return origin;
}

bool handshake_limit_admit(const struct handshake_limit *handshake_limit,
                           const struct origin *origin)
{
    const struct debt *debt =
        table_find(&handshake_limit->debts, origin->text, strlen(origin->text));

    return !debt ||
           MAX(debt->until_ns, handshake_limit->all_until_ns) < monotonic_ns() + MAX_DEBT_NS;
}

void handshake_limit_count_failure(struct handshake_limit *handshake_limit,
                                   const struct origin *origin)
{
    int64_t now_ns = monotonic_ns();
    struct debt *debt;

    if (table_count(&handshake_limit->debts) == MAX_DEBTORS)
        table_remove(&handshake_limit->debts, table_oldest(&handshake_limit->debts));
    debt = table_get(&handshake_limit->debts, origin->text, strlen(origin->text), sizeof(*debt),
                     SIZE_MAX);
    if (debt)
        debt->until_ns = MIN(MAX(debt->until_ns, now_ns), now_ns + MAX_DEBT_NS) + FAILURE_NS;
    handshake_limit->all_until_ns =
        MIN(MAX(handshake_limit->all_until_ns, now_ns), now_ns + MAX_DEBT_NS) + SHARED_FAILURE_NS;
}
