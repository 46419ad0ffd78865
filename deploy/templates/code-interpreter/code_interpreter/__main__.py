"""Serves the code interpreter's HTTP API on the sandbox's loopback."""

import contextlib
import json
import os
import select
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .contexts import Context, Contexts
from .kernel import Refusal
from .outputs import Output

PORT = 49999
MAX_BODY_BYTES = 64 << 20


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Server"

    def route(self) -> None:
        try:
            self.dispatch(self.read_body())
        except Refusal as refusal:
            self.reply(refusal.status, "text/plain; charset=utf-8", str(refusal))

    do_GET = do_POST = do_DELETE = route

    def dispatch(self, body: dict[str, Any]) -> None:
        contexts = self.server.contexts
        answer: object = {}
        match self.command, self.path.strip("/").split("/"):
            case "GET", ["health"]:
                pass
            case "POST", ["execute"]:
                return self.execute(body)
            case "GET", ["contexts"]:
                answer = [context.describe() for context in contexts.all()]
            case "POST", ["contexts"]:
                check_fields(body, language=str, cwd=str)
                answer = contexts.create(body.get("language"), body.get("cwd")).describe()
            case "POST", ["contexts", context_id, "restart"]:
                contexts.get(context_id).restart()
            case "DELETE", ["contexts", context_id]:
                contexts.remove(context_id)
            case _:
                raise Refusal(HTTPStatus.NOT_FOUND, f"there is no {self.command} {self.path}")
        self.reply(HTTPStatus.OK, "application/json", json.dumps(answer))

    def execute(self, body: dict[str, Any]) -> None:
        """Streams what the code puts out, as one JSON object on each line."""
        check_fields(body, code=str, context_id=str, language=str, env_vars=dict)
        context, variables = self.context_for(body), body.get("env_vars") or {}
        context.check_variables(variables)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/x-ndjson")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        context.run(body.get("code") or "", variables, self)
        self.send_chunk(b"")

    def send(self, output: Output) -> None:
        self.send_chunk(json.dumps(output).encode() + b"\n")

    def send_chunk(self, data: bytes) -> None:
        # has_left tells of a connection that has failed.
        with contextlib.suppress(ConnectionError):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def context_for(self, body: dict[str, Any]) -> Context:
        if not body.get("context_id"):
            return self.server.contexts.default(body.get("language"))
        if body.get("language"):
            raise Refusal(HTTPStatus.BAD_REQUEST, "give context_id or language, not both")
        return self.server.contexts.get(body["context_id"])

    def has_left(self) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLRDHUP)
        return bool(poll.poll(0))

    def read_body(self) -> dict[str, Any]:
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            self.close_connection = True
            raise Refusal(HTTPStatus.BAD_REQUEST, f"a body needs a Content-Length of at most {MAX_BODY_BYTES}")
        try:
            body = json.loads(self.rfile.read(int(length)) or "{}")
        except ValueError as error:
            raise Refusal(HTTPStatus.BAD_REQUEST, f"the body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise Refusal(HTTPStatus.BAD_REQUEST, "the body is not a JSON object")
        return body

    def reply(self, status: HTTPStatus, content_type: str, text: str) -> None:
        content = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def check_fields(body: dict[str, Any], **types: type) -> None:
    for name, value in body.items():
        if name not in types:
            raise Refusal(HTTPStatus.BAD_REQUEST, f"the field {name!r} is not supported")
        if value is not None and not isinstance(value, types[name]):
            raise Refusal(HTTPStatus.BAD_REQUEST, f"the field {name!r} is not a {types[name].__name__}")


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, contexts: Contexts) -> None:
        super().__init__(("127.0.0.1", PORT), Handler)
        self.contexts = contexts


def main() -> None:
    contexts = Contexts(os.getcwd())
    # The port opens once Python can run, so a sandbox that is ready has its kernel.
    contexts.default(None)
    Server(contexts).serve_forever()


if __name__ == "__main__":
    main()
