"""What rankscope costs. Each module in `measures/` has a `measure(bench)` that yields figures."""
