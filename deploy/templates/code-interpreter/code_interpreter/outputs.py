"""Turns a Jupyter kernel's messages into the objects that the SDK reads."""

import re
import time
from typing import Any

Output = dict[str, Any]

# The MIME types under which the extension publishes a chart's and a table's data.
CHART_TYPE = "application/vnd.cordon.chart+json"
TABLE_TYPE = "application/vnd.cordon.table+json"

FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    CHART_TYPE: "chart",
    TABLE_TYPE: "data",
}

COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def to_output(message: dict[str, Any]) -> Output | None:
    content = message["content"]
    match message["msg_type"]:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "error":
            return error_output(content["ename"], content["evalue"], COLOUR.sub("", "\n".join(content["traceback"])))
        case "execute_result" | "display_data" | "update_display_data" as kind:
            formats = {FIELDS.get(mime_type, mime_type): value for mime_type, value in content["data"].items()}
            for binary in formats.keys() & {"png", "jpeg", "pdf"}:
                formats[binary] = formats[binary].strip()
            return formats | {"type": "result", "is_main_result": kind == "execute_result"}
    return None


def error_output(name: str, value: str, traceback: str = "") -> Output:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}
