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
