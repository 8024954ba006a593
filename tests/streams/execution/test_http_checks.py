import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer

from router.errors import TurnoutError
from streams.execution.executor import Executor
from streams.execution.http_checks import load_check_endpoints
from tests.support.execution import execute_run, get_tier_router, make_run
from tests.support.provider_calls import wait_for_condition
from tests.support.provider_simulator import Reply

TASK_SUCCESS = '[checks]\nhttp = ["tests"]\ntask_success = ["tests"]'


@pytest.fixture
def run_with_check(harness, tmp_path):
    """Return a function that executes a request while `handler` serves the check `tests`."""

    def run_request(handler, settings=TASK_SUCCESS, timeout_s=120, execute=execute_run):
        router = get_tier_router(settings)
        run = make_run(router, {"prompt": "Hi", "metadata": {"case": "3"}})

        async def serve_check():
            app = web.Application()
            app.router.add_route("*", "/{path}", handler)
            async with HttpServer(app) as server:
                path = tmp_path / "checks.toml"
                path.write_text(
                    f'[checks.tests]\nurl = "{server.make_url("/check")}"\n'
                    f'api_key_env = "CHECK_KEY"\ntimeout_s = {timeout_s}'
                )
                harness.check_endpoints = load_check_endpoints(path, {"CHECK_KEY": "check-key"})
                await asyncio.to_thread(harness.run_scenario, lambda executor: execute(executor, router, run))

        asyncio.run(serve_check())
        return run

    return run_request


def test_verdicts_escalate_and_become_quality(run_with_check, simulator):
    simulator.script(Reply(text="5"), Reply(text="4"))
    documents = []

    async def check_answer(request):
        assert request.headers["authorization"] == "Bearer check-key"
        documents.append(await request.json())
        return web.json_response({"passed": documents[-1]["text"] == "4"})

    run = run_with_check(check_answer)
    assert run.list_fields("model", "failed_check", "quality") == [("a/tiny", "tests", 0), ("a/mid", None, 1)]
    document = documents[0]
    assert [document[name] for name in ("check", "model", "api", "metadata")] == [
        "tests",
        "a/tiny",
        "chat",
        {"case": "3"},
    ]
    assert document["request"]["messages"] == [{"role": "user", "content": "Hi"}]
    assert document["response"]["choices"][0]["message"]["content"] == "5"


@pytest.mark.parametrize(
    ("settings", "expected_texts"), [(TASK_SUCCESS, ["", "4"]), ('[checks]\nhttp = ["tests"]', ["4"])]
)
def test_rejected_answer_is_sent_only_to_a_check_of_task_success(
    run_with_check, simulator, settings, expected_texts
):
    simulator.script(Reply(text=""), Reply(text="4"))
    texts = []

    async def check_answer(request):
        texts.append((await request.json())["text"])
        return web.json_response({"passed": bool(texts[-1])})

    run = run_with_check(check_answer, settings)
    assert texts == expected_texts
    assert run.list_fields("quality") == ([0, 1] if settings == TASK_SUCCESS else [None, None])


@pytest.mark.parametrize(
    "reply",
    [
        {"status": 500, "text": '{"passed": false}'},
        {"status": 307, "headers": {"location": "/other"}},
        {"text": "secret text"},
        {"text": '{"passed": "false"}'},
        {"text": '{"passed": null}'},
        {"text": '{"passed": false, "reason": "' + "a" * 100_000 + '"}'},
        None,
    ],
    ids=["error", "redirect", "text", "type", "null", "too-large", "timeout"],
)
def test_check_without_a_verdict_neither_escalates_nor_rates(run_with_check, reply, capsys):
    paths = []

    async def check_answer(request):
        paths.append(request.path)
        return web.Response(**reply) if reply else await asyncio.Event().wait()

    run = run_with_check(check_answer, timeout_s=120 if reply else 0.05)
    assert run.list_fields("failed_check", "quality", "error") == [(None, None, None)]
    assert "/other" not in paths
    assert "secret" not in "".join(capsys.readouterr())


def test_cancellation_during_a_check_reports_the_cost(run_with_check):
    requests = []

    async def check_answer(request):
        requests.append(request)
        await asyncio.Event().wait()

    async def cancel_check(executor, router, run):
        task = asyncio.create_task(execute_run(executor, router, run))
        await wait_for_condition(lambda: requests)
        task.cancel()
        await asyncio.wait([task])

    run = run_with_check(check_answer, execute=cancel_check)
    assert run.list_fields("error", "is_usage_estimated") == [("canceled", None)]
    assert run.cost_usd > 0


def test_unknown_check_is_an_error_at_start_and_no_verdict_later(harness):
    router = get_tier_router(TASK_SUCCESS)
    with pytest.raises(TurnoutError, match=r"expected \[checks.tests\] in the --providers file"):
        Executor(None).validate_policy(router.policy)
    assert harness.execute_request(router).list_fields("failed_check", "quality") == [(None, None)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('url = "http://user:secret@127.0.0.1/"', "checks.tests.url: expected an http"),
        ('url = "file:///secret"', "checks.tests.url: expected an http"),
        ('url = "http://127.0.0.1/"\napi_key_env = "sk-secret"', "checks.tests.api_key_env"),
        ('url = "http://127.0.0.1/"\napi_key_env = "UNSET"', "expected an ASCII key in UNSET"),
    ],
    ids=["credentials", "scheme", "key", "variable"],
)
def test_invalid_endpoint_is_rejected(tmp_path, table, message):
    path = tmp_path / "providers.toml"
    path.write_text(f"[checks.tests]\n{table}")
    with pytest.raises(TurnoutError, match=message) as error:
        load_check_endpoints(path, {})
    assert "secret" not in str(error.value)
