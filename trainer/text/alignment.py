"""Aligns the words of a sentence with its tokens."""

import bisect
import itertools
import json
import re
from typing import Any, NamedTuple

from trainer.errors import UserError
from trainer.interfaces.data_inputs import BadSample
from trainer.text.tokenizer import Tokenizing, added_around

_PUNCTUATION = "\"'()[]{}.,;:!?\u2018\u2019\u201c\u201d\u201e«»…¿¡"


class Window(NamedTuple):
    """The tokens of a sentence, or of as many of its words as fit in the model."""

    tokens: list[int]
    firsts: list[int]  # the place of each word's first token


class Piece(NamedTuple):
    """A place in a text: a word, or a mark of punctuation that clings to one."""

    start: int
    stop: int
    is_word: bool


def pieces_of_words(words: list[str]) -> list[Piece]:
    """The places are those in the words joined by blanks."""
    ends = itertools.accumulate(len(word) + 1 for word in words)
    return [Piece(end - 1 - len(word), end - 1, True) for word, end in zip(words, ends, strict=True)]


def pieces_of_text(text: str) -> list[Piece]:
    """Split at blanks, and set the punctuation around a word apart, as tagged corpora do."""
    pieces = []
    for found in re.finditer(r"\S+", text):
        word = found[0].strip(_PUNCTUATION)
        if not word or re.fullmatch(r"'(s|m|d|re|ve|ll)", found[0]):
            word = found[0]
        start = found.start() + found[0].index(word)
        stop = start + len(word)
        if re.fullmatch(r"(\w\.)+\w", word) and text.startswith(".", stop) and not word[0].isdigit():  # U.S.
            stop += 1
        pieces += [Piece(place, place + 1, False) for place in range(found.start(), start)]
        pieces.append(Piece(start, stop, True))
        pieces += [Piece(place, place + 1, False) for place in range(stop, found.end())]
    return pieces


def listed(name: str, cell: Any) -> list[str]:
    """A cell has a list, a list as JSON, or entries with blanks between them."""
    if isinstance(cell, str) and cell.startswith(("['", '["')) and cell.endswith("]"):
        try:
            cell = json.loads(cell)
        except ValueError:
            raise BadSample(f"its {name} is {cell[:40]}, which is not a JSON list. Use double quotes.") from None
    entries = cell.split() if isinstance(cell, str) else cell
    if not isinstance(entries, list) or not all(isinstance(entry, str | int) for entry in entries):
        raise BadSample(f"its {name} is {str(cell)[:40]}, and must be a list of texts.")
    return list(map(str, entries))


class Aligner:
    """Tokenises a sentence's words, and tells which token each begins with."""

    def __init__(self, tokenizing: Tokenizing) -> None:
        if not getattr(tokenizing.tokenizer, "is_fast", False):
            raise UserError("the model's tokenizer cannot tell where in a text a token is. Convert it to a fast one.")
        self._tokenizer = tokenizing.tokenizer
        self._before, self._after = added_around(tokenizing.tokenizer)
        self._room = tokenizing.max_length - len(self._before) - len(self._after)

    def __call__(self, words: list[str]) -> list[Window]:
        """A sentence that is too long is cut between words, so that each word is in exactly one window."""
        windows = [Window(list(self._before), [])]
        for all_tokens in self._by_word(words):
            tokens = all_tokens[: self._room]
            if len(windows[-1].tokens) - len(self._before) + len(tokens) > self._room:
                windows.append(Window(list(self._before), []))
            windows[-1].firsts.append(len(windows[-1].tokens))
            windows[-1].tokens.extend(tokens)
        return [Window(tokens + self._after, firsts) for tokens, firsts in windows]

    def _by_word(self, words: list[str]) -> list[list[int]]:
        """The words are tokenised as running text, which is what the model gets after its export."""
        encoded = self._tokenizer(" ".join(words), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ends = list(itertools.accumulate(len(word) + 1 for word in words))
        found = [list[int]() for _ in words]
        for token, (_, stop) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            found[min(bisect.bisect_right(ends, stop), len(words) - 1)].append(token)
        # A tokenizer drops some characters, such as a soft hyphen, and each word needs a token for its tag.
        return [tokens or [self._tokenizer.unk_token_id or 0] for tokens in found]
