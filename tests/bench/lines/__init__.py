"""Plants faults in the functions of real training scripts, and scores `where` and `diff`."""
