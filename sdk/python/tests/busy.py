"""test/sdk/busy_test.go runs this, and restarts the supervisor while it reads nothing."""

from cordon import Client

with Client() as client, client.launch({"lifetime": {"ends_with_client": True}}) as sandbox:
    command = sandbox.spawn("seq 1000000; exit 3")
    unwanted = sandbox.spawn(["sleep", "601"])
    print("started", flush=True)
    input()
    unwanted.abort()
    result = command.wait()
    assert result.stdout == "".join(f"{n}\n" for n in range(1, 1_000_001))
    assert result.exit_code == 3
    print("intact", flush=True)
    input()
