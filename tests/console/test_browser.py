"""The pages, in Chromium, against real jobs."""

import contextlib
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from driver import eventually, files_in
from lab import buckets

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)>"


def press(page, name):
    """A button ignores clicks while it is at work, and the page may show the result before that ends."""
    button = page.get_by_role("main").get_by_role("button", name=name, exact=True)
    button.and_(page.locator(":not([aria-busy])")).click()


def agree(page):
    page.locator("dialog [value=yes]").click()


@contextlib.contextmanager
def before_its_modules(page, url):
    held = []
    page.route("**/main.js", lambda route: held.append(route), times=1)
    page.goto(url, wait_until="commit")
    yield
    while not held:
        page.wait_for_timeout(20)
    held[0].continue_()


def test_a_job_from_the_empty_list_to_its_rerun(farcast, ssh_target, new_console, visit, signals):
    page = visit(console := new_console())
    assert page.url == f"{console.url}/"
    expect(page.locator(".empty")).to_contain_text("farcast run")
    script = f"""
        seq -f "line %-60g" 2000; echo x > "$FARCAST_OUTPUT_DIR/{MARKUP}"
        printf '\\033[31mred\\033[0m {MARKUP}\\nrank %s\\n10%%\\r50%%' $FARCAST_NODE_RANK
        {signals.wait()}; printf '\\r100%%\\nbar\\n\\033[A\\033[Kredrawn\\n'; sleep 600"""
    farcast.job_file(name="train", nodes=2, run=script, env={"LR": "1"})
    job = farcast.submit("--on", ssh_target, "env.LR=3e-4")
    expect(page.locator("tbody .state")).to_have_text("running")
    page.keyboard.press("j")
    farcast.submit("name=other", "nodes=1", "--", "false")
    expect(page.locator("tbody .state")).to_have_text(["failed", "running"])
    expect(page.get_by_role("link", name="train")).to_be_focused()
    page.get_by_label("State").select_option("failed")
    expect(page.locator("a.row")).to_have_text(["other"])
    page.get_by_label("State").select_option("")
    page.get_by_label("Search by name").fill("RAI")
    expect(page.locator("a.row")).to_have_text(["train"])
    page.locator("a.row").press("Enter")

    lines = page.locator(".lines > *")
    expect(lines.last).to_have_text("50%")
    signals.send()
    expect(lines.last).to_have_text("redrawn")
    assert lines.all_text_contents()[-4:] == [f"red {MARKUP}", "rank 0", "100%", "redrawn"]
    expect(page.locator(".lines span")).to_have_css("color", "rgb(192, 43, 51)")
    expect(lines.last).to_be_in_viewport()
    press(page, "Show earlier lines")
    expect(lines.nth(1000)).to_be_attached()
    numbers = [int(text[5:]) for text in lines.all_text_contents()[:-4]]
    assert numbers == list(range(numbers[0], 2001))
    page.get_by_label("Node").select_option("1")
    expect(page.locator(".lines")).to_contain_text("rank 1")
    page.get_by_label("Search the whole log").fill("LINE 123")
    expect(page.locator(".lines mark")).to_have_count(11)
    lines.first.click()
    expect(page.locator(".found")).to_have_text("line 123")
    expect(page.locator(".found")).to_be_in_viewport()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert Path(download.value.path()).read_text().count("line ") == 2000
    expect(page.locator("figcaption")).to_have_text([re.compile("CPU"), re.compile("Memory")])
    expect(page.locator(".timeline li")).to_contain_text(["Upload", "Queued", "Setup", "Run"])

    page.get_by_role("link", name="Outputs").click()
    page.get_by_role("link", name="node-1").click()
    with page.expect_download() as download:
        page.get_by_role("link", name=MARKUP).click()
    assert Path(download.value.path()).read_text() == "x\n"
    page.get_by_role("link", name="Job file").click()
    expect(page.locator("pre")).to_contain_text("3e-4")
    assert page.locator("main img").count() == 0
    press(page, "Cancel")
    agree(page)
    expect(page.locator("header .state")).to_have_text("cancelled")
    press(page, "Rerun")
    agree(page)
    page.wait_for_url(lambda url: job not in url)
    assert page.url.endswith(farcast.status()["id"])


def test_a_job_is_rerun_with_changes_compared_and_its_port_opened(farcast, ssh_target, new_console, visit, free_port):
    script = (
        'echo $LR >> "$FARCAST_OUTPUT_DIR/rates"; cd "$FARCAST_OUTPUT_DIR"; [ $LR = 1 ] || python3 -m http.server $PORT'
    )
    farcast.job_file(name="train", run=script, env={"LR": "1", "PORT": str(free_port)}, ports=[free_port], grace=0)
    farcast.write("model.py", "depth = 2\n")
    farcast("run", "--on", ssh_target)
    oldest = farcast.status()["id"]
    farcast.write("model.py", f"depth = 3  # {MARKUP}\n")
    farcast("run", "--on", ssh_target)
    page = visit(console := new_console())
    page.goto(f"{console.url}/jobs/{(first := farcast.status()['id'])}")
    press(page, "Rerun")
    page.get_by_label("Changes").fill("env.LR=2\n")
    page.get_by_label("Start from its outputs").check()
    agree(page)
    page.wait_for_url(lambda url: first not in url)
    press(page, "Forward ports")
    link = page.get_by_role("link", name=str(free_port)).get_attribute("href")
    eventually(lambda: subprocess.getoutput(f"curl -s {link}rates") == "1\n2")

    page.get_by_role("link", name="Changes").click()
    expect(page.locator(".changes tr", has_text="env.LR").locator("td")).to_have_text(["env.LR", "1", "2"])
    expect(page.locator("pre")).to_have_count(0)
    page.get_by_label("Compare with").select_option(oldest)
    press(page, "Compare")
    expect(page.locator("pre .added").last).to_have_text(f"+depth = 3  # {MARKUP}")


def test_what_is_done_before_the_modules_have_loaded_counts(farcast, console, visit):
    for name in "train", "other":
        farcast("run", f"name={name}", "--", "seq", "3")
    page = visit(console)
    with before_its_modules(page, console.url):
        page.get_by_label("Search by name").fill("train")
    expect(page.locator("a.row")).to_have_text(["train"])

    with before_its_modules(page, f"{console.url}/jobs/train"):
        page.get_by_label("Search the whole log").fill("2")
        press(page, "Rerun")
    expect(page.locator("dialog h2")).to_have_text("Run train again?")
    expect(page.locator(".lines mark")).to_have_text(["2"])

    with before_its_modules(page, f"{console.url}/secrets"):
        page.get_by_label("Value").fill("value")
        page.get_by_label("Name").fill("TOKEN")
        page.keyboard.press("Enter")
    expect(page.locator("tbody code")).to_have_text(["TOKEN"])


def test_a_sweeps_trials_are_sorted_plotted_and_run_again(farcast, console, visit):
    report = """echo '{"loss": '$((100 / N))'}' > $FARCAST_METRICS"""
    farcast.job_file(name="grid", run=f"echo trial with $N; seq 300; [ $N != 5 ]; {report}")
    sweep = farcast("sweep", "-d", "env.N=2,10,5,1", "--parallel", "1", "--min", "loss").stdout.strip()
    page = visit(console)
    expect(page.locator("tbody .tag")).to_have_text("sweep")
    page.goto(f"{console.url}/jobs/{sweep}")  # As in a message.
    expect(page.locator("header .state")).to_have_text("failed")
    expect(page.locator("circle")).to_have_count(3)
    assert "env.N=10" in page.locator("circle.best title").text_content()
    for column, order in ("env.N", "3021"), ("loss", "1032"), ("loss", "3012"):
        page.locator("thead").get_by_role("link", name=column).click()
        expect(page.locator("a.row")).to_have_text(list(order))
    page.get_by_role("link", name="1", exact=True).click()
    expect(page.locator(".lines > *")).to_have_text(["trial with 10", *map(str, range(1, 301))])
    (lane,) = console("/jobs", group=sweep)["jobs"]
    console.await_job(lane["id"], outputs="delivered")
    files = [(file["path"], file["host"]) for file in console(f"/jobs/{lane['id']}/outputs")]
    assert files == [(f"{number}/metrics.json", None) for number in (0, 1, 3)]
    page.get_by_role("link", name=sweep).click()
    press(page, "Rerun")
    page.get_by_label("Only what did not succeed").check()
    agree(page)
    expect(page.locator("a.row")).to_have_text(["2"])


def test_a_failed_trial_has_its_own_state_reason_and_log(farcast, console, visit):
    farcast.job_file(run="echo began $N; echo ended $N; exit $N")
    farcast("sweep", "env.N=0,3,00", "--parallel", "1", status=None)
    page = visit(console, f"/groups/{farcast.status()['id']}")
    page.get_by_role("link", name="1", exact=True).click()
    expect(page.locator("header .state")).to_have_text("failed")
    expect(page.locator(".banner.error")).to_have_text(farcast.trials("last")[1]["reason"].replace("`", ""))
    lines = page.locator(".lines > *")
    expect(lines).to_have_text(["began 3", "ended 3"])
    page.get_by_label("Search the whole log").fill("ended")
    expect(lines).to_have_text(["ended 3"])
    press(page, "Start")
    expect(lines).to_have_text(["began 3", "ended 3"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert Path(download.value.path()).read_text() == "began 3\nended 3\n"


def test_the_search_reads_the_log_as_it_is_shown(farcast, console, visit):
    farcast("run", "--", "printf", r"first\n\033[31mValueError\033[0m: bad shape\nlast 31m\n")
    page = visit(console, "/jobs/last")
    for word, line in ("ValueError: bad shape", "ValueError: bad shape"), ("31m", "last 31m"):
        page.get_by_label("Search the whole log").fill(word)
        expect(page.locator(".lines mark")).to_have_text([word])
        expect(page.locator(".lines > *")).to_have_text([line])


def test_after_back_the_log_is_the_one_that_the_selector_names(farcast, console, visit):
    farcast("run", "nodes=2", "--", "sh", "-c", "echo rank $FARCAST_NODE_RANK")
    page = visit(console, "/jobs/last")
    page.get_by_label("Node").select_option("1")
    expect(page.locator(".lines")).to_have_text("rank 1")
    page.get_by_role("link", name="Storage").click()
    page.wait_for_url("**/storage")
    page.go_back()
    expect(page.get_by_label("Node")).to_have_value("1")
    expect(page.locator(".lines")).to_have_text("rank 1")


def test_stored_keys_are_not_replaced_without_a_question(farcast, console, visit):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION":
        console(f"/secrets/{name}", "PUT", json={"value": "stored"})
    before = console("/secrets")
    page = visit(console, "/storage")
    page.get_by_label("Bucket", exact=True).fill("s3://public")
    page.get_by_label("Region").fill("eu-west-1")
    press(page, "Test and save")
    fates = ["AWS_ACCESS_KEY_ID is deleted", "AWS_SECRET_ACCESS_KEY is deleted", "AWS_REGION is replaced"]
    expect(page.locator("dialog li")).to_have_text(fates)
    page.keyboard.press("Escape")
    expect(page.locator("button[aria-busy]")).to_have_count(0)
    assert (console("/secrets"), console("/buckets")) == (before, [])


def test_a_suites_tests_lead_to_their_jobs(farcast, console, visit):
    report = """echo '{"seconds": 3}' > $TEST_OUTPUT_JSON"""
    tests = [{"name": "fast", "run": report, "test": {}}, {"name": "broken", "run": "echo why; false"}]
    farcast("suite", farcast.write("tests.yaml", yaml.dump(tests)), "--on", "local", status=1)
    page = visit(console, "/groups")
    page.get_by_role("link", name="tests.yaml").click()
    expect(page.locator("tbody .state")).to_have_text(["succeeded", "failed"])
    expect(page.locator("figcaption")).to_have_text("seconds by test")
    page.get_by_role("link", name="broken").click()
    expect(page.locator(".lines")).to_have_text("why")


def test_a_paused_job_on_a_rented_cluster(farcast, new_cloud, new_console, visit):
    cloud = new_cloud("gcp")
    farcast.env["FARCAST_CLOUDS"] = "gcp"
    blocked = farcast.write("blocked")
    farcast.job_file(name="train", run="mkdir out; echo 1 > out/a", outputs={"out": "blocked/out"}, idle_timeout="20m")
    console, job = new_console(), farcast.submit("-y", "--on", "gcp", "-c", "dev")
    console.await_job(job, state="paused")
    page = visit(console, "/clusters")
    expect(page.locator("[data-until]")).to_have_text(re.compile(r"(1\d|20):\d\d"))
    press(page, "Delete")
    expect(page.locator("dialog .warning")).to_contain_text(f"train ({job})")
    page.keyboard.press("Escape")
    press(page, "Stop")
    agree(page)
    press(page, "Start")
    expect(page.locator("dialog h2")).to_have_text("Start dev for $0.152 an hour?")
    agree(page)
    expect(page.locator("td:nth-child(2) .state")).to_have_text("running")

    page.goto(f"{console.url}/jobs/{job}")
    expect(page.locator("#summary .warning")).to_contain_text("cannot write the outputs")
    blocked.unlink()
    press(page, "Resume")
    expect(page.locator("header .state")).to_have_text("succeeded")
    assert files_in(blocked) == {"out/a": "1\n"}
    page.get_by_role("link", name="Cost").click()
    expect(page.locator(".key").last).to_have_text("gcp")
    page.get_by_role("link", name="GPUs").click()
    page.get_by_label("GPU").fill("T4")
    expect(page.locator("tbody strong")).to_have_text(["T4"] * 3)  # At GCP, AWS and Azure.
    page.get_by_role("link", name="Clusters").click()
    press(page, "Delete")
    agree(page)
    expect(page.locator(".empty")).to_contain_text("farcast up")
    assert cloud.existing() == []


def test_secrets_and_buckets(farcast, bucket, new_console, visit):
    for name in bucket.variables():
        del farcast.env[name]
    page = visit(console := new_console(), "/secrets")
    page.get_by_label("Name").fill("HF_TOKEN")
    for value in "first-value", "second-value":
        page.get_by_label("Value").fill(value)
        press(page, "Save")
        expect(page.get_by_label("Value")).to_be_empty()
        expect(page.locator("button[aria-busy]")).to_have_count(0)
        press(page, "Replace")
    assert "second-value" not in page.content() + str(console("/secrets"))
    farcast("run", "secrets=[HF_TOKEN]", "--", "sh", "-c", "[ $HF_TOKEN = second-value ]")
    press(page, "Delete")
    agree(page)
    expect(page.locator(".empty")).to_be_visible()

    page.get_by_role("link", name="Storage").click()
    page.get_by_label("Bucket", exact=True).fill(bucket.url)
    page.get_by_label("Endpoint").fill(bucket.relay.url)
    for user in "reader", "admin":
        assert console("/secrets") == {}
        page.get_by_label("Access key id").fill(buckets.KEYS[user][0])
        page.get_by_label("Secret access key").fill(buckets.KEYS[user][1])
        press(page, "Test and save")
        expect(page.locator("#toasts .error" if user == "reader" else "#list")).to_contain_text(bucket.url)
        expect(page.locator("button[aria-busy]")).to_have_count(0)
    farcast.write("farcast.yaml", f"run: mkdir checkpoints; echo 1 > checkpoints/a\n{page.inner_text('.command code')}")
    farcast("run")
    assert bucket.files() == {"a": "1\n"}
    console("/secrets/AWS_SECRET_ACCESS_KEY", "PUT", json={"value": "wrong"})
    press(page, "Test")
    expect(page.locator("#list .state")).to_have_text("failed")


@pytest.mark.thorough
def test_every_page_fits_a_phone_and_has_a_dark_theme(farcast, catalog, new_console, visit):
    farcast.env["FARCAST_CLOUDS"] = ""
    job = farcast.submit(
        f"name={'long' * 20}", "--", "sh", "-c", "seq -s x 200; touch $FARCAST_OUTPUT_DIR/$(seq -s x 50)"
    )
    (console := new_console()).await_job(job, outputs="delivered")
    page = visit(console)
    page.get_by_label("Switch between light and dark").click()
    page.set_viewport_size({"width": 360, "height": 740})
    paths = [link.get_attribute("href") for link in page.locator("nav a:not(.brand)").all()]
    for path in [*paths, *(f"/jobs/{job}?tab={tab}" for tab in ("log", "outputs", "attempts", "file", "diff"))]:
        assert page.goto(console.url + path).ok
        expect(page.locator(".empty[aria-busy]")).to_have_count(0)
        assert page.locator("body").bounding_box()["width"] == page.evaluate("document.body.scrollWidth") == 360, path
        expect(page.locator("html")).to_have_css("background-color", "rgb(15, 17, 21)")
    page.goto(f"{console.url}/targets")
    expect(page.locator("#list")).to_contain_text("1 jobs recorded")


def test_a_pipelines_graph_shows_its_steps_live(farcast, new_console, visit, signals):
    steps = {"prep": "true", "tune": {"needs": "prep", "sweep": {"env.N": [1, 2]}, "run": signals.wait()}}
    steps |= {"check": {"needs": "prep", "run": "false"}, "report": {"needs": ["prep", "tune", "check"], "run": "true"}}
    farcast.job_file(name="flow", steps=steps)
    pipeline = farcast.submit()
    page = visit(console := new_console())
    page.goto(f"{console.url}/groups/{pipeline}")
    states = page.locator(".graph .step text.muted")
    expect(states).to_have_text(["succeeded", "running", "failed", "skipped"])
    expect(page.locator(".graph path")).to_have_count(5)
    signals.send()
    expect(states).to_have_text(["succeeded", "succeeded", "failed", "skipped"])
    page.locator(".graph a", has_text="tune").click()
    expect(page.locator("tbody tr")).to_have_count(2)
