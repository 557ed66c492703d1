"""Has a model that was trained for tools call one unforced and use its result, through both vendors' packages.

Usage: tool_loop.py SERVER_URL API_KEY
"""

import json
import os
import sys
import unittest
from typing import Any

for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("ANTHROPIC")]:
    del os.environ[name]

import anthropic  # noqa: E402
import openai  # noqa: E402

URL, KEY = sys.argv[1:]
QUESTION = "What is the temperature in Oslo right now?"
RESULT = '{"city": "Oslo", "celsius": 17}'
TOOL = {"name": "get_temperature", "description": "Gives the current temperature in a city."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OPTIONS: Any = {"model": "local", "extra_body": {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}}


class ToolLoop(unittest.TestCase):
    def test_chat_completions(self) -> None:
        client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY).chat.completions
        tools: Any = [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}]
        messages: Any = [{"role": "user", "content": QUESTION}]
        turn = client.create(messages=messages, tools=tools, max_tokens=200, **OPTIONS).choices[0].message
        [call] = turn.tool_calls or self.fail(turn)
        self.assertEqual((call.function.name, json.loads(call.function.arguments)), (TOOL["name"], {"city": "Oslo"}))
        messages += [turn, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
        answer = client.create(messages=messages, tools=tools, max_tokens=200, **OPTIONS).choices[0].message
        self.assertIn("17", answer.content)

    def test_responses(self) -> None:
        client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY).responses
        tools: Any = [{"type": "function", **TOOL, "parameters": SCHEMA}]
        items: Any = [{"role": "user", "content": QUESTION}]
        output = client.create(input=items, tools=tools, max_output_tokens=200, **OPTIONS).output
        call = output[-1]
        self.assertEqual((call.name, json.loads(call.arguments)), (TOOL["name"], {"city": "Oslo"}))
        items += [*output, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
        self.assertIn("17", client.create(input=items, tools=tools, max_output_tokens=200, **OPTIONS).output_text)

    def test_messages(self) -> None:
        client = anthropic.Anthropic(base_url=URL, api_key=KEY).messages
        tools: Any = [{**TOOL, "input_schema": SCHEMA}]
        messages: Any = [{"role": "user", "content": QUESTION}]
        with client.stream(messages=messages, tools=tools, max_tokens=200, **OPTIONS) as stream:
            turn: Any = stream.get_final_message()
        call = turn.content[-1]
        self.assertEqual((turn.stop_reason, call.name, call.input), ("tool_use", TOOL["name"], {"city": "Oslo"}))
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        messages += [{"role": "assistant", "content": turn.content}, {"role": "user", "content": [result]}]
        self.assertIn("17", client.create(messages=messages, tools=tools, max_tokens=200, **OPTIONS).content[0].text)


unittest.main(argv=sys.argv[:1])
