import os
import stat

import pytest

from router import BadPolicy, Router
from router.policy.loading import list_preset_names, load_policy, parse_policy, revise, save_policy

STRUCTURAL = 'extends = "structural"\n'
RULE = 'extends = "council"\n[[council.memory.rules]]\naction = "deliberate"\nconfidence = 0.9\ncondition = '


@pytest.fixture
def write_file(tmp_path):
    def write_file(text, name="custom.toml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write_file


def test_extends_merges_tables_and_replaces_lists(write_file):
    write_file(STRUCTURAL + "[signals.legal]\nkeywords = { en = ['lawsuit'] }\nweight = 0.5", "base.toml")
    child = 'extends = "base.toml"\nboundaries = [0, 0.1, 0.9]\n[signals.legal.keywords]\nde = ["Klage"]'
    router = Router(write_file(child))
    assert router.policy.version.startswith("custom@")
    assert router.route("A lawsuit")["score"] == router.route("Eine Klage")["score"] == 0.4
    assert router.route("A lawsuit")["tier"] == "complex"


@pytest.mark.parametrize("preset", list_preset_names())
@pytest.mark.parametrize("suffix", [".toml", ".json", ".JSON"])
def test_version_survives_serialization_round_trip(preset, suffix, tmp_path):
    policy = load_policy(preset)
    save_policy(policy, tmp_path / f"saved{suffix}")
    assert parse_policy(policy.to_json()).version == policy.version
    assert load_policy(tmp_path / f"saved{suffix}").version == policy.version


def test_save_follows_symlink_writes_to_pipe_and_reports_missing_directory(write_file, tmp_path):
    policy = load_policy("structural")
    link = tmp_path / "link.toml"
    pipe = tmp_path / "pipe.json"
    link.symlink_to(target := write_file(""))
    save_policy(policy, link)
    assert link.is_symlink() and load_policy(target) == policy
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save_policy(policy, pipe)
        assert reader.read() == policy.to_json()
    with pytest.raises(FileNotFoundError, match=r"absent/new\.toml"):
        save_policy(policy, tmp_path / "absent" / "new.toml")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_save_keeps_the_permissions_of_an_existing_file(write_file, mode):
    path = write_file("")
    path.chmod(mode)
    save_policy(load_policy("structural"), path)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_version_depends_on_content_but_not_formatting(write_file):
    policy = load_policy(write_file(STRUCTURAL + "exploration = 0.1"))
    assert (
        load_policy(write_file(b'\xef\xbb\xbf# Comment\r\nexploration=0.10\r\n\r\nextends="structural"'))
        == policy
    )
    assert revise(policy, exploration=0.2).version != policy.version


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (STRUCTURAL + "boundries = [0]", "unknown key `boundries`; did you mean `boundaries`?"),
        (STRUCTURAL + "[signals.code_block]\nwieght = 1", "signals.code_block: unknown key `wieght`"),
        (STRUCTURAL + "[signals.code_blok]\nweight = 1", "signals.code_blok: expected `feature`"),
        (STRUCTURAL + "boundaries = [0]", "boundaries: expected 3 for 4 tiers, got 1"),
        (STRUCTURAL + "boundaries = [0.3, 0.2, 0.1]", "[0.3, 0.2, 0.1]"),
        (STRUCTURAL + "boundaries = [0, 0.1, nan]", "finite"),
        (STRUCTURAL + "exploration = 5", "exploration"),
        (STRUCTURAL + 'max_tier = "moderat"', "did you mean `moderate`?"),
        (STRUCTURAL + 'boundaries = []\n[[tiers]]\nname = "a"\nmodels = ["x/y"]', '[models."x/y"]'),
        (STRUCTURAL + "[signals.a]\nkeywords = ['a']", "signals.a: expected `weight`"),
        (STRUCTURAL + "[signals.a]\nkeywords = 'a'\nweight = 1", "list of strings"),
        (STRUCTURAL + "[signals.a]\nkeywords = ['*']\nweight = 1", "`*`"),
        (STRUCTURAL + "[signals.a]\npatterns = ['(a)\\1']\nweight = 1", "pattern `(a)\\1`"),
        (STRUCTURAL + "[signals.a]\nfeature = 'token'\nweight = 1", "did you mean `tokens`?"),
        (STRUCTURAL + "[reading]\nwrappers = ['a(?=b)']", "pattern `a(?=b)`"),
        (STRUCTURAL + "[reading.follow_ups]\ncues = ['a*b']", "`a*b`"),
        (STRUCTURAL + "format = 3", "format 3"),
        (STRUCTURAL + f"[signals.a]\nweight = 1\nkeywords = ['{'a' * 1_000_000}']", "1000000 bytes"),
        (RULE + '''"__import__('os').system('true')"''', "got `__import__"),
        (RULE + '''"category == 'other' or 'a' in keywords"''', "got `category == 'other' or"),
        (RULE + '''"category == 'other' and"''', "got `category == 'other' and`"),
        (RULE + '''"category == 'factual'"''', "rule `category == 'factual'`: unknown category"),
        ('extends = "custom.toml"', "cycle"),
        ('extends = "defualt"', "`defualt`"),
        ("boundaries = [", "custom.toml: not valid TOML"),
        ("", "the file is empty"),
        ("format = 2", "[[tiers]]"),
        (STRUCTURAL.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_invalid_policy_error_names_key_or_value(write_file, text, expected_message):
    with pytest.raises(BadPolicy) as error:
        Router(write_file(text))
    assert expected_message in str(error.value)


def test_extends_depth_is_limited_to_16(write_file):
    paths = [write_file('extends = "structural"', "level1.toml")]
    paths += [
        write_file(f'extends = "level{depth - 1}.toml"', f"level{depth}.toml") for depth in range(2, 18)
    ]
    assert load_policy(paths[-2]).name == "level16"
    with pytest.raises(BadPolicy, match="depth 17"):
        load_policy(paths[-1])
