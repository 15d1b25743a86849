"""From files to rows. Nothing here knows a model, a tokenizer or torch."""
