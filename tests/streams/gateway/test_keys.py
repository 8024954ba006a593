import pytest

from router.errors import TurnoutError
from streams.gateway.keys import KEY_VARIABLE, load_keys


def test_keys_of_the_file_and_the_variable_identify_their_tenants(tmp_path):
    path = tmp_path / "keys.toml"
    path.write_text('"sk.a" = "acme"\n')
    keys = load_keys(path, "::1", {KEY_VARIABLE: "b\n"})
    assert keys.find_tenant({"authorization": "bearer  sk.a"}) == "acme"
    assert keys.find_tenant({"authorization": "Bearer other", "x-api-key": "b"}) == "default"
    assert keys.find_tenant({"authorization": "Basic sk.a"}) is None
    assert keys.find_tenant({"authorization": "Bearer ", "x-api-key": " "}) is None


@pytest.mark.parametrize("environ", [{}, {KEY_VARIABLE: " "}])
def test_a_key_is_required(environ):
    with pytest.raises(TurnoutError, match=KEY_VARIABLE):
        load_keys(None, "127.0.0.1", environ)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("[secret]\n[secret]", "line 2"),
        ('secret.a = "acme"', "entry 1"),
        ('secret = ""', "entry 1"),
        ('acme = "sk-secret-0123456789abcdef"', "a key on the right side"),
        ('"secret key" = "acme"', "without spaces"),
        ('secret = "acme"', "at least 16 characters"),
        ('secret-0123456789abcdef = "acme"', "another tenant"),
    ],
)
def test_invalid_file_is_reported_without_its_keys(tmp_path, content, expected_message):
    path = tmp_path / "keys.toml"
    path.write_text(content)
    with pytest.raises(TurnoutError, match=expected_message) as caught:
        load_keys(path, "0.0.0.0", {KEY_VARIABLE: "secret-0123456789abcdef"})
    assert "secret" not in str(caught.value).replace(str(path), "")
