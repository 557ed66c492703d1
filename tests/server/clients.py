"""Drives a server of the scripted model with five packages, each given only its address.

Usage: clients.py SERVER_URL API_KEY [TEST ...]

The model answers a full stop with ANSWER, and a question mark with a call. Under a constraint it has no preference, so
whatever is valid there is the constraint's work.
"""

import asyncio
import os
import sys
import unittest
from typing import Any, Literal

URL, KEY, *TESTS = sys.argv[1:]
for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith(("ANTHROPIC", "LANG"))]:
    del os.environ[name]
os.environ.update(OPENAI_BASE_URL=f"{URL}/v1", OPENAI_API_KEY=KEY, ANTHROPIC_BASE_URL=URL, ANTHROPIC_API_KEY=KEY)
# Or it would send a record of each run to OpenAI.
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

import agents  # noqa: E402
import anthropic  # noqa: E402
import openai  # noqa: E402
import pydantic  # noqa: E402
import pydantic_ai  # noqa: E402
from langchain_core.messages import HumanMessage  # noqa: E402
from langchain_core.tools import tool as langchain_tool  # noqa: E402
from langchain_openai import ChatOpenAI  # noqa: E402

MODEL = "scripted"
ANSWER = "Cold 🥶 in 東京 today."
CALLS: list[tuple[str, int]] = []


class Forecast(pydantic.BaseModel):
    sky: Literal["overcast"]
    is_cold: bool
    days: int


def weather(city: str, days: int) -> str:
    """Gives the weather in a city."""
    CALLS.append((city, days))
    return "Three degrees."


class Weather(pydantic.BaseModel):
    city: str
    days: int


SCHEMA = Weather.model_json_schema()


def user(content: Any) -> list[Any]:
    return [{"role": "user", "content": content}]


class Case(unittest.TestCase):
    def setUp(self) -> None:
        CALLS.clear()

    def assert_ran_the_tool(self, answer: str) -> None:
        self.assertEqual((answer, [(type(city), type(days)) for city, days in CALLS]), (ANSWER, [(str, int)]))


class OpenAiChat(Case):
    chat = openai.OpenAI().chat.completions

    def test_typed_object(self) -> None:
        reply = self.chat.parse(model=MODEL, messages=user("Weather."), response_format=Forecast)
        self.assertEqual(reply.choices[0].message.parsed.sky, "overcast")

    def test_forced_strict_tool(self) -> None:
        tools = [openai.pydantic_function_tool(Forecast)]
        with self.chat.stream(model=MODEL, messages=user("Weather."), tools=tools, tool_choice="required") as stream:
            call = stream.get_final_completion().choices[0].message.tool_calls[0]
        self.assertEqual(call.function.parsed_arguments.sky, "overcast")


class OpenAiResponses(Case):
    responses = openai.OpenAI().responses
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]

    def test_text(self) -> None:
        self.assertEqual(self.responses.create(model=MODEL, input="Weather.").output_text, ANSWER)

    def test_every_event_fits_the_clients_types(self) -> None:
        request = {"model": MODEL, "input": "Weather", "tools": self.tools}
        request["extra_body"] = {"chat_template_kwargs": {"enable_thinking": True}}
        event_type = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
        for event in self.responses.create(**request, stream=True):
            event_type.validate_python(event.to_dict())
        with self.responses.stream(**request) as stream:
            streamed = stream.get_final_response()
        raw = self.responses.with_raw_response.create(**request).text
        for reply in (streamed, openai.types.responses.Response.model_validate_json(raw, strict=True)):
            self.assertEqual([item.type for item in reply.output], ["reasoning", "message"] + ["function_call"] * 2)
            self.assertEqual((reply.output[0].content[0].text, reply.output_text), ("Ask the tool.", "Looking."))

    def test_typed_object(self) -> None:
        reply = self.responses.parse(model=MODEL, input="Weather.", text_format=Forecast)
        self.assertEqual(reply.output_parsed.sky, "overcast")

    def test_forced_tool_and_its_result(self) -> None:
        choice = {"type": "function", "name": "weather"}
        [call] = self.responses.create(model=MODEL, input="Weather.", tools=self.tools, tool_choice=choice).output
        output = weather(**dict(Weather.model_validate_json(call.arguments, strict=True)))
        history = [*user("Weather."), call, {"type": "function_call_output", "call_id": call.call_id, "output": output}]
        self.assert_ran_the_tool(self.responses.create(model=MODEL, input=history, tools=self.tools).output_text)


class Anthropic(Case):
    messages = anthropic.Anthropic().messages
    options = {"model": MODEL, "max_tokens": 1000}
    tools = [{"name": "weather", "input_schema": SCHEMA}]

    def test_text_and_its_count(self) -> None:
        reply = self.messages.create(**self.options, system="Be brief.", messages=user("Weather."))
        self.assertEqual((reply.content[0].text, reply.stop_reason), (ANSWER, "end_turn"))
        count = self.messages.count_tokens(model=MODEL, system="Be brief.", messages=user("Weather."))
        self.assertEqual(count.input_tokens, reply.usage.input_tokens + reply.usage.cache_read_input_tokens)

    def test_every_event_fits_the_clients_types(self) -> None:
        request = {**self.options, "messages": user("Weather"), "tools": self.tools, "thinking": {"type": "adaptive"}}
        event_type = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
        for event in self.messages.create(**request, stream=True):
            event_type.validate_python(event.to_dict())
        with self.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
        whole = anthropic.types.Message.model_validate(self.messages.create(**request).to_dict())
        for reply in (streamed, whole):
            thinking, text, first, second = reply.content
            self.assertEqual(
                (thinking.thinking, text.text, reply.stop_reason), ("Ask the tool.", "Looking.", "tool_use")
            )
            self.assertEqual([first.input, second.input], [{"city": "007 </tool_call>", "days": 2}, {"city": "Oslo"}])

    def test_typed_object(self) -> None:
        reply = self.messages.parse(**self.options, messages=user("Weather."), output_format=Forecast)
        self.assertEqual(reply.parsed_output.sky, "overcast")

    def test_forced_tool(self) -> None:
        choice = {"type": "tool", "name": "weather"}
        reply = self.messages.create(**self.options, messages=user("Weather."), tools=self.tools, tool_choice=choice)
        self.assertEqual(set(dict(Weather.model_validate(reply.content[0].input, strict=True))), {"city", "days"})

    def test_tool_loop(self) -> None:
        runner = anthropic.Anthropic().beta.messages.tool_runner(
            **self.options, messages=user("Weather?"), tools=[anthropic.beta_tool(weather)]
        )
        self.assert_ran_the_tool(runner.until_done().content[0].text)

    def test_errors(self) -> None:
        with self.assertRaises(anthropic.AuthenticationError):
            anthropic.Anthropic(api_key="wrong").messages.create(**self.options, messages=user("."))
        with self.assertRaisesRegex(anthropic.BadRequestError, "prompt is too long"):
            self.messages.create(**self.options, messages=user("x" * 5000))


class LangChain(Case):
    model = ChatOpenAI(model=MODEL)

    def test_text_and_stream(self) -> None:
        self.assertEqual(self.model.invoke("Weather.").content, ANSWER)
        self.assertEqual("".join(chunk.content for chunk in self.model.stream("Weather.")), ANSWER)

    def test_typed_object_and_forced_tool(self) -> None:
        for options in ({}, {"method": "function_calling"}):
            self.assertEqual(self.model.with_structured_output(Forecast, **options).invoke("Weather.").sky, "overcast")

    def test_tool_loop(self) -> None:
        tool = langchain_tool(weather)
        model, history = self.model.bind_tools([tool]), [HumanMessage("Weather?")]
        reply = model.invoke(history)
        self.assert_ran_the_tool(model.invoke([*history, reply, *map(tool.invoke, reply.tool_calls)]).content)


class PydanticAi(Case):
    models = (f"openai-chat:{MODEL}", f"openai-responses:{MODEL}", f"anthropic:{MODEL}")

    def test_text_and_stream(self) -> None:
        for model in self.models:
            self.assertEqual(pydantic_ai.Agent(model).run_sync("Weather.").output, ANSWER)
            self.assertEqual(pydantic_ai.Agent(model).run_stream_sync("Weather.").get_output(), ANSWER)

    def test_typed_object_by_a_forced_tool(self) -> None:
        for model in self.models:
            self.assertEqual(pydantic_ai.Agent(model, output_type=Forecast).run_sync("Weather.").output.sky, "overcast")

    def test_tool_loop(self) -> None:
        for model in self.models:
            CALLS.clear()
            self.assert_ran_the_tool(pydantic_ai.Agent(model, tools=[weather]).run_sync("Weather?").output)


class OpenAiAgents(Case):
    def run_agent(self, question: str, **options: Any) -> Any:
        return agents.Runner.run_sync(
            agents.Agent(name="a", instructions="Be brief.", **options), question
        ).final_output

    def test_text_and_stream(self) -> None:
        async def streamed() -> str:
            run = agents.Runner.run_streamed(agents.Agent(name="a"), "Weather.")
            events = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
            return "".join(event.delta for event in events if event.type == "response.output_text.delta")

        self.assertEqual(self.run_agent("Weather."), ANSWER)
        self.assertEqual(asyncio.get_event_loop().run_until_complete(streamed()), ANSWER)

    def test_typed_object(self) -> None:
        self.assertEqual(self.run_agent("Weather.", output_type=Forecast).sky, "overcast")

    def test_forced_tool(self) -> None:
        settings = agents.ModelSettings(tool_choice="weather")
        self.assert_ran_the_tool(
            self.run_agent("Weather.", tools=[agents.function_tool(weather)], model_settings=settings)
        )

    def test_tool_loop(self) -> None:
        self.assert_ran_the_tool(self.run_agent("Weather?", tools=[agents.function_tool(weather)]))


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *TESTS], warnings="ignore")
