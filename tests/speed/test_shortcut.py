"""The SDK's small jobs skip the application, and nobody can tell but by the time."""

import asyncio
import json
import os
import socket
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest
import uvicorn
from uvicorn.server import ServerState

from skerry.client import transport
from skerry.client.api import new_key
from skerry.client.endpoints import HomeEndpoint
from skerry.client.units import unit_job
from skerry.server.app import create_app
from skerry.server.identity.door import Door
from skerry.server.shortcut import ShortcutProtocol
from skerry.server.unit_operations import SMALL_JOB_BYTES
from skerry.store import database, jobs
from support.services import new_services

# The server hides it too.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pydantic.warnings.UnsupportedFieldAttributeWarning"
)


@pytest.fixture
def services(tmp_path):
    with closing((made := new_services(tmp_path)).ledger):
        yield made


def request(services, key=None, data=None, **spec):
    body = unit_job(spec, {"work": {"id": "a", "command": ["true"], "input": data}})
    call = transport.Call("POST", "/unit-jobs", None, body, key or new_key())
    return transport._encode(call, HomeEndpoint(services.home).headers)


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        return client, listener.accept()[0]


@asynccontextmanager
async def connection(services, pair=socket.socketpair, **settings):
    """`routed` has the path of each request that reached the application."""
    door, routed = Door(create_app(services), services), []

    async def app(scope, receive, send):
        routed.append(scope["path"])
        await door(scope, receive, send)

    async def reply():
        head = await reader.readuntil(b"\r\n\r\n")
        length = int(head.lower().partition(b"content-length:")[2].split()[0])
        return head, json.loads(await reader.readexactly(length))

    config = uvicorn.Config(app, log_config=None, proxy_headers=False, ws="none", **settings)
    ours, theirs = pair()
    end, protocol = await asyncio.get_running_loop().connect_accepted_socket(
        lambda: ShortcutProtocol(services, config, ServerState(), {}), theirs
    )
    reader, writer = await asyncio.open_connection(sock=ours)
    with closing(end), closing(writer):
        async with asyncio.timeout(60):
            yield SimpleNamespace(
                send=writer.write, reply=reply, rest=reader.read, routed=routed, server=protocol
            )


def converse(services, *requests, **settings):
    """Return the replies, and how many were the application's."""

    async def each_in_turn():
        async with connection(services, **settings) as link:
            replies = []
            for each in requests:
                link.send(each)
                replies.append(await link.reply())
            return replies, len(link.routed)

    return asyncio.run(each_in_turn())


def stored(services):
    return [job.name for job in reversed(jobs.newest_first(services.db, jobs.Selection()))]


def in_other_words(sent):
    return sent.replace(b"Host:", b"host:")


def test_it_answers_as_the_route_does_and_they_share_their_keys(services):
    one, two = request(services, name="one"), request(services, name="two")
    replies, routed = converse(services, one, in_other_words(one), in_other_words(two), two)
    assert (routed, stored(services)) == (2, ["one", "two"])
    assert (replies[0], replies[2]) == (replies[1], replies[3])


def test_it_passes_warnings_on(services):
    [(_, receipt)], routed = converse(services, request(services, preemptible=True))
    assert (routed, "PreemptibleVM" in receipt["warnings"][0]) == (0, True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ((b'"default"', b'"missing"'), "there is no queue"),
        ((b'"queue"', b'"qeueu"'), "qeueu"),
        ((b'"queue"', b"'queue'"), "JSON"),
        ((b"default", b"def\xffult"), "body"),
    ],
)
def test_a_refusal_is_the_routes_and_the_connection_goes_on(services, change, words):
    bad = request(services, queue="default").replace(*change)
    replies, routed = converse(services, bad, in_other_words(bad), request(services, name="next"))
    assert (replies[0], routed, stored(services)) == (replies[1], 2, ["next"])
    assert words in replies[0][1]["message"]


def test_a_large_job_is_left_to_the_route(services):
    _, routed = converse(services, request(services, data="x" * SMALL_JOB_BYTES, name="large"))
    assert (routed, stored(services)) == (1, ["large"])


def test_nothing_from_tcp_takes_it(services):
    [(head, _)], routed = converse(services, request(services), pair=tcp_pair)
    assert (head.startswith(b"HTTP/1.1 4"), routed, stored(services)) == (True, 1, [])


@pytest.mark.parametrize("cut", [10, -10, None])
def test_requests_that_come_in_pieces_or_run_together_are_answered_in_order(services, cut):
    first, second = (request(services, name=name) for name in ("first", "second"))

    async def names():
        async with connection(services) as link:
            for piece in (first[:cut], first[cut:], second) if cut else (first + second,):
                link.server.data_received(piece)
            return [(await link.reply())[1]["job"]["name"] for _ in range(2)]

    assert asyncio.run(names()) == stored(services) == ["first", "second"]


@pytest.mark.parametrize(
    "before", [b"POST /api/v1/jobs HTTP/1.1\r\nHost: x\r\nContent-Length: 9999\r\n\r\n", b"X"]
)
def test_a_part_of_another_request_is_not_taken_for_one(services, before):
    async def send():
        async with connection(services) as link:
            link.server.data_received(before)
            link.server.data_received(request(services))
            return stored(services)

    assert asyncio.run(send()) == []


def test_a_client_that_reads_no_replies_is_held_up(services):
    async def send():
        async with connection(services) as link:
            link.server.pause_writing()
            link.server.data_received(request(services))
            link.server.resume_writing()
            await link.reply()
            return len(link.routed)

    assert asyncio.run(send()) == 1


def test_an_idle_connection_is_closed_afterwards(services):
    async def send():
        async with connection(services, timeout_keep_alive=0) as link:
            link.send(request(services))
            await link.reply()
            return await link.rest(), link.routed

    assert asyncio.run(send()) == (b"", [])


def test_a_job_is_not_acknowledged_from_a_store_that_was_replaced_as_it_was_written(services):
    def replace_store(_):
        os.unlink(database.path_of(services.home))
        services.ledger.check_in_place()

    services.ledger.listen(replace_store)
    [(head, problem)], _ = converse(services, request(services))
    assert (b" 201 " in head, "was deleted or replaced" in problem["message"]) == (False, True)
