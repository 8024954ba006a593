import pytest

from streams.providers.config import BadProviders, load_providers
from streams.providers.requests import build_headers, build_url

SECRET = "sk-proj-SecretValue123"
ACME_TABLE = '[providers.acme]\nbase_url = "http://127.0.0.1:8000/v1/"\n'


@pytest.fixture
def load_text(tmp_path):
    def load(text, **environ):
        path = tmp_path / "providers.toml"
        path.write_text(text)
        return load_providers(path, environ)

    return load


@pytest.mark.parametrize(
    ("model", "api", "url", "key_header"),
    [
        ("openai/m", "responses", "https://api.openai.com/v1/responses", "authorization"),
        ("anthropic/m", "messages", "https://api.anthropic.com/v1/messages", "authorization"),
        (
            "gemini/m",
            "gemini",
            "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent",
            "x-goog-api-key",
        ),
    ],
)
def test_built_in_providers(model, api, url, key_header):
    provider = load_providers(None, {f"{model[:-2].upper()}_API_KEY": f"{SECRET}\n"}).find_provider(model)
    assert str(build_url(provider.settings.base_url, api, provider.get_model_id(model), False)) == url
    assert [name for name, value in build_headers(provider, api).items() if SECRET in value] == [key_header]


def test_custom_provider_serves_chat_without_a_key(load_text):
    providers = load_text(ACME_TABLE + '[checks.tests]\nurl = "http://127.0.0.1:1"', OPENAI_API_KEY=SECRET)
    providers.check_models(["acme/org/small"])
    provider = providers.find_provider("acme/org/small")
    assert (provider.apis, provider.get_model_id("acme/org/small")) == (("chat",), "org/small")
    assert "authorization" not in build_headers(provider, "chat")


def test_table_of_a_built_in_provider_overrides_only_its_keys(load_text):
    provider = load_text("[providers.openai]\nmax_concurrency = 3").find_provider("openai/m")
    assert (provider.max_concurrency, provider.apis) == (3, ("chat", "responses"))


def test_wildcard_takes_every_model_without_a_table(load_text):
    providers = load_text(ACME_TABLE + '[providers."*"]\nbase_url = "http://127.0.0.1:4000/v1"')
    models = ["acme/m", "openai/m", "acme", "other/m"]
    assert [providers.find_provider(model).name for model in models] == ["acme", "*", "*", "*"]


def test_one_error_lists_each_missing_key_and_unknown_provider():
    providers = load_providers(None, {"GEMINI_API_KEY": SECRET, "ANTHROPIC_API_KEY": f"{SECRET}\nx: y"})
    with pytest.raises(BadProviders) as raised:
        providers.check_models(["openai/a", "openai/b", "gemini/a", "anthropic/a", "acme/a", "bare"])
    message = str(raised.value)
    assert message.count("OPENAI_API_KEY") == message.count("ANTHROPIC_API_KEY") == 1
    assert "[providers.acme]" in message and "cannot call bare" in message
    assert "GEMINI_API_KEY" not in message and SECRET not in message


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (ACME_TABLE + f'api_key = "{SECRET}"', "did you mean `api_key_env`"),
        (ACME_TABLE + f'api_key_env = "{SECRET}"', "not the key itself"),
        (ACME_TABLE + f"api_key_env = {SECRET}", "not valid TOML"),
        (ACME_TABLE + f'headers = {{ key = "{SECRET}\\n" }}', "printable ASCII"),
        (ACME_TABLE + 'apis = ["completions"]', "providers.acme.apis"),
        (ACME_TABLE + "max_concurrency = 0", "providers.acme.max_concurrency"),
        (f'[providers.acme]\nbase_url = "http://user:{SECRET}@127.0.0.1/v1"', "without credentials"),
        (f'[providers.acme]\nbase_url = "http://127.0.0.1/v1?key={SECRET}"', "without credentials"),
        (f'[providers.acme]\nbase_url = "http://127.0.0.1:{SECRET}"', "expected an http://"),
        ("[providers.acme]", "providers.acme.base_url"),
        ("[provider.acme]", "did you mean `providers`"),
        ("providers = 1", "providers"),
        (" \n", "the file is empty"),
    ],
)
def test_invalid_file_is_an_error_without_secrets(load_text, text, expected_message):
    with pytest.raises(BadProviders) as raised:
        load_text(text)
    assert expected_message in str(raised.value)
    assert SECRET not in str(raised.value)


def test_missing_file_is_an_error(tmp_path):
    with pytest.raises(BadProviders, match="No such file"):
        load_providers(tmp_path / "missing.toml")


def test_keys_are_in_no_repr(load_text):
    providers = load_text(ACME_TABLE + f'api_key_env = "KEY"\nheaders = {{ key = "{SECRET}" }}', KEY=SECRET)
    assert SECRET not in repr([vars(providers), vars(providers.find_provider("acme/m"))])


def test_http_proxy_is_not_used_for_loopback_or_excluded_hosts(load_text, monkeypatch):
    for scheme in ("http", "https"):
        monkeypatch.setenv(f"{scheme}_proxy", "http://127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", "anthropic.com")
    providers = load_text(ACME_TABLE)
    urls = [providers.by_name[name].find_proxy_url() for name in ("openai", "anthropic", "acme")]
    assert urls == ["http://127.0.0.1:3128", None, None]
