"""model=transformers: Hugging Face models, their files, heads and adapters."""
