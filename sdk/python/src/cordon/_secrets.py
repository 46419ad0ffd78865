"""Secrets whose tokens come from this process."""

import os
import re
from collections.abc import Container, Iterable
from typing import Any

from cordon._errors import CordonError
from cordon.v1.route_pb2 import HostSecret, Route, Secret
from cordon.v1.sandbox_pb2 import Spec


def secret_from_env(name: str, /, **settings: Any) -> HostSecret:  # noqa: ANN401
    """Returns a secret whose token is in one of this process's variables. Inside, that variable holds a placeholder.

    settings are the other fields of HostSecret, such as hosts.
    """
    if (value := os.environ.get(name, "")).strip():
        settings["variable"] = settings.get("variable") or name
        return HostSecret(secret=Secret(value=value, value_from=name), **settings)
    # What is no name is not quoted, since it may be the token itself.
    is_name = re.fullmatch("[A-Z0-9_]+", name)
    problem = f"{name} is not set, or is empty" if is_name else "want the name of a variable that is set"
    raise CordonError("INVALID_ARGUMENT", f"secret: {problem}", "secret")


def refuse_env_sources(holders: Iterable[HostSecret | Route], path: str) -> None:
    """Raises for a secret that names a variable. Otherwise a spec from elsewhere could send any variable anywhere."""
    for index, holder in enumerate(holders):
        secret = holder.secret
        # The start of a kept sandbox reads value_from, so only a spec that has the variable's value may name it.
        if secret.HasField("env") or (secret.value_from and os.environ.get(secret.value_from) != secret.value):
            field = f"{path}[{index}].secret.{'env' if secret.HasField('env') else 'value_from'}"
            problem = "a spec cannot read variables; use secret_from_env, or give a value"
            raise CordonError("INVALID_ARGUMENT", f"{field}: {problem}", field)


def read_again(spec: Spec, given: Container[str]) -> dict[str, Secret]:
    """Returns a stopped sandbox's secrets that came from variables, by name, apart from those that are given."""
    holders: list[HostSecret | Route] = [*spec.routes, *spec.secrets]
    secrets = {}
    for holder in holders:
        if holder.name not in given and holder.secret.HasField("value") and (variable := holder.secret.value_from):
            if not (value := os.environ.get(variable, "")).strip():
                problem = f"the secret {holder.name} is never stored, and {variable} is not set, or is empty"
                raise CordonError("INVALID_ARGUMENT", f"secrets: {problem}", "secrets")
            secrets[holder.name] = Secret(value=value, value_from=variable)
    return secrets
