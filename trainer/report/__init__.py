"""Console, TensorBoard and JSON output. No collectives."""
