"""The page at `/`, in headless Chromium."""

import json
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

import primserve
from tests import harness
from tests.support import DIGITS, network, op

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
IMAGE = '<img src=x onerror="document.title=1">'
SCRIPT = "</script><script>document.title=1</script>"
BOLD = "<b>&amp;</b>"
MARKED = network(
    {IMAGE: ["batch", 2], "__proto__": ["batch", 2]},
    {"op": "Add", "name": SCRIPT, "inputs": [IMAGE, "__proto__"], "outputs": [BOLD]},
    outputs=[BOLD],
)
# Rows are mixed at each step, so that nothing fuses.
LONG = network(
    {"t0": [64, 64]},
    *(op("SoftMax", f"t{step}", f"t{step + 1}", axis=step % 2) for step in range(100)),
    outputs=["t100"],
)

# The time limit only keeps a failure from hanging.
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    shutil.copytree(DIGITS, folder / "digits")
    models = {
        "broken": harness.network([op(BOLD, "x", "y")]),
        "heavy": harness.HEAVY,
        "long": LONG,
        "marked": MARKED,
        IMAGE: harness.LOG,
    }
    for name, model in models.items():
        harness.save(folder / name, model)
    with harness.Server(folder) as running:
        harness.eventually(lambda: "loading" not in running.http.get("/models").text)
        yield running


@pytest.fixture
def visit(browser):
    """Opens a server's page, which may neither throw, break its policy nor call another host."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    # The browser also reports each failed request, which the page shows by itself.
    page.on("console", lambda m: m.text.startswith("Failed to load") or faults.append(m.text))

    def open_page(server, model=""):
        page.on("request", lambda r: r.url.startswith(server.url) or faults.append(r.url))
        page.goto(f"{server.url}/#{model}")
        return page

    yield open_page
    page.close()
    assert not faults


def send(page, status=200):
    page.get_by_role("button", name="Send", exact=True).click()
    expect(page.locator("#status")).to_contain_text(f"{status} after")
    return page.locator("#reply").text_content()


def test_it_shows_the_engine_the_models_and_a_stream(visit, site):
    page, (engine,) = visit(site), site.http.get("/engines").json()["engines"]
    steps = site.http.get("/models/digits/stream").json()["primitives"]
    expect(page.locator("#steps tr")).to_have_count(len(steps))
    expect(page.locator("#engine")).to_contain_text(
        f"{primserve.__version__} · CPU · {engine['isa']}"
    )
    states = page.locator("#models small").all_text_contents()
    assert states == ["failed", "failed", "ready", "ready", "ready", "ready"]
    assert "version 1 · f32 · " in page.locator("#facts").text_content()
    assert "f32 [batch, 1, 8, 8]" in page.locator("#tensors").text_content()
    for row, step in zip(page.locator("#steps tr").all_text_contents(), steps, strict=True):
        for fact in (step["primitive"], step["implementation"], *step["layouts"].values()):
            assert fact in row
    assert "relu" in page.locator(".fused").all_text_contents()


def test_bars_and_rates_follow_the_times_for_the_sizes_asked(visit, site):
    page = visit(site, "heavy")
    expect(page.locator("#steps tr")).to_have_count(3)
    page.get_by_label("n", exact=True).fill("200")
    with page.expect_response("**/stream?dim=n%3D200") as asked:
        page.get_by_role("button", name="Time it").click()
    times = [step["milliseconds"] for step in asked.value.json()["primitives"]]
    expect(page.locator("#steps tr")).to_have_count(3)
    widths = [bar.bounding_box()["width"] for bar in page.locator(".bar").all()]
    assert widths == pytest.approx([max(widths) * time / max(times) for time in times], abs=1.1)
    rate = page.locator("#steps tr:nth-child(2) td:last-child").text_content()
    assert float(rate) == pytest.approx(2 * 200**3 / times[1] / 1e6, abs=0.051)
    page.get_by_label("Slowest first").check()
    order = page.locator("#steps td:first-child").all_text_contents()
    assert [times[int(number) - 1] for number in order] == sorted(times, reverse=True)
    assert json.loads(send(page)) == {"outputs": {"y": [[200**2]] * 200}}


def test_a_request_may_be_typed_or_a_file(visit, site):
    page = visit(site, "digits")
    expect(page.locator("#body")).not_to_be_empty()
    page.locator("#body").fill('{"inputs": {"imag": [1]}}')
    assert "did you mean 'image'" in send(page, 400)
    page.locator("#file").set_input_files(DIGITS / "request.json")
    expect(page.locator("#status")).to_contain_text("200 after")
    (row,) = json.loads(page.locator("#reply").text_content())["outputs"]["probabilities"]
    assert row.index(max(row)) == 2


def test_a_large_sample_is_sent_unshown_and_a_refused_size_is_explained(visit, site):
    page = visit(site, "marked")
    for size, element, text in (("999999999", "#stream-fault", "limit"), ("5000", "#total", "ms")):
        page.get_by_label("batch").fill(size)
        page.get_by_role("button", name="Time it").click()
        expect(page.locator(element)).to_contain_text(text)
    expect(page.locator("#body")).to_be_empty()
    assert send(page).endswith("more characters")


def test_names_stay_text(visit, site):
    page = visit(site, "marked")
    expect(page.locator("#steps")).to_contain_text(SCRIPT)
    expect(page.locator("#tensors")).to_contain_text(IMAGE)
    assert json.loads(send(page)) == {"outputs": {BOLD: [[2, 2]]}}
    assert page.locator("img, b, main script").count() == 0
    for model, reason in (("broken", BOLD), (IMAGE, "cannot name a model")):
        page.get_by_role("link", name=model).click()
        expect(page.locator("#reason")).to_contain_text(reason)
        expect(page.locator("#stream")).to_be_hidden()
        assert page.locator("img, b, main script").count() == 0
    assert page.title() == "primserve"


def test_the_policy_would_stop_markup(browser, site):
    assert "unsafe" not in site.http.get("/").headers["content-security-policy"]
    page = browser.new_page()
    page.goto(site.url)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("() => { document.body.innerHTML = '<b>' }")
    page.close()


def test_a_long_stream_fits_a_phone(visit, site):
    page = visit(site, "long")
    page.set_viewport_size({"width": 340, "height": 700})
    expect(page.locator("#steps tr")).to_have_count(100)
    for element in ("html", "#chart"):
        assert page.locator(element).evaluate("node => node.scrollWidth - node.clientWidth") == 0


def test_it_asks_for_a_key_and_notices_a_first_model_and_its_precision(visit, tmp_path):
    dense = harness.network([op("MatMul", "x w", "y")], shape=("batch", 1), w=[[257.5]])
    with harness.Server(tmp_path, "--api-key", "sesame", "--fpmath", "bf16") as server:
        page = visit(server)
        for key, element, text in (("no", "#trouble", "refused"), ("sesame", "#empty", "curl")):
            expect(page.locator("main")).to_be_hidden()
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator(element)).to_contain_text(text)
        server.http.put("/models/dense", json=dense, headers={"x-api-key": "sesame"})
        page.get_by_role("button", name="Refresh").click()
        expect(page.locator("#body")).not_to_be_empty()
        expect(page.locator("#facts")).to_contain_text("version 1 · bf16 · ")
        assert json.loads(send(page)) == {"outputs": {"y": [[258]]}}  # the nearest in 8 bits
    page.get_by_role("button", name="Refresh").click()
    expect(page.locator("#trouble")).to_have_text("The server does not answer.")


def test_it_offers_the_models_own_request_and_says_what_came_of_it(visit, site):
    page = visit(site, "digits")
    page.set_viewport_size({"width": 900, "height": 500})
    expect(page.locator("#body")).to_have_value((DIGITS / "request.json").read_text())
    expect(page.locator("#steps tr")).not_to_have_count(0)
    send(page)
    label = (DIGITS / "labels.txt").read_text().split("\n")[2]  # the request is a picture of a 2
    expect(page.locator("#answer")).to_contain_text(f"[1, 10] is largest at {label} (")
    expect(page.locator("#reply")).to_be_in_viewport()


def test_a_size_is_sent_without_being_timed_and_a_long_reply_can_be_saved(visit, site):
    page = visit(site, "marked")
    expect(page.locator("#body")).not_to_be_empty()
    page.get_by_label("batch").fill("3000")
    assert send(page).endswith("more characters")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the reply").click()
    assert json.loads(download.value.path().read_text()) == {"outputs": {BOLD: [[2, 2]] * 3000}}


def test_switching_models_keeps_the_focus_and_what_was_typed(visit, site):
    page = visit(site, "heavy")
    expect(page.locator("#body")).not_to_be_empty()
    page.locator("#body").fill('{"inputs": {"x": [["a"]], "\\"": 1}}')
    for model in "digits", "heavy":
        page.get_by_role("link", name=model).press("Enter")
        expect(page.locator("#name")).to_have_text(model)
        expect(page.get_by_role("link", name=model)).to_be_focused()
    assert send(page, 400).startswith("the model has no input '\"'")


def test_a_server_that_hangs_is_reported_until_it_answers_again(visit, site):
    page = visit(site)
    expect(page.locator("#steps tr")).not_to_have_count(0)
    site.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#trouble")).to_have_text("The server does not answer.")
    finally:
        site.process.send_signal(signal.SIGCONT)
    expect(page.locator("#trouble")).to_be_empty()


def test_the_reference_loads_nothing_from_elsewhere(visit, site):
    page = visit(site)
    page.goto(f"{site.url}/docs")
    expect(page.locator('[data-path="/models/{name}/infer"]')).to_be_visible()
