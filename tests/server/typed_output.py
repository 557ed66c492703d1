"""Has pydantic-ai get typed output from a model whose template has no tools, on each of the three routes.

Usage: typed_output.py SERVER_URL API_KEY
"""

import os
import sys
import unittest

URL, KEY = sys.argv[1:]
for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("ANTHROPIC")]:
    del os.environ[name]
os.environ.update(OPENAI_BASE_URL=f"{URL}/v1", OPENAI_API_KEY=KEY, ANTHROPIC_BASE_URL=URL, ANTHROPIC_API_KEY=KEY)

import pydantic  # noqa: E402
import pydantic_ai  # noqa: E402


class Person(pydantic.BaseModel):
    name: str
    age: int
    city: str


class TypedOutput(unittest.TestCase):
    def test_each_route(self) -> None:
        for model in ("openai-chat:local", "openai-responses:local", "anthropic:local"):
            agent = pydantic_ai.Agent(model, output_type=Person)
            run = agent.run_sync("Nora is 34 years old and lives in Lima.")
            self.assertEqual(run.output, Person(name="Nora", age=34, city="Lima"), model)
            self.assertEqual(len(run.response.tool_calls), 1, model)


unittest.main(argv=sys.argv[:1], warnings="ignore")
