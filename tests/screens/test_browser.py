"""The viewer's page and the report, in headless Chromium."""

import dataclasses
import io
import shutil
import subprocess
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from crew import Stepper, Walks
from films import BLUE, RED, Flipped, looks
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from rigs import RLMESH

import rlmesh

QUIET = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, errors = browser.new_page(), []
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        yield page
        browser.close()
    assert not errors


@pytest.fixture
def watched(tmp_path):
    """A run of endless episodes, and the address of its viewer."""
    endless = '{"steps": 99999, "pause": 0.01}'
    command = [*RLMESH, "run", "films:Flipped", "films:make_env", "--env-kwargs", endless]
    command += ["--seeds", "0..9", "--view", "http:0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as child:
        yield child, child.stderr.readline().split()[-1]
        child.kill()


def colour_near_the_top(element):
    shot = np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB"))
    return shot[len(shot) * 2 // 5, shot.shape[1] // 2]


def test_the_page_follows_a_run_and_drives_it(page, watched):
    (child, address), asked = watched, []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(address)

    expect(page.locator("figcaption").first).to_have_text("render, 32x32")
    expect(page.locator("#success")).to_have_text("yes")
    expect(page.locator("#step")).not_to_have_text(page.locator("#step").inner_text())
    page.get_by_role("button", name="image/primary").click()
    expect(page.locator("figcaption").first).to_have_text("image/primary, 64x48")
    assert looks([colour_near_the_top(image) for image in page.locator("img").all()], [RED, BLUE])
    page.keyboard.press("m")
    expect(page.locator("img")).to_have_count(1)
    page.get_by_role("button", name="Next episode").click()
    expect(page.locator("#title")).to_contain_text("seed 1")
    page.keyboard.press("Escape")

    expect(page.locator("#status")).to_have_text("The run has ended")
    assert (child.wait(10), child.stdout.readline().split()[1]) == (1, "2")
    assert all(url.startswith((address, "data:")) for url in asked)


def test_another_site_cannot_drive_it(page, watched):
    (child, address), site = watched, HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=site.serve_forever, daemon=True).start()
    page.goto(f"http://127.0.0.1:{site.server_port}/nothing")

    outcomes = page.evaluate(
        """(address) => Promise.allSettled([
            fetch(address + "key", {method: "POST", headers: {"X-Key": "q"}}),
            fetch(address + "state"),
            fetch(address + "key", {method: "POST", mode: "no-cors", headers: {"X-Key": "q"}}),
        ]).then((all) => all.map((one) => one.status))""",
        address,
    )

    site.shutdown()
    site.server_close()
    assert outcomes[:2] == ["rejected"] * 2
    page.goto(address)
    expect(page.locator("#step")).not_to_have_text(page.locator("#step").inner_text())
    assert child.poll() is None


def column(page, number):
    return page.locator(f"#episodes td:nth-child({number})").all_inner_texts()


def test_a_report_stands_alone_and_plays_its_videos(page, cli, tmp_path):
    rlmesh.run(Flipped, "films:make_env", seeds=range(4), video="failures", out=tmp_path / "run")
    cli("report", "run", "--out", "sent.html")
    shutil.rmtree(tmp_path / "run")

    page.goto((tmp_path / "sent.html").as_uri())

    expect(page.locator(".card")).to_contain_text("50.0%")
    expect(page.locator("details").first).to_contain_text("float32")
    expect(page.locator("body")).to_contain_text("model.predict")
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
    page.select_option("#outcome", "video")
    assert column(page, 2) == ["1", "3"]
    page.get_by_role("button", name="image_primary").first.click()
    page.wait_for_function("() => document.querySelector('video').currentTime > 0")
    assert looks(colour_near_the_top(page.locator("video")), RED)


def test_a_report_compares_two_suites_and_sorts_and_keeps_names_as_text(page, tmp_path):
    name = "</script><img src=x onerror=alert(1)> $\\frac$ 机器人"
    suites = [
        rlmesh.run_suite(
            Stepper.from_config(gain=gain), {name: Walks, "two": Walks}, seeds=range(30)
        )
        for gain in (1, 0)
    ]
    broken = dataclasses.replace(suites[0][name].episodes[0], error=name, reward=float("nan"))
    suites[0] = rlmesh.SuiteResult(
        {**suites[0], name: rlmesh.RunResult((broken, *suites[0][name].episodes[1:]))}
    )
    rlmesh.write_report(suites, tmp_path / "report.html")

    page.goto((tmp_path / "report.html").as_uri())

    expect(page.locator("#verdict")).to_have_text(rlmesh.compare(*suites).sentence)
    assert (column(page, 1)[0], column(page, 8)[0]) == (f"run 1: {name}", name)
    rewards = sorted(e.reward for suite in suites for run in suite.values() for e in run.scored)
    for expected in (rewards, rewards[::-1]):
        page.get_by_role("button", name="reward").click()
        assert list(map(float, column(page, 5))) == pytest.approx(expected[:25], rel=1e-5)
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#count")).to_have_text("26 to 50 of 120")
