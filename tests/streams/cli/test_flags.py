import pytest
from typer.testing import CliRunner

from streams.cli.main import build_app


def capture_stderr(env):
    return CliRunner().invoke(build_app("policy"), ["policy", "show", "structural"], env=env).stderr


def test_misspelled_env_var_gets_a_suggestion_and_an_unrelated_one_does_not():
    stderr = capture_stderr({"TURNOUT_BROKERS": "a:1", "TURNOUT_SINCE": "1d", "TURNOUT_STORE": "store"})
    assert stderr == "note: TURNOUT_BROKERS is not a setting; did you mean TURNOUT_BROKER?\n"


@pytest.mark.parametrize(
    ("partial_name", "expected_name"),
    [
        ("RETENTION", "STORE_RETENTION"),
        ("PROMPT_RETENTION", "STORE_PROMPT_RETENTION"),
        ("SSL_CA", "SSL_CA_LOCATION"),
    ],
)
def test_partial_setting_name_gets_a_suggestion(partial_name, expected_name):
    assert capture_stderr({f"TURNOUT_{partial_name}": "1"}).endswith(f" TURNOUT_{expected_name}?\n")


def test_secrets_have_no_flag():
    assert CliRunner().invoke(build_app("worker"), ["worker", "--sasl-password", "x"]).exit_code == 2
