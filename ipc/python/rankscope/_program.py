"""What the program does for itself, and the PyTorch hook therefore leaves to it."""

registers = False
steps = False
hook_has_stepped = False
