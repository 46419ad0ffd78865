"""test/sdk/restart_test.go runs this, and restarts the supervisor at each word."""

import os
import threading

from cordon import Client

words = ["first", "second"]
stdin = os.urandom(24 << 20)
client = Client()
reclaimed, get = threading.Event(), client.stub.Get


def observed_get(request: object) -> None:
    get(request)
    reclaimed.set()


client.stub.Get = observed_get
sandbox = client.launch({"lifetime": {"ends_with_client": True}})
command = sandbox.spawn("echo started >&2; cat; exit 7", stdin=stdin)
got = {"stdout": bytearray(), "stderr": bytearray()}
since_word = 0
for stream, data in command:
    got[stream] += data
    since_word += len(data)
    if since_word > 6 << 20 and words:
        since_word = 0
        assert reclaimed.wait(60)
        reclaimed.clear()
        print(words.pop(0), flush=True)
        input()
assert got == {"stdout": stdin, "stderr": b"started\n"}
assert command.wait().exit_code == 7
assert reclaimed.wait(60)
print("intact", flush=True)
input()
