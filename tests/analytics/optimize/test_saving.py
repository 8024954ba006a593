import json
import tomllib

import pytest

from analytics.optimize.saving import save_tuned_policy
from router.policy.loading import load_policy, revise, save_policy

BOUNDARIES = [0.05, 0.15, 0.25]
SOURCE_TEXT = '# Header.\nname = "ours"\nextends = "structural"\nboundaries = [0.0, 0.1, 0.2]  # comment\n'
EDITED_TEXT = SOURCE_TEXT.replace("[0.0, 0.1, 0.2]", str(BOUNDARIES))


@pytest.fixture
def source_path(tmp_path):
    path = tmp_path / "source.toml"
    path.write_text(SOURCE_TEXT)
    return path


def save_new_boundaries(source, output_path):
    """Save `source` with `BOUNDARIES`, check that the output loads as that policy, and return its text."""
    policy = revise(load_policy(source), boundaries=BOUNDARIES)
    save_tuned_policy(policy, str(source), output_path)
    assert load_policy(output_path) == policy
    return output_path.read_text()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("boundaries", "[0.0, 0.1, 0.2]"),
        ("  boundaries", "[0.0, 0.1, 0.2]"),
        ('"boundaries"', "[0.0, 0.1, 0.2]"),
        ("boundaries", "[\n  0.0,  # in [0, 1]\n  0.1,\n  0.2,\n]"),
    ],
    ids=["plain", "indented key", "quoted key", "bracket in a comment"],
)
def test_only_the_boundaries_value_is_replaced(source_path, tmp_path, key, value):
    template = f'# Header.\nname = "ours"\nextends = "structural"\n{key} = VALUE  # comment\n'
    source_path.write_text(template.replace("VALUE", value))
    output_text = save_new_boundaries(source_path, tmp_path / "new.toml")
    assert output_text == template.replace("VALUE", str(BOUNDARIES))


def test_missing_name_and_boundaries_are_prepended(source_path, tmp_path):
    source_text = (
        'extends = "structural"\n\n# Table comment.\n[signals.extra]\nkeywords = ["x"]\nweight = 0.1\n'
    )
    source_path.write_text(source_text)
    output_text = save_new_boundaries(source_path, tmp_path / "new.toml")
    assert output_text == f'name = "source"\nboundaries = {BOUNDARIES}\n{source_text}'


def test_a_preset_is_extended(tmp_path):
    output_text = save_new_boundaries("structural", tmp_path / "new.toml")
    expected = {"name": "structural", "boundaries": BOUNDARIES, "extends": "structural"}
    assert tomllib.loads(output_text) == expected


def test_a_source_that_extends_a_file_is_saved_without_extends(source_path, tmp_path):
    child_path = tmp_path / "child.toml"
    child_path.write_text(f'extends = "{source_path.name}"\n')
    assert "extends" not in tomllib.loads(save_new_boundaries(child_path, tmp_path / "new.toml"))


def test_a_json_source_is_saved_as_toml(tmp_path):
    source_path = tmp_path / "source.json"
    save_policy(load_policy("structural"), source_path)
    assert tomllib.loads(save_new_boundaries(source_path, tmp_path / "new.toml"))["boundaries"] == BOUNDARIES


@pytest.mark.parametrize("file_name", ["new.json", "new.JSON"])
def test_a_json_suffix_in_any_case_gets_json(source_path, tmp_path, file_name):
    assert json.loads(save_new_boundaries(source_path, tmp_path / file_name))["boundaries"] == BOUNDARIES


def test_a_symlink_is_preserved_and_its_target_is_updated(source_path, tmp_path):
    symlink_path = tmp_path / "current.toml"
    symlink_path.symlink_to(source_path)
    save_new_boundaries(symlink_path, symlink_path)
    assert symlink_path.is_symlink()
    assert source_path.read_text() == EDITED_TEXT


def test_tuned_tables_are_written_and_comments_are_kept(source_path, tmp_path):
    tables = {"exploration_weights": {"a/b": 0.5}, "workloads": {"chat bot": {"boundaries": BOUNDARIES}}}
    policy = revise(load_policy(source_path), **tables)
    save_tuned_policy(policy, str(source_path), tmp_path / "new.toml")
    assert load_policy(tmp_path / "new.toml").version == policy.version
    assert (tmp_path / "new.toml").read_text().startswith(SOURCE_TEXT)
