/* The one BPF object. It uses only tp_btf and software perf events, which hosts seldom refuse. */
#include "bpf/programs/lifecycle.h"
#include "bpf/programs/scheduler.h"
#include "bpf/programs/stalls.h"

/* The kernel lets only programs with a GPL-compatible licence read its structures. */
char LICENSE[] SEC("license") = "Dual BSD/GPL";
