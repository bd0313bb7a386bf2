"""scripts/check-gpu. Only `jobs` and `devices` import PyTorch, each job in a process of its own."""
