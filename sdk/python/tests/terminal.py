"""test/sdk/restart_test.go runs this, and kills the supervisor at "attached"."""

from support import eventually, read_until

from cordon import Client, CordonError

client = Client()
sandbox = client.launch()
shell = sandbox.spawn_detached('stty -echo; echo ready; while read x; do echo "$x $(stty size)"; done', terminal=True)
with shell.attach() as earlier:
    read_until(earlier, "ready")
    earlier.write("earlier\n")
    read_until(earlier, "earlier 24 80\r\n")


def has_crashed() -> bool:
    try:
        client.list()
    except CordonError as error:
        print(error, flush=True)
        return "--state-dir" in error.message
    return False


with shell.attach() as attachment:
    attachment.write("mine\n")
    read_until(attachment, "mine 24 80\r\n")
    print("attached", flush=True)
    eventually("the crash to be noticed", has_crashed)
    input()
    attachment.resize(100, 30)
    attachment.write("during\n")
    attachment.end_input()
    print("typed", flush=True)
    assert attachment.wait().stdout == "during 30 100\r\n"
sandbox.teardown()
print("intact", flush=True)
