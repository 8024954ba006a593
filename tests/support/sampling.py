"""Runs the sampler and the judge without Kafka, against the provider simulator."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from router.events.attempt import AttemptOutcome
from router.events.codec import encode_json, parse_event, parse_outcome
from router.events.sample import Sample
from streams.execution.executor import Executor
from streams.judge.sampler import Sampler
from streams.judge.service import JudgeService
from streams.metrics import Metrics
from streams.policies.controls import Controls
from streams.providers.client import ProviderClient
from streams.state.spend import Purpose
from tests.support.execution import execute_run, make_run
from tests.support.policies import get_router
from tests.support.provider_simulator import Reply

PROVIDER_NAMES = ("openai", "anthropic", "gemini", "a", "b", "j")
# USD per million input and output tokens.
PRICES = {"a/tiny": (1, 2), "a/mid": (2, 6), "b/big": (3, 15), "b/top": (15, 75), "j/grader": (1, 4)}
JUDGE_TABLE = 'judge = { model = "j/grader", daily_usd = 10, rate = 1 }'
SHADOW_TABLE = "shadow = { daily_usd = 10, rate = 1 }"
# The image is in an earlier turn: in the latest, it would force the route.
IMAGE_MESSAGES = [
    {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,aW1hZ2U="}}],
    },
    {"role": "assistant", "content": "A cat."},
    {"role": "user", "content": "Which breed of cat is it?"},
]
_POLICY = """
format = 2
extends = "structural"
boundaries = [-1, -1, -1]
tiers = [
    { name = "simple", models = ["a/tiny"] },
    { name = "moderate", models = ["a/mid"] },
    { name = "complex", models = ["b/big"] },
    { name = "reasoning", models = ["b/top"] },
]
"""
_MODELS = """
[models]
"a/tiny" = { input_price = 1, output_price = 2, context_window = 4000, apis = ["chat"] }
"a/mid" = { input_price = 2, output_price = 6, context_window = 90000, capabilities = ["tools", "json"] }
"b/big" = { input_price = 3, output_price = 15, context_window = 900000, capabilities = ["tools", "vision"] }
"b/top" = { input_price = 15, output_price = 75, context_window = 900000, capabilities = ["tools", "vision"] }
"j/grader" = { input_price = 1, output_price = 4, context_window = 100000, capabilities = ["vision"] }
"j/small" = { input_price = 1, output_price = 4, context_window = 4000 }
"""
_ANSWER_BLOCK = re.compile(r'<(answer-\w+) label="(\w+)"[^>]*>\n(.*?)\n</\1>', re.DOTALL)


def build_policy(*lines):
    """Return a policy that serves every request with `b/top`."""
    return "\n".join([_POLICY, *lines, _MODELS])


def get_top_router(*lines):
    return get_router(build_policy(*lines))


def build_requests(count, prompt="Hi", **fields):
    return [{"id": index, "ts": "2026-01-01T00:00:00Z", "prompt": prompt, **fields} for index in range(count)]


def read_judged_answers(call):
    """Return the answers by label in a call to a judge, and none for any other call."""
    if "Grade each answer" not in call.prompt:
        return {}
    return {label: text for _, label, text in _ANSWER_BLOCK.findall(call.prompt)}


def reply_as_judge(call, grade_answer):
    """Return the reply of a judge that gives `grade_answer(text)`, or None if `call` is not a judge's."""
    grades = {label: grade_answer(text) for label, text in read_judged_answers(call).items()}
    return Reply(text=json.dumps({"grades": grades})) if grades else None


@dataclass
class MemoryPublisher:
    """The samples and outcomes topics."""

    max_sample_bytes: int = 2**20
    samples: list = field(default_factory=list)
    outcomes: list = field(default_factory=list)

    async def fetch_max_sample_bytes(self):
        return self.max_sample_bytes

    async def publish_sample(self, decision_id, value):
        assert len(value) <= self.max_sample_bytes
        self.samples.append(parse_event(Sample, value))

    async def publish_outcomes(self, outcomes):
        for outcome in outcomes:
            parse_outcome(encode_json(outcome))
            self.outcomes.append(parse_event(AttemptOutcome, encode_json(outcome)))


class MemoryState:
    """One process's view of the outcomes of `publisher`, which advances only when it catches up."""

    def __init__(self, publisher):
        self.disabled_models = set()
        self.reached_limit = None
        self._outcomes = publisher.outcomes
        self._offset = 0
        self._spend = {}
        self._graded_ids = set()

    async def wait_until_caught_up(self):
        await asyncio.sleep(0)
        for outcome in self._outcomes[self._offset :]:
            purpose = Purpose.JUDGE if "rater" in outcome else Purpose.SHADOW
            cost_usd = outcome.get("rating_cost_usd") or outcome.get("cost_usd") or 0
            self._spend[outcome["tenant"], purpose] = (
                self.get_daily_spend(outcome["tenant"], purpose) + cost_usd
            )
            if "rating_cost_usd" in outcome:
                self._graded_ids.add(outcome["decision_id"])
        self._offset = len(self._outcomes)

    def get_daily_spend(self, tenant, purpose=None):
        return self._spend.get((tenant, purpose), 0)

    def find_reached_limit(self, tenant, router=None):
        limits = router and router.policy.limits
        return "daily_usd" if limits and limits.daily_usd == 0 else self.reached_limit

    def is_disabled(self, model):
        return model in self.disabled_models

    def is_graded(self, decision_id):
        return decision_id in self._graded_ids

    def add_outcome(self, outcome):
        pass


class SamplingProcess:
    """An executor with a sampler, and a judge, as one worker has them."""

    def __init__(self, router, serving_client, client, publisher):
        self.router = router
        self.serving_client = serving_client
        self.controls = Controls()
        self.state = MemoryState(publisher)
        self.metrics = Metrics()
        self.sampler = Sampler(client, self.state, publisher, self.metrics, lambda _: self.controls)
        self.executor = Executor(serving_client, None, self.state.is_disabled, self.sampler)
        self.judge = JudgeService(client, self.state, publisher, self.metrics, lambda _: [self.router])

    async def serve_request(self, request, is_stream=False):
        run = make_run(self.router, request)
        await execute_run(self.executor, self.router, run, is_stream)
        return run

    async def sample_requests(self, requests, is_stream=False):
        """Serve `requests` concurrently, and wait for their samples."""
        runs = await asyncio.gather(*(self.serve_request(request, is_stream) for request in requests))
        await self.sampler.wait_until_idle()
        return runs

    async def grade_samples(self, samples):
        """Try each sample until it is finished, as the judge's stage does."""
        while samples:
            results = await asyncio.gather(*map(self.judge.grade_sample, samples))
            samples = [
                sample for sample, is_finished in zip(samples, results, strict=True) if not is_finished
            ]


@asynccontextmanager
async def open_process(router, providers, publisher):
    async with ProviderClient(providers) as serving_client, ProviderClient(providers) as client:
        process = SamplingProcess(router, serving_client, client, publisher)
        try:
            yield process
        finally:
            await process.sampler.aclose()
