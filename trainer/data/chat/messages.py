"""Turns the messages of OpenAI's, ShareGPT's and transformers' formats into the one that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
}
_SWITCHES = ("weight", "train", "training", "loss")  # a 0 or false keeps a turn out of the loss


class BadSample(Exception):
    """Says what is wrong with a sample. Whoever catches it adds the sample's name."""


def parsed(name: str, value: Any) -> Any:
    """A list or an object may come as JSON text, as it must in a CSV file."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadSample(f"its {name} is the text {value[:40]!r}, which is not JSON.") from None


def without_nulls(value: Any) -> Any:
    """Parquet gives each object all the keys that any has, and fills them with null."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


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
    named, content = rest.pop("role", None) or rest.pop("from", None), rest.pop("content", rest.pop("value", None))
    if named is None:
        raise BadSample(f"{where} has no role.")
    if not (role := _ROLES.get(named := str(named).strip().lower())):
        raise BadSample(f"{where} has the role {named[:40]!r}. Use system, user, assistant or tool.")
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if named == "function_call":
        calls, content = content, ""
    if calls and role != "assistant":
        raise BadSample(f"{where} has tool calls, and is not the assistant's.")
    if content is None and not calls:
        raise BadSample(f"{where} has no content.")
    message: Message = {"role": role, "content": _text(where, role, "" if content is None else content)}
    if calls and (calls := parsed("tool call", calls)):
        message["tool_calls"] = [_call(where, call) for call in (calls if isinstance(calls, list) else [calls])]
    for key in _SWITCHES:
        if (switch := rest.pop(key, 1)) not in (0, 1):
            raise BadSample(f"{where} has the {key} {switch!r}. Only 0 and 1 are supported.")
        message |= {} if switch else {"weight": 0}
    if odd := [key for key in REASONING_KEYS if not isinstance(rest.get(key, ""), str)]:
        raise BadSample(f"the {odd[0]} of {where} is not text.")
    return {**rest, **message}


def _text(where: str, role: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    is_parts = isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content)
    if is_parts and all(part["type"] == "text" and isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)
    if role == "tool" or (type(content) in (int, float) and content == content):
        return json.dumps(content, ensure_ascii=False)
    kind = next(part["type"] for part in content if part["type"] != "text" or not part.get("text")) if is_parts else ""
    raise BadSample(f"{where} has {f'a part of the type {kind}' if is_parts else str(content)[:40]}, and not text.")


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
