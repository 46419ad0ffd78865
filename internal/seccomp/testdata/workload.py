import asyncio
import multiprocessing
import os


async def main():
    assert await asyncio.to_thread(abs, -1) == 1
    child = await asyncio.create_subprocess_exec("echo", "ok", stdout=asyncio.subprocess.PIPE)
    line, _ = await child.communicate()
    server = await asyncio.start_server(lambda _, w: (w.write(line), w.close()), "127.0.0.1", 0)
    reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
    print((await reader.readline()).decode(), end="")
    writer.close()


if __name__ == "__main__":
    for method in "fork", "spawn":
        with multiprocessing.get_context(method).Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
    assert os.isatty(os.openpty()[1])
    asyncio.run(main())
