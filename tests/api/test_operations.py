from tests.harness import refusal, times


def test_metrics_count_by_model(server):
    server.http.put("/models/counted", json=times(2))
    for rows in (1, 3, 8):
        server.infer("counted", x=[[1]] * rows)
    refusal(server.infer("counted", x=[1]), 400)

    def metric(name, **labels):
        return server.metric(name, model="counted", version="1", **labels)

    assert (metric("requests_total"), metric("errors_total", status="400")) == (4, 1)
    assert (metric("batch_size_count"), metric("batch_size_sum")) == (3, 12)
    assert [metric("batch_size_bucket", le=le) for le in ("1.0", "2.0", "4.0", "8.0")] == [
        1,
        1,
        2,
        3,
    ]
    assert metric("queue_seconds_count") == metric("compute_seconds_bucket", le="+Inf") == 3
    assert metric("request_seconds_sum") > metric("compute_seconds_sum") > 0
    assert metric("model_memory_bytes", kind="weights") > 0
    assert server.metric("model_ready", model="counted") == 1

    server.http.delete("/models/counted")
    assert metric("requests_total") is None
    assert server.metric("model_ready", model="counted") == 0


def test_a_request_id_links_the_reply_to_the_log(server):
    made = [server.infer("double", x=[1]).headers["x-request-id"] for _ in range(2)]
    assert made[0] != made[1]
    (line,) = [line for line in server.logs() if line.get("request_id") == made[0]]
    assert (line["route"], line["status"]) == ("POST /models/double/infer", 400)
    assert "expected shape" in line["error"]
    for path in ("/version", "/nowhere"):
        assert (
            server.http.get(path, headers={"x-request-id": "mine"}).headers["x-request-id"]
            == "mine"
        )


def test_a_callers_text_stays_text(server):
    before = server.metric("errors_total", model="", version="", status="404") or 0
    forged = '%0D%0A{"level":"error"}%0A%1B[31m'
    reply = server.http.post(f"/models/{forged}/infer", headers={"x-request-id": b"a\tb\xff"})
    refusal(reply, 404)
    (line,) = [
        each for each in server.logs() if each.get("request_id") == reply.headers["x-request-id"]
    ]
    assert line["route"] == 'POST /models/\r\n{"level":"error"}\n\x1b[31m/infer'
    assert reply.headers["x-request-id"].isprintable()
    assert "level" not in server.http.get("/metrics").text
    assert server.metric("errors_total", model="", version="", status="404") == before + 1
