"""What an embedding model wants before a query and before a document."""

from typing import Any


def prompts_for(tokenizer: Any, query: str | None, document: str | None) -> dict[str, str]:
    """Return the prompts of a job: those of data.query_prompt and data.document_prompt, or else the model's own."""
    own = getattr(tokenizer, "prompts", {})
    chosen = {"query": query, "document": document}
    return {role: own.get(role, "") if text is None else text for role, text in chosen.items()}


def prompt_length(tokenizer: Any, prompt: str) -> int:
    """Return the number of tokens that a pooling without the prompt skips."""
    tokens = tokenizer(prompt)["input_ids"] if prompt else []
    return len(tokens) - (bool(tokens) and tokens[-1] in tokenizer.all_special_ids)
