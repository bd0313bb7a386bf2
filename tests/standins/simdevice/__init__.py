"""A simulated asynchronous accelerator under real PyTorch. Build it with `make simdevice`.

Importing this gives the device type "sim", the module `torch.sim` and the c10d backend "simccl".
Values are computed at once on the host, and kernels are only time. `controls.py` has the switches
and the counters.

It does not model:

- Values between ranks. A collective gives what it would if the peers had this rank's inputs, and a
  receiver's tensor stays as it was. Collectives that do not match still meet.
- Contention. Streams overlap freely, and an event costs the device nothing.
- A driver: its locks, its launch latency, a caching allocator, or Ascend's `acl_thread`.
- New values from a graph's replay, or more than one stream in a graph.
- The Flight Recorder's entries, `get_future_result()`, or batches of sends and receives as one.
"""

import torch

from . import api, collectives

torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", api)
torch.utils.generate_methods_for_privateuse1_backend()
collectives.register()
