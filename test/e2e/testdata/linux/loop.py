import asyncio


async def main():
    async def answer(_, writer):
        writer.write(await asyncio.to_thread(b"%d".__mod__, 42))
        writer.close()

    server = await asyncio.start_server(answer, "localhost", 8000)
    reader, _ = await asyncio.open_connection("localhost", 8000)
    print((await reader.read()).decode())
    server.close()


asyncio.run(main())
