"""The tags by which a multilingual translator, such as NLLB or mBART, is told its languages."""

from typing import Any

from trainer.errors import UserError, suggest
from trainer.interfaces.model import Languages


def set_languages(tokenizer: Any, languages: Languages, is_new_run: bool) -> None:
    """A language that is not named is the tokenizer's own, if that was saved for one direction."""
    if not hasattr(tokenizer, "src_lang"):
        if any(languages):
            raise UserError(
                "this model's tokenizer has no language tags, so data.source_language and data.target_language have "
                "no effect. Leave them out. A model that is told its task in words takes data.prefix."
            )
        return
    known = _known_languages(tokenizer)
    if is_new_run and not all(languages) and not tokenizer.tgt_lang:
        raise UserError(
            "this model translates between many languages, and must be told which. Set data.source_language and "
            f"data.target_language, to tags such as {', '.join(known[:3])}."
        )
    for side, attribute, language in zip(("source", "target"), ("src_lang", "tgt_lang"), languages, strict=True):
        if language is None:
            continue
        if language not in known:
            raise UserError(f"data.{side}_language={language} is no tag of this model. {suggest(language, known)}")
        setattr(tokenizer, attribute, language)
        tokenizer.init_kwargs[attribute] = language  # transformers saves only the settings named there


def set_spoken_language(tokenizer: Any, generation: Any, languages: Languages, is_needed: bool) -> None:
    """Give Whisper's labels and its generation the same language and task. With none, it guesses for each clip."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    spoken, written = (each and TO_LANGUAGE_CODE.get(str(each).lower(), str(each).lower()) for each in languages)
    if not getattr(generation, "is_multilingual", False):
        if {spoken, written} - {None, "en"}:
            raise UserError("this model has no language tags. Leave out data.source_language and data.target_language.")
        return
    known = [tag.strip("<|>") for tag in generation.lang_to_id]
    own = str(getattr(generation, "language", None) or "").strip("<|>").lower()  # that of an earlier fine-tune
    spoken = spoken or TO_LANGUAGE_CODE.get(own, own)
    if not spoken and is_needed:
        raise UserError("this model knows many languages, and must be told which is spoken: data.source_language=en")
    if spoken and spoken not in known:
        hint = suggest(spoken, [*known, *TO_LANGUAGE_CODE])
        raise UserError(f"data.source_language={languages[0]} is no language of this model. {hint}")
    if written not in (None, spoken, "en"):
        raise UserError(f"data.target_language={languages[1]} is not valid: this model translates only into en.")
    task = "translate" if written not in (None, spoken) else "transcribe"
    if not any(languages):
        task = getattr(generation, "task", None) or task
    generation.language = spoken or None
    generation.task = task
    generation.forced_decoder_ids = None
    tokenizer.set_prefix_tokens(language=spoken or None, task=task, predict_timestamps=False)


def _known_languages(tokenizer: Any) -> list[str]:
    if codes := getattr(tokenizer, "lang_code_to_id", None):
        return list(codes)
    others = set(map(str, tokenizer.special_tokens_map.values()))
    return [token.strip("_") for token in tokenizer.added_tokens_encoder if token not in others]


def begin_with_tag(generation: Any, tokenizer: Any) -> bool:
    """Make generation begin as the targets of training do. Return whether the tokenizer has a target language."""
    if not getattr(tokenizer, "tgt_lang", None):
        return False
    around = tokenizer(text_target="")["input_ids"]
    tags = [token for token in around if token != tokenizer.eos_token_id]
    if tags and tags[-1] == around[-1]:  # the first mBART moves the tag from the end of its labels to the start
        generation.decoder_start_token_id = tags[-1]
    elif tags:
        generation.forced_bos_token_id = tags[0]
    return True
