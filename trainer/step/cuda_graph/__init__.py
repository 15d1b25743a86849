"""Replaying the step as a CUDA graph, and the checks that make it safe."""
