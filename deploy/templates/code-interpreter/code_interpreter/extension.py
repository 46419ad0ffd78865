"""An IPython extension, which runs in the kernel. It publishes results as data, beside their usual forms."""

import json
import os
from collections.abc import Callable
from typing import Any

from IPython.core.formatters import JSONFormatter

from .outputs import CHART_TYPE, TABLE_TYPE

_replaced: dict[str, str | None] = {}


def set_variables(variables: dict[str, str]) -> None:
    _replaced.update({name: os.environ.get(name) for name in variables})
    os.environ.update(variables)


def restore_variables() -> None:
    while _replaced:
        name, value = _replaced.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def load_ipython_extension(shell: Any) -> None:
    display = shell.display_formatter
    # Types are given by name, so that a kernel starts without importing their packages.
    for mime_type, module, name, convert in [
        # IPython clears what is registered for Figure itself when it sets matplotlib up.
        (CHART_TYPE, "matplotlib.figure", "FigureBase", chart),
        (TABLE_TYPE, "pandas.core.frame", "DataFrame", table),
        (TABLE_TYPE, "pandas", "DataFrame", table),
    ]:
        if mime_type not in display.formatters:
            display.formatters[mime_type] = JSONFormatter(parent=display, print_method="_repr_nothing_")
            display.active_types = [*display.active_types, mime_type]
        display.formatters[mime_type].for_type_by_name(module, name, as_json(convert))
    for container in (dict, list):
        display.formatters["application/json"].for_type(container, as_json(lambda value: value))
    display.formatters["text/plain"].for_type(str, print_text)


def print_text(text: str, printer: Any, _cycle: bool) -> None:
    """Prints a result that is a string without quotes, as programs for the SDK expect."""
    printer.text(text if len(printer.stack) == 1 else repr(text))


def as_json(convert: Callable[[Any], object]) -> Callable[[Any], object]:
    """Wraps convert so that it returns plain JSON, with null for NaN, or None for a value that has no such form."""

    def wrapped(value: Any) -> object:
        try:
            return json.loads(json.dumps(convert(value), default=scalar), parse_constant=lambda _: None)
        except Exception:
            # The result still has its other forms. An exception would count as an error of the user's code.
            return None

    return wrapped


def scalar(value: Any) -> object:
    """Converts one of NumPy's values. json.dumps calls it for what it does not know."""
    return value.tolist()


def table(frame: Any) -> dict[str, Any]:
    return {
        str(name): json.loads(column.to_json(orient="values", date_format="iso", double_precision=15))
        if column.dtype.kind != "f"
        else column.tolist()
        for name, column in frame.items()
    }


def chart(figure: Any) -> object:
    from .charts import describe_figure

    return describe_figure(figure)
