"""The slot plan, loader, step, loop and evaluation."""
