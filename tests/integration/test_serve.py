import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
import uvicorn
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from support.samples import generate_classification_rows
from support.task_rows import TASK_VARIANTS
from support.waiting import TIMEOUT_SECONDS, wait_until

import clozekit
from clozekit import ClozekitError
from clozekit.commands.serve import build_model_app
from clozekit.schemas.options import ServeOptions


def send_request(port, path="/predict", body=None, headers=None):
    """Return the status and the decoded body. A dict `body` is sent as JSON; bytes or chunks are sent unchanged."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)) as connection:
        method, payload = "GET" if body is None else "POST", json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, payload, headers or {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.getheader("Content-Type") else text


def get_queue_size(port):
    return send_request(port, "/health")[1]["queue_rows"]


@contextmanager
def run_server(model, **limits):
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(
        uvicorn.Config(build_model_app(model, ServeOptions(model="-", **limits)), log_level="critical")
    )
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield listener.getsockname()[1]
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(params=[*TASK_VARIANTS, "fill-mask", "embed"])
def task_model(request, get_finetuned_directory, pretrained_directory):
    variant = request.param
    return clozekit.load(
        get_finetuned_directory(variant) if variant in TASK_VARIANTS else pretrained_directory, embed=variant == "embed"
    )


def test_responses_match_predict_and_the_openapi_schemas(task_model):
    example_rows = task_model.task.build_example_rows(task_model.columns)[2:6]
    rows = [row | {"id": index} for index, row in enumerate(example_rows)]
    input_schema = task_model.task.get_input_schema(task_model.columns)
    with run_server(task_model) as port:
        assert send_request(port, body={"inputs": rows}) == (200, {"results": task_model.predict(rows)})
        schemas = send_request(port, "/openapi.json")[1]["components"]["schemas"]
        assert set(task_model.predict(rows[0])) <= set(schemas["Result"]["properties"])
        assert set(rows[0]) <= set(schemas[input_schema.__name__]["properties"])


def test_demo_page_renders_a_prediction_for_every_task(task_model, open_browser_page):
    expected = task_model.predict(task_model.task.build_example_rows(task_model.columns)[0], top_k=5)
    with (
        run_server(task_model) as port,
        open_browser_page(url := f"http://127.0.0.1:{port}/") as (page, browser_events),
    ):
        page.click("button")
        page.wait_for_selector("#result p")
        assert page.locator(".error").all_text_contents() == []
        assert page.text_content("#result")
        assert not re.search(r"undefined|NaN|\[object", page.text_content("#result"))
        assert list(json.loads(page.text_content("pre"))["results"][0]) == list(expected)
        assert browser_events == [url, f"{url}predict"]
        scored_entities = [entity for entity in expected.get("entities", ()) if "score" in entity]
        candidates = [] if "answer" in expected else expected.get("candidates", [])
        displayed_scores = page.locator(".score > span").all_text_contents()
        assert all(f"{item['score']:.3f}" in displayed_scores for item in [*scored_entities, *candidates])
        tokens = [candidate["token"] for candidate in candidates if "token" in candidate]
        assert page.locator(".score mark").all_text_contents() == tokens
        page.set_viewport_size({"width": 360, "height": 640})
        page.goto(f"{url}docs")
        assert all(text in page.inner_text("body") for text in ["POST /predict", "GET /health", "top_k", *expected])
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert browser_events[2:] == [f"{url}docs"]


def test_demo_page_reports_blank_input_and_a_slow_or_stopped_server(exported_directory, open_browser_page):
    with ExitStack() as server_stack:
        port = server_stack.enter_context(run_server(clozekit.load(exported_directory)))
        with open_browser_page(url := f"http://127.0.0.1:{port}/") as (page, browser_events):
            for blank_text in ("", " \n\u3000\u200b"):
                page.fill("[name=text]", blank_text)
                page.click("button")
                assert page.text_content("#result") == 'Enter some text in the field "text".'
            assert browser_events == [url]
            page.fill("[name=text]", "arroz")
            page.click("button")
            page.wait_for_selector(".score")

            pending_routes = []
            page.route("**/predict", lambda route: pending_routes.append(route), times=1)
            page.click("button")
            wait_until(lambda: page.is_disabled("button") and pending_routes)
            assert (page.text_content("[role=status]"), page.text_content("#result")) == ("Predicting…", "")
            pending_routes[0].fulfill(status=502, body="Bad Gateway")
            assert "HTTP status 502" in page.text_content(".error")

            server_stack.close()
            page.click("button")
            assert "The server cannot be reached" in page.text_content(".error")
            assert (page.is_enabled("button"), page.is_hidden("details")) == (True, True)


def test_top_k_applies_to_its_request_only(exported_directory):
    model = clozekit.load(exported_directory)
    with run_server(model) as port:
        for top_k in (2, None):
            response = send_request(port, body={"inputs": "arroz", "top_k": top_k})
            assert response == (200, {"results": model.predict(["arroz"], top_k)})
        assert {send_request(port, body={"inputs": "a", "top_k": top_k})[0] for top_k in (0, 21, True, "2")} == {422}


def test_invalid_and_oversized_bodies_are_rejected_and_counted(exported_directory):
    with run_server(clozekit.load(exported_directory), max_body_bytes=1000, max_text_length=50, max_rows=3) as port:
        for body, expected_status, expected_detail in [
            ({"inputs": "a" * 2000}, 413, "over 1,000 bytes"),
            (iter([b'{"inputs": "', b"a" * 2000, b'"}']), 413, "over 1,000 bytes"),
            ({"inputs": ["a", "😀" * 51]}, 422, "input 2 has 51 characters"),
            ({"inputs": ["a"] * 4}, 422, "at most 3 items"),
            ({"inputs": []}, 422, "at least 1 item"),
            ({"inputs": [{"txt": "a"}]}, 422, "body.inputs.0.text: Field required"),
            ({"inputs": [7]}, 422, "expected a string or an object"),
            ({"text": "a"}, 422, "body.inputs: Field required"),
            (b'{"inputs": NaN}', 422, "expected a string"),
            (b'{"inputs": "\\ud800"}', 422, "surrogate"),
            (b'{"\\ud800": 1}', 422, ""),
            (b'{"inputs": ', 422, "not JSON at character 12: Expecting value"),
            (b"\xff\xfe\xfd", 400, ""),
        ]:
            status, response = send_request(port, body=body)
            assert (status, expected_detail in response["detail"]) == (expected_status, True), response
        assert "Content-Type" in send_request(port, body=b"{}", headers={"Content-Type": "text/plain"})[1]["detail"]
        assert [send_request(port, body={"inputs": text})[0] for text in ("", "😀" * 50)] == [200, 200]
        assert send_request(port, "/health") == (200, {"status": "ok", "task": "classify", "queue_rows": 0})
        families = text_string_to_metric_families(send_request(port, "/metrics")[1])
        samples = [
            sample for family in families for sample in family.samples if sample.name == "clozekit_requests_total"
        ]
        request_counts = {sample.labels["status"]: sample.value for sample in samples}
        assert request_counts == {"200": 2, "400": 1, "413": 2, "422": 11}


def test_excessive_combining_marks_are_rejected(exported_directory):
    with run_server(clozekit.load(exported_directory)) as port:
        status, response = send_request(port, body={"inputs": "a" + "\u0301\u0316" * 501})
    assert (status, "1,000 combining marks" in response["detail"]) == (422, True)


def test_queued_requests_are_batched_and_fail_independently(pretrained_directory, monkeypatch):
    model, is_released, batch_sizes = clozekit.load(pretrained_directory), threading.Event(), []
    predict_rows, decode_prediction = model.predict_rows, type(model.task).decode_prediction

    def predict_after_release(rows):
        batch_sizes.append(len(rows))
        is_released.wait()
        return predict_rows(rows)

    def decode_or_raise(task, encoded, logits):
        if "crash" in encoded.record.text:
            raise RuntimeError("simulated failure")
        return decode_prediction(task, encoded, logits)

    monkeypatch.setattr(model, predict_rows.__name__, predict_after_release)
    monkeypatch.setattr(type(model.task), "decode_prediction", decode_or_raise)
    texts = ["first [MASK]", "el [MASK]", "no mask", "crash [MASK]", "[MASK] pan"]
    with run_server(model, max_queue=5) as port, ThreadPoolExecutor(5) as pool:
        futures = []
        for text in texts:
            futures.append(pool.submit(send_request, port, body={"inputs": text}))
            wait_until(lambda: get_queue_size(port) == len(futures) and batch_sizes)
        overflow_status = send_request(port, body={"inputs": "overflow [MASK]"})[0]
        is_released.set()
        responses = [future.result() for future in futures]
        assert send_request(port, body={"inputs": "after [MASK]"})[0] == 200
    assert (overflow_status, batch_sizes[:2]) == (429, [1, 4])
    assert [status for status, _ in responses] == [200, 200, 422, 500, 200]
    assert responses[4][1]["results"][0]["candidates"][0]["text"].endswith(" pan")


def test_serve_binds_to_loopback_validates_host_and_drains_on_sigterm(exported_directory):
    command = [
        sys.executable,
        "-m",
        "clozekit",
        "serve",
        exported_directory,
        "--port",
        "0",
        "--allow-host",
        "models.test",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(4) as pool:
        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)", process.stderr.readline())[1])
            hosts = ["localhost:1", "[::1]:1", "models.test", "other.test"]
            assert [send_request(port, "/health", headers={"Host": host})[0] for host in hosts] == [200, 200, 200, 400]
            with pytest.raises(ClozekitError, match="Choose another --port"):
                clozekit.serve(exported_directory, port=port)
            texts = [" ".join(row["text"] for row in generate_classification_rows(60, seed)) for seed in range(100)]
            futures = [pool.submit(send_request, port, body={"inputs": texts}) for _ in range(4)]
            wait_until(lambda: get_queue_size(port) + 100 * sum(future.done() for future in futures) >= 400)
        finally:
            process.send_signal(signal.SIGTERM)
        assert [len(future.result()[1]["results"]) for future in futures] == [100] * 4
        assert process.stderr.read() == ""


@pytest.mark.parametrize(("variant", "field"), [("tag", "text"), ("qa", "context")])
def test_demo_page_highlights_spans_after_emoji_and_markup(get_finetuned_directory, variant, field, open_browser_page):
    model, text = (
        clozekit.load(get_finetuned_directory(variant)),
        "😀👩\u200d🔬 <img src=x onerror=alert(1)> el año de arroz hoy",
    )
    prediction = model.predict({"text": text} if variant == "tag" else {"question": "de hoy", "context": text})
    expected = [entity["text"] for entity in prediction["entities"]] if variant == "tag" else [prediction["answer"]]
    assert "arroz" in expected
    with run_server(model) as port, open_browser_page(f"http://127.0.0.1:{port}/", width=360) as (page, browser_events):
        page.fill(f"[name={field}]", text)
        if variant == "qa":
            page.fill("[name=question]", "de hoy")
        page.click("button")
        assert page.text_content("#highlighted") == text
        assert page.locator("mark").all_text_contents() == expected
        assert page.locator("img").count() == 0
        page.set_viewport_size({"width": 360, "height": 400})
        page.fill(f"[name={field}]", "el año de " * 60 + text)
        page.click("button")
        for selector in ("mark", ".score") if variant == "qa" else ("mark",):
            expect(page.locator(selector).first).to_be_in_viewport()
        page.fill(f"[name={field}]", "a" * 30_000)
        page.click("button")
        assert "the limit is 20,000" in page.text_content(".error")
        assert {event.rpartition("/")[2] for event in browser_events} == {"", "predict"}


def test_validation_error_names_the_field_and_includes_a_valid_body(get_finetuned_directory):
    row = {"text": "Ana vive en Lima", "subject": {"word": "Ana"}, "object": "Lima"}
    with run_server(clozekit.load(get_finetuned_directory("relation"))) as port:
        error, valid_body = send_request(port, body={"inputs": row})[1]["detail"].split(" A valid body is ")
        assert error == "body.inputs.subject.word: Extra inputs are not permitted."
        assert send_request(port, body=json.loads(valid_body))[0] == 200


def test_demo_page_marks_nested_and_crossing_spans(get_finetuned_directory, open_browser_page):
    spans = [(0, 6, "a"), (0, 2, "b"), (1, 4, "c"), (5, 9, "d"), (6, 7, "e")]
    entities = [{"start": start, "end": end, "label": label, "text": "", "score": 1} for start, end, label in spans]
    model = clozekit.load(get_finetuned_directory("nested"))
    with run_server(model) as port, open_browser_page(f"http://127.0.0.1:{port}/") as (page, _):
        page.route("**/predict", lambda route: route.fulfill(json={"results": [{"entities": entities}]}))
        page.fill("[name=text]", "😀123456789")
        page.click("button")
        assert page.text_content("#highlighted") == "😀123456789"
        marks = page.locator("mark").evaluate_all("marks => marks.map(mark => [mark.textContent, mark.dataset.label])")
    assert marks == [["😀12345", "a"], ["😀1", "b"], ["1", None], ["23", "c"], ["5", None], ["678", "d"], ["6", "e"]]


def test_server_and_demo_page_abstain_below_min_score(exported_directory, open_browser_page):
    model = clozekit.load(exported_directory, min_score=1)
    with run_server(model) as port, open_browser_page(f"http://127.0.0.1:{port}/") as (page, _):
        (prediction,) = send_request(port, body={"inputs": "el pan"})[1]["results"]
        assert model.task.output_schema.model_validate(prediction).label is None
        page.click("button")
        assert page.text_content("#result .muted") == "No label: every score is below --min-score."
        assert page.locator(".score").count() == 3


def test_explain_applies_to_its_request_and_has_a_row_limit(exported_directory):
    model = clozekit.load(exported_directory)
    with run_server(model, max_explain_rows=2) as port:
        expected = {"results": model.predict(["el pan", ""], explain=True)}
        assert send_request(port, body={"inputs": ["el pan", ""], "explain": True}) == (200, expected)
        assert send_request(port, body={"inputs": ["pan"] * 3}) == (200, {"results": model.predict(["pan"] * 3)})
        assert "attributions" in send_request(port, "/openapi.json")[1]["components"]["schemas"]["Result"]["properties"]
    with run_server(model.with_explain(True), max_explain_rows=2) as port:
        assert send_request(port, body={"inputs": ["el pan", ""]}) == (200, expected)
        status, body = send_request(port, body={"inputs": ["pan"] * 3})
        assert (status, "the limit with explain is 2" in body["detail"]) == (422, True)
        assert send_request(port, body={"inputs": ["pan"] * 3, "explain": False})[0] == 200


def test_explain_is_rejected_for_a_masked_language_model(pretrained_directory):
    with run_server(clozekit.load(pretrained_directory)) as port:
        status, body = send_request(port, body={"inputs": "el [MASK]", "explain": True})
        assert (status, "the task is fill-mask" in body["detail"]) == (422, True)
        assert "checkbox" not in send_request(port, "/")[1]


def test_demo_page_shades_the_words_of_a_pair(get_finetuned_directory, open_browser_page):
    model, row = clozekit.load(get_finetuned_directory("similarity")), {"text": "😀 <b>el arroz", "text2": "ご飯 gol"}
    prediction = model.predict(row, explain=True)
    words = prediction["attributions"] + prediction["attributions2"]
    with run_server(model) as port, open_browser_page(f"http://127.0.0.1:{port}/") as (page, _):
        for name, text in row.items():
            page.fill(f"[name={name}]", text)
        page.check("[name=explain]")
        page.click("button")
        expect(page.locator(".attributions")).to_have_text(list(row.values()))
        assert page.locator("mark").all_text_contents() == [word["text"] for word in words]
        colors = page.locator("mark").evaluate_all("marks => marks.map(mark => getComputedStyle(mark).backgroundColor)")
    max_score = max(abs(word["score"]) for word in words)
    for word, color in zip(words, colors, strict=True):
        red, _, blue, opacity = map(float, re.findall(r"[\d.]+", color))
        assert opacity * (1 if blue > red else -1) == pytest.approx(0.55 * word["score"] / max_score, abs=0.01)
