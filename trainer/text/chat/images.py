"""Finds a row's images, and their places in its conversation.

In an example, each image is the character IMAGE in a message's content, and the message has their number as `images`.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trainer.formats.cells import folded
from trainer.formats.media import File, file_in, holds_file
from trainer.interfaces.data_inputs import BadSample
from trainer.text.chat.layouts import Example, Row
from trainer.text.chat.messages import IMAGE, Message, parsed

# LLaVA's files set a mark apart by a line break. A chat template puts its own separator there.
_MARK = re.compile(r"<image>\n?|\n<image>$")
_LIKE_IMAGES = re.compile(r"(\w+[_ ])?(image|img|photo|picture)s?([_ ]?(path|file|name|url|bytes|\d+)s?)?|file_?name")
_IMAGE_FILE = re.compile(r"""(?!\W*https?://).*\.(jpe?g|png|webp|bmp|gif|tiff?)['"\]]*""", re.IGNORECASE)


def images_in_columns(row: Row, looks_further: bool, named: Collection[str] = ()) -> list[Any]:
    """Return the cells' images. Call this first, so that their column counts as read.

    With `looks_further`, a column such as image_path counts too, unless the job has `named` it for something else.
    """
    names: list[str] = [name for name in ("images", "image") if name in row.unread()]
    has_marks = any("<image>" in cell for cell in _texts_in(row.cells))
    if not names:
        others = [name for name in row.unread() if _LIKE_IMAGES.fullmatch(name) and name not in map(folded, named)]
        names = [name for name in others if has_marks or (looks_further and _has_image(row.cells[name]))]
    if not names and has_marks and looks_further and row.has("images", "image"):
        raise BadSample("its text has an <image> mark, and its column of images is empty.")
    if len(names) > 1:
        raise BadSample(f"it has both {names[0]} and {names[1]}. List all of its images in a column called images.")
    cell = row.take(names[0]) if names else []
    if isinstance(cell, str) and cell.lstrip().startswith(('["', "['", "[{", "[]")):
        cell = parsed(names[0], cell)
    images = cell if isinstance(cell, list | tuple) else [cell]
    return [image for image in images if image is not None and image == image]  # pandas writes NaN for none


def _has_image(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) else cell
    return holds_file(first) or (isinstance(first, str) and bool(_IMAGE_FILE.fullmatch(first[:4096].strip())))


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []


def with_images(example: Example, given: list[Any], folder: Path) -> tuple[Example, list[File]]:
    """Give the images of the columns their places. Return the example, and all of its images in their order."""
    if "chosen" in example:
        chosen, files = with_images(example["chosen"], given, folder)
        rejected, others = with_images(example["rejected"], given, folder)
        if files != others:
            raise BadSample("its chosen and its rejected have different images, and must answer the same question.")
        return {**example, "chosen": chosen, "rejected": rejected}, files
    if not given and not any("images" in message for message in example.get("messages", ())):
        return example, []
    chat = _as_conversation(example)
    messages = chat["messages"]
    if given and not any(None in message.get("images", ()) for message in messages):
        messages = list(map(_with_typed_marks, messages))
    if given and not any("images" in message for message in messages):
        messages = _with_leading_images(messages, len(given))
    sources = _sources(messages, given)
    counted = [{**each, "images": len(each["images"])} if "images" in each else each for each in messages]
    first = chat["first"] + len(messages) - len(chat["messages"])
    return {**chat, "messages": counted, "first": first}, [file_in(source, folder) for source in sources]


def _as_conversation(example: Example) -> Example:
    if "messages" in example:
        return example
    if "completion" not in example:
        raise BadSample("it has an image and no conversation. Name the column of its answer in data.target.")
    turns = zip(("user", "assistant"), (example["prompt"], example["completion"]), strict=True)
    return {"messages": [{"role": role, "content": text} for role, text in turns], "first": 1, "options": {}}


def _with_typed_marks(message: Message) -> Message:
    content, count = _MARK.subn(IMAGE, message["content"])
    if not count or message["role"] != "user" or "images" in message:
        return message
    return {**message, "content": content, "images": [None] * count}


def _with_leading_images(messages: list[Message], count: int) -> list[Message]:
    """Images with no place of their own come before the first question."""
    place = next((place for place, message in enumerate(messages) if message["role"] != "system"), len(messages))
    has_question = place < len(messages) and messages[place]["role"] == "user"
    question = messages[place] if has_question else {"role": "user", "content": ""}
    shown = {**question, "content": IMAGE * count + question["content"], "images": [None] * count}
    return [*messages[:place], shown, *messages[place + has_question :]]


def _sources(messages: list[Message], given: list[Any]) -> list[Any]:
    """A part of a message may hold its image, and otherwise takes the next of the columns'."""
    for number, message in enumerate(messages, start=1):
        if "images" in message and message["role"] != "user":
            raise BadSample(f"message {number} ({message['role']}) has an image, and only the user's messages may.")
        if "images" in message and message["content"].count(IMAGE) != len(message["images"]):
            raise BadSample(f"message {number} has the character U+{ord(IMAGE):X}, which stands for an image here.")
    own = [source for message in messages for source in message.get("images", ())]
    places = sum(source is None for source in own)
    if places != len(given) and (places or len(own) != len(given)):  # a column may repeat what the parts hold
        raise BadSample(f"its messages have {places or len(own)} image place(s), and its columns {len(given)}.")
    rest = iter(given)
    return [next(rest) if source is None or (given and not places) else source for source in own]
