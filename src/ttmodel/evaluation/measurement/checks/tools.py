"""Checks of tool calls. They use several schemas, because a parser can handle one and always fail on another."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ttmodel.evaluation.measurement.checks.checker import (
    Checker,
    build_object_schema,
    quote_text,
    require,
    require_finished,
    require_valid_json,
    require_word,
    run_trials,
)
from ttmodel.evaluation.measurement.checks.long_context import generate_filler
from ttmodel.inference.concurrent import send_concurrently
from ttmodel.inference.replies import Reply

STRING_SCHEMA = {"type": "string"}
INTEGER_SCHEMA = {"type": "integer"}
SYSTEM_PROMPT = "You are an assistant with tools. Call the right tool whenever one fits the request."
CITIES = (
    *("Oslo", "Lima", "Cairo", "Perth", "Quito", "Dakar", "Hanoi", "Paris", "Tokyo", "Miami"),
    *("Dublin", "Madrid", "Berlin", "Sydney", "Vienna", "Lisbon", "Athens", "Nairobi", "Toronto", "Helsinki"),
)
SHARED_PREFIX_LINES = 400


@dataclass(frozen=True)
class Tool:
    """A tool definition, with a prompt that must make the model call it."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    prompt: str
    expected: tuple[str, ...]
    """The values that the arguments must contain."""

    @property
    def definition(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


WEATHER_TOOL = Tool(
    "get_weather",
    "Get a city's weather.",
    build_object_schema(city=STRING_SCHEMA),
    "What is the weather in Oslo?",
    ("Oslo",),
)
TOOLS = (
    WEATHER_TOOL,
    Tool(
        "record_temperature",
        "Store a temperature reading for a ZIP code.",
        build_object_schema(
            zip_code={"type": "string", "pattern": "^[0-9]{5}$"}, degrees=INTEGER_SCHEMA, unit={"enum": ["C", "F"]}
        ),
        "Record a temperature of 68 degrees Fahrenheit for the ZIP code 02139.",
        ("02139", "68", "F"),
    ),
    Tool(
        "place_order",
        "Order products from the shop.",
        build_object_schema(
            items={"type": "array", "items": build_object_schema(sku=STRING_SCHEMA, quantity=INTEGER_SCHEMA)}
        ),
        "Order 3 of the product with SKU KB-7 and 12 of SKU MS-9.",
        ("KB-7", "3", "MS-9", "12"),
    ),
    Tool("list_alarms", "List all alarms that are set.", build_object_schema(), "Which alarms do I have set?", ()),
)


def check_tool_schemas(checker: Checker) -> str:
    """Check that the model calls each tool with arguments that match its schema."""
    definitions = [tool.definition for tool in TOOLS]

    def run_trial(tool: Tool) -> None:
        reply = checker.send_chat(_build_messages(tool.prompt), tools=definitions)
        _require_tool_call(reply, tool, tool.expected)

    return run_trials("schemas called correctly", ((tool.name, partial(run_trial, tool)) for tool in TOOLS))


def check_tool_batch(checker: Checker) -> str:
    """Check that concurrent requests with a long shared prefix each get their own tool call."""
    line_count = min(SHARED_PREFIX_LINES, (checker.context_length or 4096) // 64)
    system = f"{SYSTEM_PROMPT}\n\nNotes:\n{generate_filler(line_count)}"
    requests = []
    for city in CITIES:
        messages = _build_messages(f"What is the weather in {city}?", system)
        requests.append(checker.build_chat_request(messages, tools=[WEATHER_TOOL.definition]))
    replies = send_concurrently(checker.client, requests, users=len(requests))
    trials = [
        (city, partial(_require_tool_call, reply, WEATHER_TOOL, (city,)))
        for city, reply in zip(CITIES, replies, strict=True)
    ]
    return run_trials("parallel calls correct", trials)


def check_tool_stream(checker: Checker) -> str:
    """Check that the deltas of a streamed tool call form a correct call."""
    reply = checker.send_chat(_build_messages(WEATHER_TOOL.prompt), tools=[WEATHER_TOOL.definition], stream=True)
    _require_tool_call(reply, WEATHER_TOOL, WEATHER_TOOL.expected)
    require(reply.done, "the stream did not end with [DONE]")
    return "the deltas add up to a correct call"


def check_tool_result(checker: Checker) -> str:
    """Check that the model uses the result of a tool call."""
    call = {
        "id": "call00001",
        "type": "function",
        "function": {"name": WEATHER_TOOL.name, "arguments": '{"city": "Oslo"}'},
    }
    messages = [
        *_build_messages("How many degrees Celsius is it in Oslo?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": '{"celsius": 27, "sky": "hazy"}'},
    ]
    reply = require_finished(checker.send_chat(messages, tools=[WEATHER_TOOL.definition]))
    require_word(reply.text, "27")
    return "the answer uses the tool's result"


def _build_messages(prompt: str, system: str = SYSTEM_PROMPT) -> list[dict[str, Any]]:
    return [{"role": "system", "content": system}, {"role": "user", "content": prompt}]


def _require_tool_call(reply: Reply, tool: Tool, expected: tuple[str, ...]) -> None:
    arguments = []
    for call in require_finished(reply, "tool_calls").tool_calls.values():
        require(call.name == tool.name, f"expected a call of {tool.name}, got {quote_text(call.name)}")
        require(call.id, "the call has no id")
        arguments.append(require_valid_json(call.arguments or "{}", tool.parameters))
    for value in expected:
        require_word(json.dumps(arguments), value)
