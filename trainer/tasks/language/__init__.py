"""What the tasks of transformers' language models share: packing, the head, and generation."""
