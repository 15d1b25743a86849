"""Gives a row's tools the form in which the chat template shows them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trainer.interfaces.data_inputs import BadSample
from trainer.text.chat.messages import Message
from trainer.text.chat.template import ANOTHER, ChatTemplate


def with_shown_tools(template: ChatTemplate, messages: list[Message], options: dict[str, Any]) -> dict[str, Any]:
    """Try the tools as they are given, then under `function`, and then bare. Refuse if the template shows none."""
    tools = options.get("tools")
    if not tools:
        return options
    bare = [_bare(tool) for tool in tools]
    forms = (tools, [{"type": "function", "function": tool} for tool in bare], bare)
    for with_parameters in (True, False):  # a few templates have no place for parameters in any form
        for form in forms:
            markers: list[str] = []
            marked = [_marked(tool, markers, with_parameters) for tool in form]
            with suppress(BadSample):
                text = template.render(messages, {**options, "tools": marked})
                if markers and all(marker in text for marker in markers):
                    return {**options, "tools": form}
                if not markers and text != template.render(messages, {**options, "tools": None}):
                    return {**options, "tools": form}
    template.render(messages, options)  # a template that refuses the row says why
    raise BadSample(f"the chat template drops its tools, or a part of them. {ANOTHER}")


def _bare(tool: Mapping[str, Any]) -> dict[str, Any]:
    schema = tool["function"] if isinstance(tool.get("function"), Mapping) else tool
    return {"parameters" if key == "input_schema" else key: value for key, value in schema.items() if key != "type"}


def _marked(tool: Mapping[str, Any], markers: list[str], with_parameters: bool) -> dict[str, Any]:
    """Return a copy whose name, description and parameters each have a marker, which is added to `markers`."""

    def marker() -> str:
        markers.append(f"qzqz{len(markers)}zqzq")
        return markers[-1]

    if isinstance(tool.get("function"), Mapping):
        return {**tool, "function": _marked(tool["function"], markers, with_parameters)}
    marked = dict(tool)
    for key in ("name", "description"):
        if tool.get(key) and isinstance(tool[key], str):
            marked[key] = tool[key] + marker()
    for key in ("parameters", "input_schema") if with_parameters else ():
        schema: Any = tool.get(key)
        if isinstance(schema, Mapping) and schema.get("properties") and isinstance(schema["properties"], Mapping):
            trial = {marker(): {"type": "string", "description": "x"}}
            marked[key] = {**schema, "properties": {**schema["properties"], **trial}}
    return marked
