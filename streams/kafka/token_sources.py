"""Sources of SASL OAUTHBEARER tokens: an OIDC token endpoint, a file, and AWS IAM. Each call blocks."""

import base64
import ssl
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote_plus, urlencode
lazy from http.client import HTTPException
lazy from urllib.error import HTTPError
lazy from urllib.request import Request, urlopen

from aiokafka.errors import KafkaError
from pydantic import BaseModel, Field, SecretStr, ValidationError

from streams.settings import Settings

_HTTP_TIMEOUT_S = 4.0
_MAX_RESPONSE_BYTES = 1024 * 1024
# For a token of unknown lifetime, and for a signature, which is void once its AWS credentials expire.
_SHORT_LIFETIME_S = 60.0
# RFC 6749, section 5.2. Any other text of a response is not reported: it may repeat the client secret.
_OAUTH_ERROR_CODES = (
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "invalid_scope",
    "unauthorized_client",
    "unsupported_grant_type",
)


class TokenError(KafkaError):  # type: ignore[misc]
    """No usable token. It is a `KafkaError`, so aiokafka treats it as a failed connection and retries."""

    def __init__(self, message: str, *, retriable: bool = False) -> None:
        super().__init__(message)
        self.retriable = retriable

    def __str__(self) -> str:
        return str(self.args[0])


class Token(NamedTuple):
    value: SecretStr
    lifetime_s: float


class _TokenResponse(BaseModel):
    access_token: SecretStr
    expires_in: float = Field(_SHORT_LIFETIME_S, ge=0, allow_inf_nan=False)


def fetch_token(settings: Settings) -> Token:
    """Return a new token from the source that `settings` configures, or raise `TokenError`."""
    if settings.sasl_mechanism == "AWS_MSK_IAM":
        return _sign_msk_token(settings.sasl_aws_region)
    if not (path := settings.sasl_oauthbearer_token_file):
        return _request_oidc_token(settings)
    source = f"TURNOUT_SASL_OAUTHBEARER_TOKEN_FILE={path}"
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise TokenError(f"cannot read {source}: {error.strerror}", retriable=True) from None
    return _build_token(text, 0, source)  # never cached: another process replaces the file


def _build_token(text: str, lifetime_s: float, source: str) -> Token:
    value = text.strip()
    if not (value and value.isascii() and value.isprintable()) or " " in value:
        raise TokenError(f"{source}: expected one bearer token, got {len(value)} characters that are not one")
    return Token(SecretStr(value), lifetime_s)


def _request_oidc_token(settings: Settings) -> Token:
    """Run the client credentials grant (RFC 6749, section 4.4)."""
    url = settings.sasl_oauthbearer_token_endpoint_url
    assert url
    source = f"the token endpoint at {url.host}:{url.port}"
    try:
        request = _build_token_request(str(url), settings)
        with urlopen(request, timeout=_HTTP_TIMEOUT_S, context=_create_ssl_context(settings)) as response:
            body = _TokenResponse.model_validate_json(response.read(_MAX_RESPONSE_BYTES))
    except HTTPError as error:
        raise _convert_http_error(error, source) from None
    except (OSError, HTTPException) as error:
        cause = getattr(error, "reason", error)
        description = str(cause) if isinstance(cause, OSError) else type(error).__name__
        is_retriable = not isinstance(cause, ssl.SSLError)
        raise TokenError(f"cannot reach {source}: {description}", retriable=is_retriable) from None
    except ValidationError:
        raise TokenError(f"{source}: expected JSON with `access_token`, got another response") from None
    return _build_token(body.access_token.get_secret_value(), body.expires_in, source)


def _build_token_request(url: str, settings: Settings) -> Request:
    assert settings.sasl_oauthbearer_client_id
    assert settings.sasl_oauthbearer_client_secret
    form = {"grant_type": "client_credentials"}
    if settings.sasl_oauthbearer_scope:
        form["scope"] = settings.sasl_oauthbearer_scope
    client_id = quote_plus(settings.sasl_oauthbearer_client_id)
    client_secret = quote_plus(settings.sasl_oauthbearer_client_secret.get_secret_value())
    credentials = base64.b64encode(f"{client_id}:{client_secret}".encode()).decode()
    request = Request(url, urlencode(form).encode(), {"Accept": "application/json"})
    request.add_unredirected_header("Authorization", f"Basic {credentials}")
    return request


def _create_ssl_context(settings: Settings) -> ssl.SSLContext:
    """Trust the broker's CAs as well as the system's: an identity provider may use either."""
    context = ssl.create_default_context()
    if settings.ssl_ca_location:
        context.load_verify_locations(settings.ssl_ca_location)
    return context


def _convert_http_error(error: HTTPError, source: str) -> TokenError:
    message = f"{source} returned HTTP {error.code}"
    with error:
        if error.code >= HTTPStatus.INTERNAL_SERVER_ERROR or error.code == HTTPStatus.TOO_MANY_REQUESTS:
            return TokenError(message, retriable=True)
        try:
            body = error.read(_MAX_RESPONSE_BYTES)
        except OSError, HTTPException:
            body = b""
    message += next((f" ({code})" for code in _OAUTH_ERROR_CODES if f'"{code}"'.encode() in body), "")
    return TokenError(f"{message}; check TURNOUT_SASL_OAUTHBEARER_CLIENT_ID, _CLIENT_SECRET and _SCOPE")


def _sign_msk_token(region: str | None) -> Token:
    """Sign with the credentials of AWS's default provider chain."""
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
    except ImportError:
        raise TokenError("sasl_mechanism=AWS_MSK_IAM requires the extra `turnout[msk]`") from None
    try:
        value, _ = MSKAuthTokenProvider.generate_auth_token(region)
    except AttributeError:  # the signer dereferences the None that an empty provider chain returns
        raise TokenError("no AWS credentials found for sasl_mechanism=AWS_MSK_IAM", retriable=True) from None
    except Exception as error:  # its message may quote a credential process's output
        raise TokenError(f"cannot load AWS credentials: {type(error).__name__}", retriable=True) from None
    return Token(SecretStr(value), _SHORT_LIFETIME_S)
