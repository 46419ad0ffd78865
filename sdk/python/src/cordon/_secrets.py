"""Secrets whose tokens come from this process."""

import os
import re
from collections.abc import Iterable
from typing import Any

from cordon._errors import CordonError
from cordon.v1.route_pb2 import HostSecret, Route, Secret


def secret_from_env(name: str, /, **settings: Any) -> HostSecret:  # noqa: ANN401
    """Returns a secret whose token is in one of this process's variables. Inside, that variable holds a placeholder.

    settings are the other fields of HostSecret, such as hosts.
    """
    if (value := os.environ.get(name, "")).strip():
        settings["variable"] = settings.get("variable") or name
        return HostSecret(secret=Secret(value=value), **settings)
    # What is no name is not quoted, since it may be the token itself.
    is_name = re.fullmatch("[A-Z0-9_]+", name)
    problem = f"{name} is not set, or is empty" if is_name else "want the name of a variable that is set"
    raise CordonError("INVALID_ARGUMENT", f"secret: {problem}", "secret")


def refuse_env_sources(holders: Iterable[HostSecret | Route], path: str) -> None:
    """Raises for a secret that names a variable. Otherwise a spec from elsewhere could send any variable anywhere."""
    for index, holder in enumerate(holders):
        if holder.secret.HasField("env"):
            field = f"{path}[{index}].secret.env"
            problem = "a spec cannot read variables; use secret_from_env, or give a value"
            raise CordonError("INVALID_ARGUMENT", f"{field}: {problem}", field)
