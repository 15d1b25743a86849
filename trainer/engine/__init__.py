"""The loop, the state that it saves, the two halves of a step, and evaluation."""
