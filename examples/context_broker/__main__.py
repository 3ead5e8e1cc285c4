"""Watch the night sky with photometers, and dim the street lights where it is too bright."""

import asyncio
import contextlib
import socket
import tempfile
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import Any

import aiohttp
from aiohttp import web

import rbmq
from examples.context_broker.allow_list import AllowList
from examples.context_broker.connection import Connection
from examples.context_broker.server import own_broker
from examples.context_broker.service import serving
from examples.launch import exit_after, load_config, parser_for

# The first is the thesis's photometer, near Madrid. The others, and all the lights, are made up.
PHOTOMETERS = {"stars25": (40.4246, -3.55809), "stars26": (40.9, -3.9), "stars27": (40.1, -4.4)}
# Each photometer has a light at each of these distances to its north, in metres.
LIGHTS = (100, 300, 450, 600, 2000)
REACH = 500
METRES_PER_DEGREE = 111_195
SECONDS_TO_WAIT = 60


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def __call__(self, method: str, path: str, body: Any = None, **query: str) -> Any:
        async with self._session.request(method, path, json=body, params=query) as response:
            if not response.ok:
                raise ConnectionError(f"{method} {path}: {await response.text()}")
            return await response.json() if response.status == 200 else None


class Controller:
    """The actuator. When it is told of a bright sky, it dims the lights near that photometer."""

    def __init__(self, ngsi: Client) -> None:
        self.is_up = True
        self.failed, self.acted = asyncio.Event(), asyncio.Queue[float]()
        self._ngsi = ngsi

    async def notified(self, request: web.BaseRequest) -> web.Response:
        if not self.is_up:
            self.failed.set()
            return web.Response(status=503)
        (sky,) = (await request.json())["data"]
        near = {"georel": f"near;maxDistance:{REACH}", "coords": sky["location"]["value"]}
        lights = await self._ngsi(
            "GET", "/v2/entities", type="Streetlight", geometry="point", **near
        )
        dimmed = [{"id": each["id"], "illuminanceLevel": 0.3} for each in lights]
        batch = {"actionType": "update", "entities": dimmed}
        await self._ngsi("POST", "/v2/op/update", batch, options="keyValues")
        magnitude = sky["visual_magnitude"]["value"]
        print(
            f"  The controller hears of {magnitude} at {sky['id']}, and dims {len(lights)} lights."
        )
        self.acted.put_nowait(magnitude)
        return web.Response(status=204)


async def build_the_city(ngsi: Client, webhook: str) -> None:
    def at(latitude: float, longitude: float) -> dict[str, Any]:
        return {"location": {"type": "geo:point", "value": f"{latitude}, {longitude}"}}

    for name, (latitude, longitude) in PHOTOMETERS.items():
        sky = {"visual_magnitude": {"type": "double", "value": 20.89}, "nelm": {"value": 6.1}}
        await ngsi(
            "POST", "/v2/entities", {"id": name, "type": "TESS"} | sky | at(latitude, longitude)
        )
        for metres in LIGHTS:
            light = {
                "id": f"{name}-{metres}m",
                "type": "Streetlight",
                "illuminanceLevel": {"value": 1},
            }
            place = at(latitude + metres / METRES_PER_DEGREE, longitude)
            await ngsi("POST", "/v2/entities", light | place)
        condition = {"attrs": ["visual_magnitude"], "expression": {"q": "visual_magnitude<17.0"}}
        subscription = {
            "description": "Sky brightness value too high",
            "subject": {"entities": [{"id": name, "type": "TESS"}], "condition": condition},
            "notification": {"http": {"url": webhook}, "attrs": [*sky, "location"]},
            "expires": (datetime.now(UTC) + timedelta(days=1)).isoformat(),
            "throttling": 5,
        }
        await ngsi("POST", "/v2/subscriptions", subscription)
    print(f"There are {len(PHOTOMETERS)} photometers, each with {len(LIGHTS)} street lights.")
    print("A controller subscribes to skies brighter than magnitude 17.\n")


async def measure(ngsi: Client, name: str, magnitude: float, remark: str) -> None:
    print(f"{name} measures {magnitude}: {remark}.", flush=True)
    reading = {"visual_magnitude": {"type": "double", "value": magnitude}}
    await ngsi("PATCH", f"/v2/entities/{name}/attrs", reading)


async def dimmed_as_expected(ngsi: Client, heard: list[float]) -> bool:
    lights = await ngsi("GET", "/v2/entities", type="Streetlight", q="illuminanceLevel<1")
    dimmed = [each["id"] for each in lights]
    wanted = [f"{name}-{x}m" for name in ("stars25", "stars26") for x in LIGHTS if x < REACH]
    print(f"\nDimmed: {', '.join(dimmed)}")
    return (dimmed, heard) == (wanted, [16.2, 15.5])


async def run(config: rbmq.Config, folder: str) -> bool:
    with (
        socket.create_server(("127.0.0.1", 0)) as port,
        socket.create_server(("127.0.0.1", 0)) as hook,
    ):
        url, webhook = (f"http://127.0.0.1:{each.getsockname()[1]}" for each in (port, hook))
        allowed = AllowList([hook.getsockname()])

        @contextlib.asynccontextmanager
        async def context_broker() -> AsyncIterator[None]:
            with (
                own_broker(folder, config) as broker,
                contextlib.closing(Connection(broker.address, config)) as connection,
            ):
                async with serving(port.dup(), connection, allowed):
                    yield

        async with contextlib.AsyncExitStack() as stack:
            ngsi = Client(await stack.enter_async_context(aiohttp.ClientSession(url)))
            controller = Controller(ngsi)
            runner = web.ServerRunner(web.Server(controller.notified))
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.SockSite(runner, hook).start()
            async with context_broker():
                await build_the_city(ngsi, webhook)
                await measure(ngsi, "stars27", 22.89, "dark, so nobody is told")
                await measure(ngsi, "stars25", 16.2, "too bright")
                heard = [await controller.acted.get()]
                print("\nThe controller goes down.")
                controller.is_up = False
                await measure(ngsi, "stars26", 15.5, "too bright")
                await controller.failed.wait()
            print("The context broker and RBMQ are restarted, and the controller comes back.")
            controller.is_up = True
            async with context_broker():
                heard.append(await controller.acted.get())
                return await dimmed_as_expected(ngsi, heard)


def main() -> bool:
    config = load_config(parser_for("examples.context_broker", __doc__).parse_args().config)
    with tempfile.TemporaryDirectory(prefix="rbmq-demo-") as folder:
        agrees = asyncio.run(asyncio.wait_for(run(config, folder), SECONDS_TO_WAIT))
    print(f"These are the lights within {REACH} m of a bright sky." if agrees else "FAILED")
    return agrees


if __name__ == "__main__":
    exit_after(main)
