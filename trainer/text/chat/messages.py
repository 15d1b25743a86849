"""Turns the messages of OpenAI's, ShareGPT's and transformers' formats into the one that chat templates read."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from trainer.interfaces.data_inputs import BadSample

Message = dict[str, Any]

IMAGE = "\U0010fe00"  # stands for an image in a message's content; it is a character for private use
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
}
# A 0 or false under one of these names keeps a turn out of the loss, and so does a 1 or true under one of the others.
_SWITCHES = ("weight", "train", "training", "loss")
_FOR_LEARNING = re.compile(
    r"(is|should|do|step|sample|compute|calculate)?(weight|loss(mask|weight|scale)?|train(ing|able|on)?|learn(able)?|supervised?)"
)
_AGAINST_LEARNING = re.compile(r"(is)?masked|(ignore|skip|exclude|no)(from)?(loss|train(ing)?)|ignored?|skip|excluded?")
_LIKE_A_MARK = re.compile(r"loss|(?<!s)train|learn|mask|weight")
_TRUTHS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning.text", "reasoning.summary")


def parsed(name: str, value: Any) -> Any:
    """A list or an object may come as JSON text, as it must in a CSV file. pandas writes it as Python's."""
    if not isinstance(value, str):
        return value
    read = ast.literal_eval if value.lstrip().startswith(("[{'", "{'", "['")) else json.loads
    try:
        return read(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadSample(
            f"its {name} is the text {value[:40]!r}, which is not JSON. Save the file as JSON Lines."
        ) from None


def truth_of(value: Any) -> int | None:
    """Return 0 or 1 for a number, a boolean or a CSV file's text that is one of them."""
    return _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def is_marked_off(entries: Mapping[str, Any], where: str = "a message") -> bool:
    """Whether a message, or a part of one, says that it is not to be learned. An unclear mark is refused."""
    is_off = False
    for key, value in entries.items():
        name = re.sub(r"[\W_]", "", str(key).lower())
        truth = truth_of(value)
        is_for = _FOR_LEARNING.fullmatch(name) or (name == "label" and isinstance(value, bool))
        if value is None or value in ("", []):
            continue
        if is_for or _AGAINST_LEARNING.fullmatch(name):
            if truth is None:
                raise BadSample(f"{where} has the {key} {str(value)[:40]}. Only 0 and 1 are supported.")
            is_off |= truth == (0 if is_for else 1)
        elif _LIKE_A_MARK.search(name) and (truth is not None or isinstance(value, list)):
            raise BadSample(f"{where} has {key}, which may keep it out of the loss. Write weight: 0 or 1 instead.")
    return is_off


def read_messages(name: str, value: Any) -> list[Message]:
    value = parsed(name, value)
    messages = [value] if isinstance(value, Mapping) else value
    if not isinstance(messages, list | tuple):
        raise BadSample(f"its {name} is {str(value)[:40]}, and must be a list of messages.")
    return [_message(f"message {number} of its {name}", each) for number, each in enumerate(messages, start=1)]


def read_tools(value: Any) -> list[Any]:
    tools = parsed("tools", value)
    tools = [parsed("tools", tool) for tool in tools] if isinstance(tools, list | tuple) else None
    if tools is None or not all(isinstance(tool, Mapping) for tool in tools):
        raise BadSample("its tools must be a list of JSON schemas.")
    return tools


def _message(where: str, given: Any) -> Message:
    if not isinstance(given, Mapping):
        raise BadSample(f"{where} is {str(given)[:40]!r}, and must be an object with a role and a content.")
    rest = {str(key).strip().lower(): value for key, value in given.items() if value is not None}
    named = rest.pop("role", None) or rest.pop("from", None)
    content = rest.pop("content", rest.pop("value", None))
    if named is None:
        raise BadSample(f"{where} has no role.")
    if not (role := _ROLES.get(named := str(named).strip().lower())):
        raise BadSample(f"{where} has the role {named[:40]!r}. Use system, user, assistant or tool.")
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if named == "function_call":
        calls = content
        content = ""
    if calls and role != "assistant":
        raise BadSample(f"{where} has tool calls, and is not the assistant's.")
    if content is None and not calls:
        raise BadSample(f"{where} has no content.")
    content, thoughts = _without_reasoning(content) if role == "assistant" else (content, "")
    content, images = _without_images(content)
    message: Message = {"role": role, "content": _text(where, role, "" if content is None else content)}
    beside = rest.pop("images", None) or rest.pop("image", None) or []  # as Ollama has them
    beside = beside if isinstance(beside, list) else [beside]
    if beside or images:
        message |= {"content": IMAGE * len(beside) + message["content"], "images": [*beside, *images]}
    if calls and (calls := parsed("tool call", calls)):
        message["tool_calls"] = [_call(where, call) for call in (calls if isinstance(calls, list) else [calls])]
    is_marked_off(rest, where)  # refuses an unclear mark
    if 0 in [truth_of(rest.pop(key, 1)) for key in _SWITCHES]:
        message["weight"] = 0
    thoughts = thoughts or reasoning_in(rest.get("reasoning_details"))
    if thoughts and not any(map(rest.get, REASONING_KEYS)):
        message["reasoning_content"] = thoughts
    if odd := [key for key in REASONING_KEYS if not isinstance(rest.get(key, ""), str)]:
        raise BadSample(f"the {odd[0]} of {where} is not text.")
    return {**rest, **message}


def _part_text(part: Any, types: tuple[str, ...]) -> str | None:
    """Return the text of a part of one of these types. Each format has it under another key."""
    if not isinstance(part, Mapping) or part.get("type", "text") not in types:
        return None
    keys = ("text", "value", "content", "thinking", "reasoning", "summary")
    return next((part[key] for key in keys if isinstance(part.get(key), str)), None)


def reasoning_in(details: Any) -> str:
    """Return the text of `reasoning_details`, or else its summary. Encrypted reasoning has neither."""
    details = parsed("reasoning_details", details or [])
    parts = details if isinstance(details, list) else [details]
    for types in (("text", *_REASONING_TYPES[:-1]), _REASONING_TYPES):
        if text := "".join(part if isinstance(part, str) else _part_text(part, types) or "" for part in parts):
            return text
    if any("encrypted" not in str(part) and "signature" not in str(part) for part in parts):
        raise BadSample("its reasoning_details has no text. Put the reasoning in reasoning_content.")
    return ""


def _without_reasoning(content: Any) -> tuple[Any, str]:
    if not isinstance(content, list):
        return content, ""
    thoughts = [_part_text(part, _REASONING_TYPES) for part in content]
    rest = [part for part, thought in zip(content, thoughts, strict=True) if thought is None]
    return rest, "".join(filter(None, thoughts))


def _without_images(content: Any) -> tuple[Any, list[Any]]:
    """Return the parts with a mark for each image, and what each such part holds or names. That may be None."""
    if not isinstance(content, list):
        return content, []
    parts = []
    images: list[Any] = []
    for part in content:
        if isinstance(part, Mapping) and part.get("type", "image" if part.get("image") else None) in _IMAGE_TYPES:
            sources = (part.get(key) for key in ("image", "path", "url", "image_url", "source"))
            held = {key: part[key] for key in ("base64", "bytes") if part.get(key)}
            named = [source for source in sources if source is not None and source != ""]
            images.append(held or [*named, None][0])
            part = {"type": "text", "text": IMAGE}
        parts.append(part)
    return parts, images


def _text(where: str, role: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    # A tool's result may be any JSON, so it has parts only where each says its type.
    is_typed = isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in parts)
    texts = [part if isinstance(part, str) else _part_text(part, _TEXT_TYPES) for part in parts]
    if None not in texts and (is_typed or role != "tool"):
        if any(is_marked_off(part, f"a part of {where}") for part in parts if isinstance(part, Mapping)):
            raise BadSample(f"a part of {where} is marked as not to be learned. Only a whole message can be.")
        return "".join(map(str, texts))
    if role == "tool" or (type(content) in (int, float) and content == content):
        return json.dumps(content, ensure_ascii=False)
    if not is_typed:
        raise BadSample(f"{where} has {str(content)[:40]}, and not text.")
    kind = parts[texts.index(None)]["type"]
    raise BadSample(
        f"{where} has a part of the type {kind}, " + ("with no text." if kind in _TEXT_TYPES else "and not text.")
    )


def _call(where: str, call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadSample(f"a tool call in {where} has no name.")
    # Templates turn the arguments into JSON themselves, and would quote a text that already is JSON.
    arguments = parsed("tool call's arguments", function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, Mapping):
        raise BadSample(f"the arguments of a tool call in {where} are not an object.")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
