"""Who gets in, and what a request cannot do."""

import socket
import ssl
import subprocess
import sys

import httpx
import pytest
from jsonschema import Draft202012Validator

from driver import eventually
from farcast.console.address import Address
from farcast.console.endpoints.routing import Spending
from farcast.console.problems import ConsentError
from farcast.model.clouds import Offer, Plan
from lab import CHECKOUT


def test_every_request_needs_the_token_the_right_host_and_its_own_origin(farcast, console):
    described = console("/openapi.json")["paths"]
    requests = [(method, path) for path, methods in described.items() for method in methods]
    requests += [("get", path) for path in ("/", "/jobs/x", "/secrets", "/storage", "/api", "/nowhere")]
    with httpx.Client(base_url=console.url, trust_env=False) as stranger:
        for method, path in requests:
            assert stranger.request(method, path).status_code == 401, path
            assert stranger.request(method, path, headers={"Authorization": "Bearer wrong"}).status_code == 401
            assert console.http.request(method, path, headers={"Host": "other.example"}).status_code == 421
            assert console.http.request(method, path, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
        assert stranger.get("/?token=wrong").status_code == stranger.get("/?token=é.é").status_code == 401
        assert stranger.get("/api/v1/jobs", params={"token": console.token}).status_code == 401
        assert stranger.get("/static/%2e%2e/guard.py").status_code == 404
        assert "default-src 'none'" in stranger.get("/").headers["content-security-policy"]

        signed = stranger.get(f"{console.url}//other.example/?q=a&token={console.token}")
        assert (signed.status_code, signed.headers["location"]) == (303, "/other.example/?q=a")
        assert "HttpOnly" in signed.headers["set-cookie"]
        assert console.token not in signed.headers["set-cookie"]
        csrf = {"X-Farcast-CSRF": stranger.get("/").text.split('name="csrf" content="')[1].partition('"')[0]}
        link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
        assert [stranger.get(path, headers=link).status_code for path in ("/", "/api/v1/jobs")] == [200, 403]
        assert stranger.get("/", headers=link | {"Sec-Fetch-Dest": "iframe"}).status_code == 403
        for headers, status in ({}, 403), (csrf | {"Origin": "null"}, 403), (csrf | link, 403), (csrf, 200):
            assert console("/secrets") == {}
            assert stranger.put("/api/v1/secrets/A", json={"value": "b"}, headers=headers).status_code == status
    assert (farcast.home / "console.json").stat().st_mode & 0o077 == 0
    assert console.token not in console.said


def test_bad_input_is_named_and_a_secret_is_not_echoed(console):
    assert "no state `done`" in console("/jobs", state="done", status=400)["error"]
    assert "`limit`" in console("/jobs", limit=0, status=400)["error"]
    assert "no job" in console("/jobs/absent/log", status=404)["error"]
    assert "no cluster" in console("/clusters/absent/down", "POST", status=400)["error"]
    for body in {"value": ["hunter2"]}, {"vaule": "hunter2"}, {"value": "hunter2\0"}:
        assert "hunter2" not in str(console("/secrets/A", "PUT", json=body, status=400))
    console("/secrets/A", "PUT", json={"value": "x" * 2**20}, status=413)
    assert console("/jobs", q="%' OR 1 --")["jobs"] == []
    assert (
        console.http.put(
            "/api/v1/secrets/A", content=r'{"value": "\ud800"}', headers={"Content-Type": "application/json"}
        ).status_code
        == 400
    )
    assert "There is no job <code>&lt;b&gt;</code>" in console.http.get("/jobs/<b>").text
    assert console("/secrets") == {}


def test_the_answers_match_the_openapi_document(farcast, console):
    job = farcast.submit("--", "sh", "-c", "echo said; touch $FARCAST_OUTPUT_DIR/made")
    console.await_job(job, outputs="delivered")
    document, checked = console("/openapi.json"), 0
    for path, methods in document["paths"].items():
        content = methods.get("get", {"responses": {"200": {}}})["responses"]["200"].get("content", {})
        path = path.removeprefix("/api/v1").replace("{job}", job).replace("{name}", console("/clusters")[0]["name"])
        if "application/json" in content and "{" not in path and path != "/gpus":
            schema = content["application/json"]["schema"] | {"components": document["components"]}
            Draft202012Validator(schema).validate(console(path, q="said"))
            checked += 1
    assert checked > 15


def test_the_token_lasts_and_the_browsers_link_works_once(farcast, new_console, tmp_path):
    first = new_console()
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    browser.chmod(0o755)
    assert farcast("console", env={"BROWSER": str(browser)}).stdout.strip() == first.link
    opened = eventually(lambda: (tmp_path / "opened").exists() and (tmp_path / "opened").read_text().strip())
    assert first.token not in opened
    assert [httpx.get(opened, trust_env=False).status_code for _ in range(2)] == [303, 401]
    assert "is running at" in farcast("console", "--new-token", status=2).stderr
    first.stop()
    assert farcast("console", "--print-token").stdout.strip() == first.token
    (second := new_console()).stop()
    assert second.token == first.token != new_console("--new-token").token


def test_it_serves_tls(new_console, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = [
        "req",
        "-x509",
        "-newkey",
        "ed25519",
        "-nodes",
        "-subj",
        "/CN=t",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(["openssl", *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=certificate)
    console = new_console("--tls-cert", certificate, "--tls-key", key, verify=trust)
    assert console.url.startswith("https://127.0.0.1:")
    assert "Secure" in console.http.get(console.link).headers["set-cookie"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--host", "0.0.0.0"], "unencrypted"),
        (["--host", ""], "unencrypted"),
        (["--url", "https://a.example/path"], "a scheme, a host"),
        (["--tls-cert", __file__], "PEM certificate"),
        (["--print-token"], "no console has started"),
    ],
)
def test_it_refuses_to_start_unsafely(farcast, options, complaint):
    assert complaint in farcast("console", *options, status=2).stderr


def test_a_port_that_is_taken_is_named(farcast):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another `--host` or `--port`" in farcast("console", "--port", taken.getsockname()[1], status=2).stderr


def test_a_public_address_is_written_as_browsers_do():
    address = Address(host="0.0.0.0", url="https://Farcast.example:443/")
    assert (address.origin(8642), address.names - Address().names) == ("https://farcast.example", {"farcast.example"})


def test_without_the_extra_it_gives_the_command(farcast):
    program = "import sys; sys.modules['uvicorn'] = None; from farcast.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "console"], env=farcast.env, capture_output=True, text=True)
    assert (done.returncode, f"pip install --editable '{CHECKOUT}[console]'" in done.stderr) == (2, True)


def test_consent_covers_every_machine_of_a_sweep():
    plan = Plan(offers=(Offer(target="aws", price_per_hour=30),), times=8)
    assert Spending(max_price_per_hour=240).agree(plan)
    with pytest.raises(ConsentError):
        Spending(max_price_per_hour=30).agree(plan)
