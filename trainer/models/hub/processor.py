"""Opens a model's tokenizer or image processor, and fits the model's tokens and its generation to it."""

from typing import Any

from trainer.errors import UserError, suggest
from trainer.interfaces.model import ModelRequest
from trainer.models.hub import chat, vocabulary
from trainer.models.hub.configuring import context_of
from trainer.models.hub.languages import begin_with_tag, set_languages, set_spoken_language
from trainer.models.hub.pretrained import GENERATED_KINDS, Pretrained


def open_processor(hub: Pretrained, request: ModelRequest, changes: dict[str, Any]) -> None:
    """Open the model's own. `changes` are those of model.processor."""
    import transformers

    folder = hub.origin.with_tokenizer(hub.folder)
    trust = {"trust_remote_code": hub.origin.allows_code}
    has_files = any(folder.glob("*processor_config.json"))
    is_for_chats = hub.auto_class is transformers.AutoModelForImageTextToText or hub.sees_images
    if hub.target_kind == "speech" or request.has_images or (is_for_chats and has_files):
        hub.multimodal = transformers.AutoProcessor.from_pretrained(folder, **trust, **changes)
        _review_multimodal(hub, changes)
        hub.processor = hub.multimodal.tokenizer
        hub.processor.chat_template = hub.multimodal.chat_template or hub.processor.chat_template
    elif changes:
        raise UserError("model.processor has no effect, since this job has no chats with images, and no speech.")
    elif folder.is_file():
        raise UserError(f"model.name={folder} is only a config. Name a tokenizer too: model.tokenizer=NAME")
    else:
        maker = transformers.AutoImageProcessor if hub.takes_images else transformers.AutoTokenizer
        hub.processor = maker.from_pretrained(folder, **trust)


def _review_multimodal(hub: Pretrained, changes: dict[str, Any]) -> None:
    """transformers gives a bare tokenizer if there is no processor, and passes over keys that it does not know."""
    whole = hub.multimodal
    part = getattr(whole, "image_processor", None) or getattr(whole, "feature_extractor", None)
    if part is None or not hasattr(whole, "tokenizer"):
        raise UserError(f"model.name={hub.origin.name} has no processor. Save one there: processor.save_pretrained.")
    known = {*whole.to_dict(), *part.to_dict(), *getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())}
    for key in changes.keys() - known:
        raise UserError(f"the model's processor has no {key} (model.processor.{key}). {suggest(key, known)}")


def fit_processor(hub: Pretrained, request: ModelRequest, is_new_run: bool, is_longer: bool) -> None:
    """Make the tokenizer and the config suit the job. `is_longer` says that model.config has added positions."""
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
        if hub.multimodal:
            hub.multimodal.chat_template = tokenizer.chat_template
    if hub.target_kind == "speech":
        tokenizer.clean_up_tokenization_spaces = False  # Whisper's asks for it, and transformers warns and declines
        tokenizer.decoder_start = hub.config.decoder_start_token_id
        positions = getattr(hub.config, "max_target_positions", None) or tokenizer.model_max_length
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
    if hub.target_kind == "sequence":
        set_languages(tokenizer, request.languages, is_new_run)
    vocabulary.fit_tokenizer(tokenizer, hub.config, hub.target_kind not in GENERATED_KINDS)


def settle_generation(model: Any, hub: Pretrained, request: ModelRequest, is_from_nothing: bool) -> None:
    """Have generation begin and stop as the texts of training do. The run keeps the settings if they are its own."""
    import transformers

    if not model.can_generate():
        return
    if (hub.folder / "generation_config.json").exists() and not (hub.has_other_tokenizer and is_from_nothing):
        model.generation_config = hub.generation_config = transformers.GenerationConfig.from_pretrained(hub.folder)
    if hub.takes_images:
        return
    if hub.target_kind == "speech":
        is_needed = not request.predicts
        set_spoken_language(hub.processor, model.generation_config, request.languages, is_needed)
        hub.generation_config = model.generation_config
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
