"""An OIDC token endpoint on loopback, which issues signed JWTs for the client credentials grant."""

import base64
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote_plus

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

AUDIENCE = "kafka"
ISSUER = "turnout-tests"
CLIENT_ID = "turnout"
CLIENT_SECRET = "secret-marker:+/%4c1e"

_KEY_ID = "key-1"
_PRIVATE_KEY = rsa.generate_private_key(public_exponent=65537, key_size=2048)


def write_signing_keys(directory):
    """Write the JSON Web Key Set that verifies the tokens, and return its path."""
    key = jwt.algorithms.RSAAlgorithm.to_jwk(_PRIVATE_KEY.public_key(), as_dict=True)
    path = directory / "jwks.json"
    path.write_text(json.dumps({"keys": [key | {"kid": _KEY_ID, "alg": "RS256"}]}))
    return path


def sign_token(lifetime_s=600, audience=AUDIENCE):
    now = int(time.time())
    claims = {"sub": CLIENT_ID, "aud": audience, "iss": ISSUER, "iat": now - 60, "exp": now + lifetime_s}
    return jwt.encode(claims, jwt.Key.load(_PRIVATE_KEY, "RS256"), "RS256", headers={"kid": _KEY_ID})


class TokenEndpoint(ThreadingHTTPServer):
    """A context manager. `response`, a (status, body) pair, replaces the normal response while it is set."""

    def __init__(self, certificate_file=None):
        super().__init__(("127.0.0.1", 0), _TokenHandler)
        self.lifetime_s = 600
        self.response = None
        self.forms = []
        self.tokens = []
        self.url = f"{'https' if certificate_file else 'http'}://127.0.0.1:{self.server_port}/token"
        if certificate_file:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(certificate_file)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    @property
    def settings(self):
        """The Turnout settings that authenticate with this endpoint."""
        return {
            "security_protocol": "SASL_SSL",
            "sasl_mechanism": "OAUTHBEARER",
            "sasl_oauthbearer_token_endpoint_url": self.url,
            "sasl_oauthbearer_client_id": CLIENT_ID,
            "sasl_oauthbearer_client_secret": CLIENT_SECRET,
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _TokenHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.server.forms.append(form)
        status, body = self.server.response or self._issue_token(form)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def _issue_token(self, form):
        credentials = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        if list(map(unquote_plus, credentials.split(":"))) != [CLIENT_ID, CLIENT_SECRET]:
            return 401, {"error": "invalid_client", "error_description": f"unknown client {credentials}"}
        if form["grant_type"] != "client_credentials":
            return 400, {"error": "unsupported_grant_type"}
        token = sign_token(self.server.lifetime_s)
        self.server.tokens.append(token)
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": self.server.lifetime_s}

    def log_message(self, *_):
        pass
