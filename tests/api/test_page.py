"""The page at `/`, in headless Chromium."""

import json
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

import primserve
from tests import harness
from tests.api.task_models import LONG as LONG_TEXT
from tests.api.task_models import TEXTS, picture, unit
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
        own = server.url, f"blob:{server.url}"
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        page.goto(f"{server.url}/#{model}")
        return page

    yield open_page
    page.close()
    assert not faults


def send(page, status=200):
    page.get_by_role("button", name="Send", exact=True).click()
    expect(page.locator("#status")).to_contain_text(f"{status} after")
    return page.locator("#reply" if status == 200 else "#fault").text_content()


def scores(page):
    """The names and values beside the bars, whose lengths must follow those values."""
    rows = page.locator(".scores li").evaluate_all(
        """(rows) => rows.map(({ children: [name, track, data] }) =>
            [name.textContent, +data.value, track.firstChild.offsetWidth, track.offsetWidth])"""
    )
    full = max(1, *(abs(row[1]) for row in rows))
    for _, value, bar, track in rows:
        assert bar == pytest.approx(track * abs(value) / full, abs=2)
    return {name: value for name, value, *_ in rows}


def assert_ranked(found, expected):
    assert list(found) == sorted(expected, key=expected.get, reverse=True)
    assert found == pytest.approx(expected, abs=1e-5)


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
    widths = [bar.bounding_box()["width"] for bar in page.locator("#steps .bar").all()]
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
    assert page.locator("img:not(#preview), b, main script").count() == 0
    for model, reason in (("broken", BOLD), (IMAGE, "cannot name a model")):
        page.get_by_role("link", name=model).click()
        expect(page.locator("#reason")).to_contain_text(reason)
        expect(page.locator("#stream")).to_be_hidden()
        assert page.locator("img:not(#preview), b, main script").count() == 0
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
    (row,) = json.loads(send(page))["outputs"]["probabilities"]
    labels = (DIGITS / "labels.txt").read_text().split("\n")
    assert next(iter(scores(page))) == labels[2]  # the request is a picture of a 2
    assert_ranked(scores(page), {labels[row.index(v)]: v for v in sorted(row)[-5:]})
    expect(page.locator("#answer")).to_be_in_viewport(ratio=1)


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


def test_an_embedder_compares_texts(visit, task_server, oracle):
    page = visit(task_server, "embedder")
    page.get_by_label("Text", exact=True).fill(LONG_TEXT)
    page.get_by_label("Compare it with").fill("\n\n".join(TEXTS))
    assert "tokens" in send(page, 400)
    page.get_by_label("Cut long texts").check()
    send(page)
    page.get_by_label("Text", exact=True).fill("a cat")
    with page.expect_response("**/v1/embeddings"):
        page.keyboard.press("Control+Enter")
    expect(page.locator(".scores li")).to_have_count(len(TEXTS))
    first, *others = unit(oracle.vectors(["a cat", *TEXTS]))
    assert_ranked(scores(page), dict(zip(TEXTS, others @ first, strict=True)))


def test_a_ranking_and_labels_stay_text_and_fit_a_phone(visit, task_server, oracle):
    page, documents = visit(task_server, "reranker"), [BOLD, "a" * 40, *TEXTS]
    page.set_viewport_size({"width": 340, "height": 600})
    page.get_by_label("Query").fill("a cat")
    page.get_by_label("Documents").fill("\n".join(documents))
    send(page)
    expected = dict(zip(documents, oracle.relevance("a cat", documents), strict=True))
    assert_ranked(scores(page), expected)
    assert page.locator("html").evaluate("node => node.scrollWidth - node.clientWidth") == 0

    page.get_by_role("link", name="sentiment").click()
    expect(page.locator("#answer")).to_be_empty()
    page.get_by_label("Text", exact=True).fill("a dog")
    send(page)
    assert_ranked(scores(page), oracle.moods("a dog"))
    assert page.locator("b").count() == 0
    page.get_by_role("link", name="reranker").click()
    expect(page.get_by_label("Query")).to_have_value("a cat")


def test_entities_are_marked_in_their_text(visit, task_server):
    page, text = visit(task_server, "entities"), f"\U0001f408\U0001f408 {BOLD} a b c d e f g h"
    page.get_by_label("Text", exact=True).fill(text)
    (entities,) = json.loads(send(page))["results"]
    marks = page.locator("mark").all_text_contents()
    assert marks == [text[each["start"] : each["end"]] + each["label"] for each in entities] != []
    page.locator("mark small").evaluate_all("nodes => nodes.forEach((node) => node.remove())")
    assert page.locator(".marked").text_content() == text


def test_an_image_may_be_chosen_or_dropped(visit, task_server):
    def expected(image):
        reply = task_server.http.post("/models/pictures/classify?top_k=5", content=image)
        return {each["label"]: each["score"] for each in reply.json()["results"][0]}

    page, chooser = visit(task_server, "pictures"), "Drop an image"
    for image, element in (b"no image", "#fault"), (picture(0), "#answer"):
        file = {"name": "a.png", "mimeType": "image/png", "buffer": image}
        page.get_by_label(chooser).set_input_files(file)
        expect(page.locator(element)).not_to_be_empty()
    assert_ranked(scores(page), expected(picture(0)))
    expect(page.locator("#preview")).to_have_js_property("naturalWidth", 50)
    transfer = page.evaluate_handle(
        """(bytes) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "b.png"));
            return transfer;
        }""",
        list(picture(1)),
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})
    expect(page.locator("#status")).to_contain_text("200 after")
    assert_ranked(scores(page), expected(picture(1)))


def test_the_reference_loads_nothing_from_elsewhere(visit, site):
    page = visit(site)
    page.goto(f"{site.url}/docs")
    expect(page.locator('[data-path="/models/{name}/infer"]')).to_be_visible()


def test_the_chat_box_streams_and_text_stays_text(visit, chat_server):
    page, bodies = visit(chat_server, "thinking"), []
    # The model is random, so the request is steered to an answer that looks like markup.
    form = {"type": "json_schema", "json_schema": {"schema": {"const": IMAGE}}}
    steering = {"response_format": form, "chat_template_kwargs": {"enable_thinking": False}}

    def steer(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | steering))

    page.route("**/v1/chat/completions", steer)
    for turns, text in ((2, SCRIPT), (4, BOLD)):
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("#turns li")).to_have_count(turns)
        expect(page.locator("#chat-status")).to_contain_text("tokens")
    said = [SCRIPT, json.dumps(IMAGE), BOLD, json.dumps(IMAGE)]
    assert page.locator("#turns li").all_text_contents() == said
    assert [each["content"] for each in bodies[-1]["messages"]] == said[:3]
    assert page.title() == "primserve"

    page.get_by_label("Message").fill("long " * 2000)
    page.keyboard.press("Enter")
    expect(page.locator("#chat-fault")).to_contain_text("tokens")
    expect(page.get_by_label("Message")).to_have_value("long " * 2000)
    expect(page.locator("#turns li")).to_have_count(4)
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#turns li")).to_have_count(0)
