"""A real server on loopback, asked by OpenAI's own client and by hand."""

import base64
import io
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2 as httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from adapters import lora_files  # noqa: F401
from bytefusion import BytefusionError, Pipeline
from bytefusion.pipelines.stages import Stages
from bytefusion.reports.png import encoded
from bytefusion.workflows.serve import bodies, health, make_server
from bytefusion.workflows.serve.menu import Menu
from companions import left_half, picture
from oracle import PROMPT

QUICK = {"backend": "torch", "device": "cpu", "precision": "fp32"}
LONG = "a red heart " * 30
GENERATE, EDIT = "/v1/images/generations", "/v1/images/edits"


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def running(ready=True, **options):
    server = make_server("demo", **{"port": 0, "steps": 2} | options)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http:
            wait_for(lambda: not ready or http.get("/ready").status_code == 200)
            yield http
    finally:
        server.stop()
        thread.join()


@pytest.fixture(scope="module")
def http(lora_files):  # noqa: F811
    declared = {"sizes": ["64x64", "96x64"], "named_loras": {"ink": (lora_files.a, 0.8)}}
    with running(**QUICK, **declared, max_prompt_tokens=150, max_steps=500, queue_size=2) as http:
        yield http


def client_of(http, key="none"):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=key, max_retries=0)


def opened(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def metric(http, name):
    found = re.search(rf"^bytefusion_{re.escape(name)} (.+)$", http.get("/metrics").text, re.M)
    return float(found[1]) if found else 0


@pytest.fixture(scope="module")
def expected(demo):
    def pixels(prompt=PROMPT, pipe=None, **options):
        own = {"steps": 2, "width": 64, "height": 64} | options
        return [image.tobytes() for image in (pipe or demo(**QUICK))(prompt, **own).images]

    return pixels


def test_each_request_gets_the_pipelines_image_and_loads_nothing(
    http,
    expected,
    lora_files,  # noqa: F811
    monkeypatch,
):
    inked = Pipeline.load("demo", loras=[(lora_files.a, 0.8)], **QUICK)
    own = {"seed": 5, "steps": 3, "guidance_scale": 4, "negative_prompt": "blue"}
    cases = [
        ({"n": 2}, own, expected(batch_count=2, **own)),
        ({}, {"seed": 1, "lora": "ink"}, expected(pipe=inked, seed=1)),
        ({"size": "96x64", "model": "demo"}, {"seed": 1}, expected(width=96, seed=1)),
        ({"prompt": LONG}, {"seed": 1, "lora": "ink"}, expected(LONG, inked, seed=1)),
        ({"quality": "standard", "user": "u"}, {"seed": 1, "lora": None}, expected(seed=1)),
    ]
    for stage in ("engine", "load"):
        monkeypatch.setattr(Stages, stage, None)
    for usual, extra, pixels in cases:
        answer = client_of(http).images.generate(**{"prompt": PROMPT} | usual, extra_body=extra)
        assert [opened(image.b64_json).tobytes() for image in answer.data] == pixels


def test_a_request_with_no_seed_gets_a_new_one_and_is_told(http, expected):
    first, second = (client_of(http).images.generate(prompt=PROMPT).data[0] for _ in range(2))
    assert first.seed != second.seed
    assert [opened(first.b64_json).tobytes()] == expected(seed=first.seed)


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_other_formats(http, kind):
    answer = client_of(http).images.generate(prompt="a", output_format=kind, output_compression=80)
    assert opened(answer.data[0].b64_json).format == kind.upper()


def test_edits(http, expected):
    photo, half = picture().resize((192, 128)), left_half().convert("L").resize((192, 128))
    holed, white = photo.copy(), Image.new("RGB", photo.size, "white")
    for image in (holed, white):
        image.putalpha(ImageOps.invert(half))
    masked = expected(input_image=photo, mask=half, width=96)
    for files, extra, pixels in [
        ({"image": photo}, {"strength": 0.5}, expected(input_image=photo, strength=0.5, width=96)),
        ({"image": photo, "mask": half}, {}, masked),
        ({"image": photo, "mask": white}, {}, masked),  # the transparent part, never the white
        ({"image": holed}, {}, expected(input_image=holed, mask=half, width=96)),
    ]:
        sent = {name: ("x.png", encoded(image)) for name, image in files.items()}
        for image in (sent["image"], [sent["image"]]):
            own = sent | {"image": image, "extra_body": {"seed": 0} | extra}
            answer = client_of(http).images.edit(prompt=PROMPT, **own)
            assert [opened(answer.data[0].b64_json).tobytes()] == pixels


@pytest.mark.parametrize(
    "asked",
    [
        {"size": "128x128"},
        {"model": "dall-e-3"},
        {"lora": "../ink.safetensors"},
        {"prompt": LONG * 2},
        {"guidance_scale": 1},
        {"steps": 501},
        {"steps": True},
        {"n": 11},
        {"response_format": "url"},
        {"quality": "hd"},
        {"stream": True},
        {"sead": 1},
    ],
    ids=lambda asked: str(asked)[:24],
)
def test_what_is_not_served_gets_the_list_of_what_is(http, asked):
    with pytest.raises(openai.BadRequestError, match="size 64x64, 96x64; lora ink") as refusal:
        client_of(http).images.generate(prompt=PROMPT, extra_body=asked)
    assert [refusal.value.param] == list(asked)


def test_bad_uploads(http):
    def refusal(image, **data):
        answer = http.post(EDIT, files={"image": image}, data={"prompt": "a"} | data)
        assert answer.status_code == 400
        return answer.json()["error"]["message"]

    assert "image is not a picture" in refusal(b"GIF")
    assert "limit is 25,000,000 pixels" in refusal(encoded(Image.new("1", (6000, 6000))))
    assert "Stretching an image of 64x128" in refusal(encoded(Image.new("L", (64, 128))))
    assert "strength must be" in refusal(encoded(picture()), strength="2")
    assert refusal(encoded(picture()), mask="mask.png").startswith("mask:")
    by_url = http.post(EDIT, json={"prompt": "a", "images": [{"image_url": "x.png"}]})
    assert "No URL is fetched" in by_url.text


@pytest.mark.parametrize("opacity", [110, 128, 200])
def test_a_mask_of_translucent_strokes_is_rejected(http, opacity):
    mask = Image.new("RGBA", (64, 64))
    mask.paste((255, 0, 0, opacity), (16, 16, 40, 40))
    files = {"image": encoded(picture()), "mask": encoded(mask)}
    assert "only translucent strokes" in http.post(EDIT, files=files, data={"prompt": "a"}).text


def test_a_large_body_is_refused_with_or_without_its_length(http):
    for content in (b" " * 2**21, iter([b" " * 2**16] * 32)):
        answer = http.post(GENERATE, content=content)
        assert (answer.status_code, "1,048,576 bytes" in answer.text) == (413, True)


def test_timings_metrics_and_models(http):
    before = metric(http, 'module_seconds_count{module="UNet",precision="FP32"}')
    header = http.post(GENERATE, json={"prompt": "a ring"}).headers["server-timing"]
    ms = {name: float(value) for name, value in re.findall(r"([\w-]+);dur=([\d.]+)", header)}
    modules = [ms[name] for name in ("clip", "clip-2", "unet", "vae-dec", "other")]
    assert sum(modules) == pytest.approx(ms["pipeline"], abs=0.1)
    assert ms["total"] > ms["pipeline"] + ms["encode"] and 'desc="UNet x 2 FP32"' in header
    assert metric(http, 'module_seconds_count{module="UNet",precision="FP32"}') == before + 1
    (model,) = client_of(http).models.list()
    assert (model.id, model.sizes, model.loras) == ("demo", ["64x64", "96x64"], ["ink"])
    assert client_of(http).models.retrieve("demo") == model


def test_warnings_go_to_the_client_and_not_to_the_log(http, caplog):
    answer = http.post(GENERATE, json={"prompt": "a secretword"}).json()
    assert "secretword" in answer["warnings"][0] and "secretword" not in caplog.text


def start_request(http, route, content_length, body_start):
    connection = socket.create_connection((http.base_url.host, http.base_url.port), timeout=60)
    headers = (
        f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}\r\n"
        "Content-Type: multipart/form-data; boundary=x\r\n\r\n"
    )
    connection.sendall((headers + body_start).encode())
    return connection


def sent(http, **asked):
    body = json.dumps({"prompt": PROMPT} | asked)
    return start_request(http, GENERATE, len(body), body)


def start_upload(http, byte_count):
    part_headers = '--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    return start_request(http, EDIT, 30 * 2**20, part_headers + "a" * byte_count)


def is_readable(connection, timeout=0):
    return bool(select.select([connection], [], [], timeout)[0])


def read_status(connection):
    with connection, connection.makefile("rb") as response:
        return int(response.readline().split()[1])


def test_planning_a_prompt_does_not_block_the_event_loop(http, monkeypatch):
    started, released, plan_order = threading.Event(), threading.Event(), Menu.order

    def plan_slowly(*arguments):
        started.set()
        released.wait(60)
        return plan_order(*arguments)

    monkeypatch.setattr(Menu, "order", plan_slowly)
    connection = sent(http, prompt="(" * 4000 + ":1.)" * 4000)
    try:
        assert started.wait(60)
        assert http.get("/health", timeout=30).status_code == 200
    finally:
        released.set()
    assert read_status(connection) == 200


def test_ready_follows_a_broken_engine_and_recovers_without_requests(http, monkeypatch):
    monkeypatch.setattr(health, "RETRY_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "_decode", None)
        assert http.post(GENERATE, json={"prompt": PROMPT}).status_code == 500
        response = http.get("/ready")
        assert (response.status_code, response.json()) == (503, {"status": "failing"})
        assert (http.get("/health").status_code, metric(http, "ready")) == (200, 0)
    wait_for(lambda: http.get("/ready").status_code == 200)
    assert http.post(GENERATE, json={"prompt": PROMPT}).status_code == 200


def test_ready_tolerates_one_failure_but_not_a_series(http, monkeypatch):
    monkeypatch.setattr(health, "RETRY_SECONDS", 600)
    statuses = []
    with monkeypatch.context() as patch:
        patch.setattr("bytefusion.workflows.serve.menu.Order.draw", None)  # the self-test passes
        for _ in range(3):
            assert http.post(GENERATE, json={"prompt": PROMPT}).status_code == 500
            statuses.append(http.get("/ready").status_code)
    assert statuses == [200, 200, 503]
    assert http.post(GENERATE, json={"prompt": PROMPT}).status_code == 200
    assert http.get("/ready").status_code == 200


def test_a_body_that_trickles_in_times_out(http, monkeypatch):
    monkeypatch.setattr(bodies, "TIMEOUT_SECONDS", 0.5)
    connection = start_upload(http, 2**20)
    for _ in range(1000):
        if is_readable(connection, 0.05):
            break
        connection.sendall(b"a")
    assert is_readable(connection)
    assert read_status(connection) == 408


def test_unfinished_uploads_are_bounded_and_leave_other_requests_alone(http):
    connections = [start_upload(http, 29 * 2**20) for _ in range(6)]
    wait_for(lambda: sum(map(is_readable, connections)) >= 2)
    assert [read_status(c) for c in connections if is_readable(c)] == [429, 429]
    assert http.post(GENERATE, json={"prompt": PROMPT}).status_code == 200
    cancelled_count = metric(http, 'requests_total{status="499"}')
    for connection in connections:
        connection.close()
    wait_for(lambda: metric(http, 'requests_total{status="499"}') == cancelled_count + 4)
    response = http.post(EDIT, files={"image": bytes(29 * 2**20)}, data={"prompt": "a"})
    assert "image is not a picture" in response.text


def test_a_slow_body_does_not_delay_shutdown(monkeypatch):
    monkeypatch.setattr(bodies, "TIMEOUT_SECONDS", 120)
    monkeypatch.setattr("bytefusion.workflows.serve.server.DRAIN_GRACE_SECONDS", 0.1)
    with running(**QUICK, sizes="64x64") as http:
        connection = start_upload(http, 1)
        assert http.post(GENERATE, json={"prompt": PROMPT}).status_code == 200
    assert read_status(connection) == 503


def test_a_full_queue_answers_429_and_those_who_leave_cancel_their_work(http, monkeypatch):
    steps, draw = [], Pipeline.draw

    def counted(pipe, *given, on_step):
        return draw(pipe, *given, on_step=lambda: (steps.append(1), on_step()))

    monkeypatch.setattr(Pipeline, "draw", counted)
    cancelled_count = metric(http, 'requests_total{status="499"}')
    links = [sent(http, steps=500, n=10) for _ in range(3)]
    wait_for(lambda: metric(http, "queue") == 3 and steps)
    full = http.post(GENERATE, json={"prompt": PROMPT})
    assert full.status_code == 429 and int(full.headers["retry-after"]) >= 1
    for link in links:
        link.close()
    wait_for(lambda: metric(http, 'requests_total{status="499"}') == cancelled_count + 3)
    assert http.post(GENERATE, json={"prompt": PROMPT}).status_code == 200
    assert len(steps) < 500


def test_many_clients_each_get_their_own_image_or_a_429(http, expected):
    def ask(seed):
        return http.post(GENERATE, json={"prompt": PROMPT, "seed": seed})

    with ThreadPoolExecutor(16) as clients:
        answers = list(clients.map(ask, range(64)))
    assert {answer.status_code for answer in answers} == {200, 429}
    for seed, answer in enumerate(answers):
        if answer.status_code == 200:
            assert [opened(answer.json()["data"][0]["b64_json"]).tobytes()] == expected(seed=seed)


TEXT = st.text(st.characters(), max_size=30) | st.sampled_from(["(a:1e9)", "(a:-5) ((", "\ud800"])
ANY = st.recursive(st.none() | st.booleans() | st.floats() | st.integers() | TEXT, st.lists)
PLAUSIBLE = {
    "size": st.sampled_from(["auto", "64x64", "96X64", "0x0"]),
    "seed": st.integers(-1, 2**64),
    "guidance_scale": st.floats(0, 60),
    "negative_prompt": TEXT,
    "lora": st.just("ink"),
    "output_format": st.sampled_from(["png", "jpeg", "webp"]),
}
ASKED = st.fixed_dictionaries({"prompt": TEXT}, optional=PLAUSIBLE)
WRONG = st.dictionaries(st.sampled_from(["prompt", "model", *PLAUSIBLE]) | TEXT, ANY, max_size=1)


def assert_answered(answer):
    assert answer.status_code in (200, 400)
    assert answer.json()["data" if answer.status_code == 200 else "error"]


@settings(max_examples=200)
@given(st.builds(lambda *parts: json.dumps(parts[0] | parts[1]), ASKED, WRONG) | st.binary())
def test_no_generation_gives_a_500(http, body):
    assert_answered(http.post(GENERATE, content=body))


@settings(max_examples=150)
@given(
    st.sampled_from(["PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP"]),
    st.lists(st.tuples(st.integers(0, 150), st.integers(0, 255)), max_size=3),
    st.sampled_from(["image", "mask", "both", "twice"]),
    st.floats(0, 1) | st.floats(),
    st.none() | st.integers(0, 400),
)
def test_no_edit_gives_a_500(http, kind, damage, where, strength, cut):
    good = encoded(picture().resize((16, 16)), kind)
    bad = bytearray(good)
    for place, value in damage:
        bad[place % len(bad)] = value
    files = {
        "image": [("image", bytes(bad))],
        "mask": [("image", good), ("mask", bytes(bad))],
        "both": [("image", bytes(bad)), ("mask", bytes(bad))],
        "twice": [("image", good), ("mask", good), ("mask", good)],
    }
    form = {"prompt": "a", "strength": strength}
    request = http.build_request("POST", EDIT, files=files[where], data=form)
    kind = {"content-type": request.headers["content-type"]}
    assert_answered(http.post(EDIT, content=request.read()[:cut], headers=kind))


def test_a_web_page_cannot_use_a_server_that_has_no_key(http):
    for headers in ({"origin": "https://example.com"}, {"host": "example.com"}, {"origin": "null"}):
        assert http.post(GENERATE, json={"prompt": "a"}, headers=headers).status_code == 403


def test_it_is_ready_only_once_warm_and_a_key_guards_all_else(monkeypatch, demo):
    go, prepare = threading.Event(), Pipeline.prepare
    monkeypatch.setattr(Pipeline, "prepare", lambda *given: go.wait() and prepare(*given))
    monkeypatch.setenv("BYTEFUSION_API_KEY", "sesame")
    int8 = {"precision": "int8", "device": "cpu"}
    with running(ready=False, **int8) as http:
        try:
            assert [http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
            with pytest.raises(openai.InternalServerError, match="starting"):
                client_of(http, "sesame").images.generate(prompt=PROMPT)
        finally:
            go.set()
        wait_for(lambda: http.get("/ready").status_code == 200)
        assert [http.get(path).status_code for path in ("/metrics", "/v1/models")] == [401, 401]
        with pytest.raises(openai.AuthenticationError):
            client_of(http, "sesam").images.generate(prompt=PROMPT)
        answer = client_of(http, "sesame").images.generate(prompt=PROMPT, extra_body={"seed": 0})
    ours = demo(precision="int8")(PROMPT, steps=2).images[0]
    assert opened(answer.data[0].b64_json).tobytes() == ours.tobytes()


def test_fast_serves_its_one_schedule_and_fits_nothing_in_a_request(monkeypatch, expected):
    fast = {"steps": 6, "fast_calls": 3}
    with running(**QUICK, **fast, sizes="64x64", any_guidance=True) as http:
        pixels = {scale: expected(**fast, guidance_scale=scale) for scale in (0.5, 3)}
        monkeypatch.setattr("bytefusion.pipelines.fast_plan.Denoising", None)
        assert "steps 6;" in http.post(GENERATE, json={"prompt": "a", "steps": 7}).text
        for scale, own in pixels.items():
            asked = {"prompt": PROMPT, "seed": 0, "guidance_scale": scale}
            (image,) = http.post(GENERATE, json=asked).json()["data"]
            assert [opened(image["b64_json"]).tobytes()] == own


def test_what_the_operator_gets_wrong(http, cli):
    for words, cause in [
        ("--host 192.0.2.1", "needs an API key"),
        (f"--port {http.base_url.port}", "already in use"),
        ("--size 100x64", "multiple of 8"),
        ("--size big", "WIDTHxHEIGHT"),
        ("--named-lora ink", "NAME=PATH"),
        ("--named-lora ink=absent", "There is no LoRA"),
        ("--controlnet canny", "no control image"),
        ("--max-steps 3", "from 20 to 500"),
        ("--fast --max-steps 50", "Leave out --max-steps"),
        (f"--negative-prompt {'a,' * 80}", "longer than --max-prompt-tokens"),
    ]:
        result = cli("serve", "--model", "demo", "--port", 0, *words.split())
        assert result.exit_code and cause in result.output, words
    with pytest.raises(BytefusionError, match="no option 'sead'"):
        make_server("demo", port=0, sead=1)


@contextmanager
def start_server_process():
    words = "serve --model demo --backend torch --fp32 --size 64x64 --port 0"
    command = [sys.executable, Path(__file__).parents[2] / "cli.py", *words.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://[\d.:]+", next(x for x in server.stderr if "Ready" in x))[0]
            with httpx.Client(base_url=url, trust_env=False) as http:
                yield server, http
        finally:
            server.kill()


def is_listening(http):
    with socket.socket() as connection:
        return connection.connect_ex((http.base_url.host, http.base_url.port)) == 0


def test_sigterm_drains():
    with start_server_process() as (server, http):
        links = [sent(http, steps=60) for _ in range(3)]
        wait_for(lambda: metric(http, "queue") == 3)
        os.kill(server.pid, signal.SIGTERM)
        for link in links:
            with link, link.makefile("rb") as answer:
                head, body = answer.read().split(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200") and json.loads(body)["data"]
        assert server.wait(60) == 0


def test_a_second_signal_ends_all_requests():
    with start_server_process() as (server, http):
        connections = [start_upload(http, 1), *(sent(http, steps=100, n=10) for _ in range(2))]
        wait_for(lambda: metric(http, "queue") == 2)
        server.terminate()
        wait_for(lambda: not is_listening(http))
        server.terminate()
        assert [read_status(connection) for connection in connections] == [503] * 3
        assert server.wait(60) == 128 + signal.SIGTERM
