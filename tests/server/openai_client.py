"""Drives a server of the scripted model with OpenAI's own client. Usage: openai_client.py BASE_URL API_KEY"""

import sys
import unittest
from typing import Any

try:
    import openai
    from openai.lib.streaming.chat import ChatCompletionStreamState
    from openai.types import Completion
    from openai.types.chat import ChatCompletion, ChatCompletionChunk
except ImportError:
    sys.exit(f"{sys.executable} lacks the `openai` package: install it, or set REDRAFT_TEST_PYTHON to one that has it")

URL, KEY = sys.argv[1:]
CLIENT = openai.OpenAI(base_url=URL, api_key=KEY, max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False))
ANSWER = "Cold 🥶 in 東京 today."
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
THINK = {"chat_template_kwargs": {"enable_thinking": True}}


def ask(content: Any, **options: Any) -> dict[str, Any]:
    return {"model": "scripted", "messages": [{"role": "user", "content": content}], **options}


def both_ways(request: dict[str, Any]) -> list[Any]:
    """The whole reply, and the one that the client assembles from the stream."""
    state = ChatCompletionStreamState()
    for chunk in CLIENT.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return [CLIENT.chat.completions.create(**request), state.get_final_completion()]


def calls(message: Any) -> list[tuple[str, str]]:
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


class OpenAiClient(unittest.TestCase):
    def test_models(self) -> None:
        self.assertEqual([model.id for model in CLIENT.models.list()], ["scripted"])
        self.assertEqual(CLIENT.models.retrieve("scripted").id, "scripted")

    def test_chat(self) -> None:
        for reply in both_ways(ask([{"type": "text", "text": "Wea"}, {"type": "text", "text": "ther."}])):
            self.assertEqual((reply.choices[0].message.content, reply.choices[0].finish_reason), (ANSWER, "stop"))
            self.assertEqual(reply.usage.prompt_tokens, 8)
            self.assertEqual(reply.usage.total_tokens, 8 + reply.usage.completion_tokens)

    def test_responses_fit_the_clients_types(self) -> None:
        request = ask("Weather", tools=TOOLS, extra_body=THINK, logprobs=True, top_logprobs=2)
        raw = CLIENT.chat.completions.with_raw_response.create(**request)
        reply = ChatCompletion.model_validate_json(raw.text, strict=True)
        self.assertIn("refusal", reply.choices[0].message.model_fields_set)
        for chunk in CLIENT.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
            ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
        completion = CLIENT.completions.with_raw_response.create(model="scripted", prompt="Weather.", logprobs=1)
        Completion.model_validate_json(completion.text, strict=True)

    def test_completions(self) -> None:
        self.assertEqual(CLIENT.completions.create(model="scripted", prompt="Weather.").choices[0].text, ANSWER)
        stream = CLIENT.completions.create(model="scripted", prompt=[ord(".")], stop=" today", stream=True)
        self.assertEqual("".join(chunk.choices[0].text for chunk in stream), "Cold 🥶 in 東京")

    def test_reasoning_then_two_calls_then_the_answer(self) -> None:
        request = ask("Weather", tools=TOOLS, extra_body=THINK)
        for reply in both_ways(request):
            message = reply.choices[0].message
            self.assertEqual((message.reasoning_content, message.content), ("Ask the tool.", "Looking."))
            expected = [("weather", '{"city":"007 </tool_call>","days":2}'), ("weather", '{"city":"Oslo"}')]
            self.assertEqual((calls(message), reply.choices[0].finish_reason), (expected, "tool_calls"))
            self.assertEqual(len({call.id for call in message.tool_calls}), 2)
            results = [{"role": "tool", "tool_call_id": call.id, "content": "3."} for call in message.tool_calls]
            history = [*request["messages"], message, *results]
            answer = CLIENT.chat.completions.create(**ask("", tools=TOOLS, messages=history))
            self.assertEqual(answer.choices[0].message.content, ANSWER)

    def test_a_call_in_json(self) -> None:
        for reply in both_ways(ask("Weather?", tools=TOOLS, tool_choice="auto")):
            self.assertEqual(calls(reply.choices[0].message), [("weather", '{"city":"Oslo","days":2}')])
            self.assertFalse(reply.choices[0].message.content)

    def test_tool_choice_none(self) -> None:
        for reply in both_ways(ask("Weather?", tools=TOOLS, tool_choice="none")):
            self.assertFalse(reply.choices[0].message.tool_calls)
            self.assertEqual(reply.choices[0].finish_reason, "stop")

    def test_errors(self) -> None:
        with self.assertRaises(openai.BadRequestError) as forced:
            CLIENT.chat.completions.create(**ask("Weather?", tool_choice="required"))
        self.assertEqual(forced.exception.param, "tool_choice")
        for stream in (False, True):
            with self.assertRaises(openai.BadRequestError) as overflow:
                CLIENT.chat.completions.create(**ask("x" * 5000, stream=stream))
            self.assertEqual(overflow.exception.code, "context_length_exceeded")
        with self.assertRaises(openai.AuthenticationError):
            CLIENT.with_options(api_key="wrong").models.list()
        with self.assertRaises(openai.NotFoundError):
            CLIENT.models.retrieve("another")


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1], warnings="ignore")
