"""Opens a model's tokenizer or image processor, and fits the model's tokens and its generation to it."""

from typing import Any

from trainer.interfaces.model import ModelRequest
from trainer.models.hub import chat, vocabulary
from trainer.models.hub.configuring import context_of
from trainer.models.hub.languages import begin_with_tag, set_languages
from trainer.models.hub.pretrained import GENERATED_KINDS, Pretrained


def open_processor(hub: Pretrained, request: ModelRequest, is_new_run: bool, is_longer: bool) -> None:
    """`is_longer` says that model.config has raised the number of positions."""
    import transformers

    maker = transformers.AutoImageProcessor if hub.takes_images else transformers.AutoTokenizer
    folder = hub.origin.with_tokenizer(hub.folder)
    hub.processor = maker.from_pretrained(folder, trust_remote_code=hub.origin.allows_code)
    if hub.takes_images:
        return
    tokenizer = hub.processor
    if is_longer:
        tokenizer.model_max_length = context_of(hub.config)
    hub.padding_side = tokenizer.padding_side if hub.target_kind == "text" else None
    if request.chat_template is not None:
        published = tokenizer.chat_template
        hub.stop_tokens = chat.install_template(tokenizer, request.chat_template, is_new_run and request.trains)
        hub.has_new_template = tokenizer.chat_template != published
        hub.padding_side = "left" if hub.target_kind == "text" else None
    if hub.target_kind == "sequence":
        set_languages(tokenizer, request.languages, is_new_run)
    vocabulary.fit_tokenizer(tokenizer, hub.config, hub.target_kind not in GENERATED_KINDS)


def settle_generation(model: Any, hub: Pretrained) -> None:
    """Have generation begin and stop as the texts of training do. The run keeps the settings if they are its own."""
    import transformers

    if not model.can_generate():
        return
    if (hub.folder / "generation_config.json").exists():
        model.generation_config = hub.generation_config = transformers.GenerationConfig.from_pretrained(hub.folder)
    if hub.takes_images:
        return
    has_tag = begin_with_tag(model.generation_config, hub.processor)
    if vocabulary.stop_at_end_of_text(model.generation_config, hub.processor, hub.stop_tokens) or has_tag:
        hub.generation_config = model.generation_config


def limit_to_positions(model: Any, tokenizer: Any) -> None:
    """Models like RoBERTa count their positions from the number of the pad token."""
    table: Any = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if tokenizer is not None and getattr(table, "padding_idx", None) is not None:
        tokenizer.model_max_length = min(tokenizer.model_max_length, table.num_embeddings - table.padding_idx - 1)


def tokens_to_learn(model: Any, hub: Pretrained, request: ModelRequest) -> list[int]:
    """Return the tokens whose rows are trained beside the adapters."""
    saved = request.adapters
    if saved and saved.tokens is not None:
        return saved.tokens
    if hub.takes_images or not request.wants_processor:
        return []
    of_template = chat.template_tokens(hub.processor) if request.chat_template is not None else []
    if saved:  # its record has no list, but its weights have a row for each
        return sorted({*hub.new_tokens, *(of_template if saved.token_count > len(hub.new_tokens) else ())})
    tokens = {*hub.new_tokens, *(of_template if hub.has_new_template else ())}
    if hub.target_kind in GENERATED_KINDS and not request.is_outline:
        tokens.update(vocabulary.untrained_tokens(model, hub.processor, of_template))
    return sorted(tokens)
