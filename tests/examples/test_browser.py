"""The page of examples/browser, and a model in an AudioWorklet, in headless Chromium."""

import math
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import monotensor as mt
from examples.browser import train
from tests.artifacts.emulated import need_programs


def _arc(x, y, across, down, start, stop):
    return [(x + across * math.cos(t), y + down * math.sin(t)) for t in np.radians(np.linspace(start, stop, 12))]


# Strokes on the canvas, of different sizes and in different places.
DRAWINGS = {
    0: [_arc(140, 140, 60, 95, -90, 270)],
    1: [[(200, 30), (198, 150)]],
    2: [[*_arc(130, 90, 50, 45, 190, 390), (80, 230), (195, 230)]],
    3: [[*_arc(90, 70, 35, 28, 200, 450), *_arc(90, 130, 40, 32, 270, 520)]],
    4: [[(140, 40), (70, 170), (210, 170)], [(175, 100), (160, 250)]],
    5: [[(200, 50), (100, 50), (95, 130), *_arc(135, 180, 60, 55, 240, 500)]],
    6: [[(160, 30), (110, 90), *_arc(140, 195, 55, 50, 180, -170)]],
    7: [[(80, 50), (200, 50), (120, 240)], [(100, 145), (210, 145)]],
    8: [_arc(140, 90, 45, 45, 90, 450), _arc(140, 185, 52, 50, -90, 270)],
    9: [[*_arc(135, 90, 50, 50, 0, 360), (185, 190), (160, 240), (100, 240)]],
}

WORKLET = """
import { loadSync } from "./build/echo/echo.js";
registerProcessor("echo", class extends AudioWorkletProcessor {
  constructor({ processorOptions }) { super(); this.model = loadSync(processorOptions.bytes); }
  process([[input]], [[out]]) { this.model.run(input, { out }); return true; }
});
"""
RENDER = """async () => {
  const context = new OfflineAudioContext(1, 3 * 128, 8000);
  const bytes = await (await fetch("build/echo/echo.wasm")).arrayBuffer();
  await context.audioWorklet.addModule("worklet.js");
  const ones = new ConstantSourceNode(context);
  ones.connect(new AudioWorkletNode(context, "echo", { processorOptions: { bytes } })).connect(context.destination);
  ones.start();
  return [...(await context.startRendering()).getChannelData(0)];
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the example in it, and a browser's page that shows it."""
    need_programs("chromium")
    folder = tmp_path_factory.mktemp("site") / "browser"
    shutil.copytree(Path(train.__file__).parent, folder, ignore=shutil.ignore_patterns("build"))
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        yield folder, browser.new_page(base_url=f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


def test_the_page_reads_what_is_drawn(site):
    folder, page = site
    page.goto("/")
    expect(page.locator("#status")).to_contain_text("run train.py first", timeout=60_000)
    mt.random.seed(0)
    assert train.main(folder / "build") > 0.93
    page.reload()
    expect(page.locator("#status")).to_have_text("Ready.", timeout=60_000)
    corner, read = page.locator("canvas").bounding_box(), []
    for strokes in DRAWINGS.values():
        page.get_by_text("Clear").click()
        assert page.locator("output").inner_text() == ""
        for stroke in strokes:
            for number, (x, y) in enumerate(stroke):
                page.mouse.move(corner["x"] + x, corner["y"] + y)
                if not number:
                    page.mouse.down()
            page.mouse.up()
        read.append(int(page.locator("output").inner_text()))
    assert sum(np.equal(read, list(DRAWINGS))) >= 9, read  # training rounds differently on each CPU


def test_an_audio_worklet_loads_a_model_from_bytes_and_keeps_its_state(site):
    (folder, page), last = site, mt.State(np.zeros(128, "float32"))

    def echo(block):
        last.value = (block + last.value) / 2
        return last.value

    mt.specialize(echo, mt.Spec((128,))).save(folder / "build", "echo", "wasm32")
    (folder / "worklet.js").write_text(WORKLET)
    page.goto("/")
    assert page.evaluate(RENDER) == np.repeat([0.5, 0.75, 0.875], 128).tolist()
