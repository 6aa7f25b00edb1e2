"""Routes HTTP methods and paths. Nothing in a path is ever more than a key into the served models."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote

from fastinfer.errors import InputError
from fastinfer.serve.status import Code, Refusal

_VERSION = r"/versions/(?P<version>[0-9]{1,19})"
_V1 = rf"/v1/models/(?P<model>[^/:]+)(?:{_VERSION}|/labels/(?P<label>[^/:]+))?"
_V2 = rf"/v2/models/(?P<model>[^/]+)(?:{_VERSION})?"
_ACTIONS = {
    "predict": rf"POST {_V1}(?::|%3a)predict",
    "infer": rf"POST {_V2}/infer",
    "status": rf"GET {_V1}",
    "metadata": rf"GET {_V1}/metadata",
    "alive": r"GET /",
    "models": r"GET /v[12]/models/?",
    "server_metadata": r"GET /v2/?",
    "live": r"GET /v2/health/live",
    "ready": r"GET /v2/health/ready",
    "model_ready": rf"GET {_V2}/ready",
    "model_metadata": rf"GET {_V2}",
}
_V1_USAGE = "A path is /v1/models/NAME[/versions/NUMBER or /labels/LABEL][:predict or /metadata]"
_NOT_OFFERED = rf"POST {_V1}:(classify|regress|explain)|\w+ /v2/.*"
_AROUND_THE_PATH = re.compile(r"^https?://[^/]*|\?.*")


@dataclass(frozen=True, slots=True)
class Route:
    action: str
    model: str
    version: int | None
    label: str | None


@lru_cache(maxsize=256)
def route_of(method: bytes, target: bytes) -> Route:
    """Names are percent-decoded after the match, so they may hold a slash or a colon."""
    path = _AROUND_THE_PATH.sub("", target.decode(errors="replace"))
    line = f"{method.decode()} {path}"
    for action, pattern in _ACTIONS.items():
        if match := re.fullmatch(pattern, line, re.IGNORECASE):
            parts = {key: unquote(text) for key, text in match.groupdict().items() if text}
            version = int(parts["version"]) if "version" in parts else None
            return Route(action, parts.get("model", ""), version, parts.get("label"))
    for pattern in _ACTIONS.values():
        needed, _, paths = pattern.partition(" ")
        if re.fullmatch(paths, path, re.IGNORECASE):
            raise InputError(f"Malformed request: {line}. This path takes {needed}")
    if re.fullmatch(_NOT_OFFERED, line, re.IGNORECASE):
        raise Refusal(Code.UNIMPLEMENTED, f"This server does not offer {line}")
    if path.lower().startswith("/v1/"):
        raise InputError(f"Malformed request: {line}. {_V1_USAGE}")
    raise Refusal(Code.NOT_FOUND, f"No such route: {line}")
