"""Terminals, ports and SSH hosts with the real programs, in containers, and over links that fail."""

import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import termios
import urllib.request
import uuid

import httpx
import pexpect
import pytest
import websocket

from driver import eventually, files_in, processes
from farcast.runner.containers import registry
from farcast.runner.shared.masking import EchoingMasker
from farcast.runner.storage.root import NodeError
from lab import TOOLS, containers, gpus, hosts, kubernetes
from lab.containers import IMAGE
from lab.services import Relay


def get(url):
    """Returns the page, or None while nothing answers."""
    try:
        return httpx.get(url, timeout=30).raise_for_status()
    except httpx.HTTPError:
        return None


def links_of(command, count):
    """Reads the links that an attached command prints."""
    found = (re.search(r"Port \d+: (\S+)", line) for line in command.stderr)
    return [link[1] for _, link in zip(range(count), filter(None, found), strict=False)]


def test_a_shell_survives_a_dropped_link_and_a_second_terminal_takes_it_over(farcast, new_host):
    host = new_host()
    first = farcast.terminal("run", "-i", "--on", f"ssh://{host.name}", "secrets.KEY=hf_secret", "--", "bash", "--norc")
    usual = termios.tcgetattr(first.child_fd)
    first.expect_exact("$ ")
    first.send("h")
    first.expect_exact("h")  # A secret starts with it.
    first.sendline("\x7fx=$((40 + 1)); echo $KEY$x; printf '\\033[?25l'")
    first.expect_exact("***41\r\n\x1b[?25l")
    host.drop_connections()
    first.sendline("echo $((x += 1))")
    first.expect_exact("42\r\n")
    second = farcast.terminal("attach")
    first.expect_exact("\x1b[?25h")
    first.expect("Detached")
    assert (termios.tcgetattr(first.child_fd), first.wait()) == (usual, 0)
    second.sendline("echo $((x + 1))")
    second.expect_exact("43\r\n")
    second.kill(signal.SIGTERM)
    second.expect("Detached")
    assert (termios.tcgetattr(second.child_fd), farcast.status()["state"]) == (usual, "running")
    third = farcast.terminal("attach")
    third.sendline("exit $x")
    third.expect(pexpect.EOF)
    assert (third.wait(), third.before.count("42\r\n")) == (42, 1)


def test_a_pipe_arrives_whole_though_its_link_drops(farcast, new_host):
    host, data = new_host(), os.urandom(40 * 2**20)
    command = farcast.start("run", "-i", "--on", f"ssh://{host.name}", "--", "md5sum", stdin=subprocess.PIPE)
    for start in range(0, len(data), 10 * 2**20):
        command.stdin.buffer.write(data[start : start + 10 * 2**20])
        host.drop_connections()
    assert (command.communicate()[0].split()[0], command.wait()) == (hashlib.md5(data).hexdigest(), 0)


def test_a_terminal_shows_keys_at_once_and_never_more_than_three_letters_of_a_secret():
    masker = EchoingMasker(["secret"])
    assert [masker.feed(bytes([key])) for key in b"sesame secret."] == [
        *(b"s", b"e", b"s", b"a", b"m", b"e", b" "),
        *(b"s", b"e", b"c", b"", b"", b"***", b"."),
    ]
    assert masker.feed(b"secret secr") + masker.finish() == b"*** secr"


@pytest.mark.parametrize("engine", ["podman", "docker", "apptainer"])
def test_a_terminal_a_pipe_a_shell_and_files_in_a_container(farcast, use_engine, engine, tmp_path):
    use_engine(engine)
    farcast.job_file(name="inside", image=IMAGE, env={"MINE": "set"}, run="sh")
    assert farcast("run", "-i", "--on", "box", "--", "cat", input="piped").stdout == "piped"
    terminal = farcast.terminal("run", "-i", "--on", "box")
    terminal.expect("Ctrl-] detaches")
    terminal.sendline("[ -t 0 ] && echo $FROM_IMAGE-$MINE | tee /opt/made; sleep 600")
    terminal.expect("yes-set")
    assert farcast("ssh", "inside", "--", "echo $FROM_IMAGE $MINE $FARCAST_JOB_NAME").stdout == "yes set inside\n"
    if engine != "apptainer":
        farcast("cp", "inside:/opt/made", tmp_path)
        assert (tmp_path / "made").read_text() == "yes-set\n"
    terminal.sendintr()
    terminal.expect_exact("^C")
    terminal.sendline("exit 5")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 5


def test_a_shell_has_the_jobs_gpus_and_ends_with_the_job(farcast, signals, word):
    farcast.install("nvidia-smi", gpus.nvidia_smi(gpus.T4, gpus.T4))
    jobs = [farcast.submit("resources.gpus=1", "--", "bash", "-c", f"echo up; {signals.wait()}") for _ in range(2)]
    farcast.await_log(jobs[1], "up")
    terminal = farcast.terminal("ssh", jobs[1])
    terminal.sendline(f"setsid bash -c 'sleep 600; : {word}' & echo GPU-$CUDA_VISIBLE_DEVICES-$(stty size)")
    terminal.expect("GPU-1-24 80")
    eventually(lambda: processes(word))
    signals.send()
    terminal.expect(pexpect.EOF)
    farcast("wait", *jobs)
    assert processes(word) == []
    assert farcast("ssh", jobs[1], "--", "echo ended$CUDA_VISIBLE_DEVICES").stdout == "ended\n"


def test_tensorboard_jupyter_and_ipython_work_and_ports_come_back_after_a_dropped_link(farcast, new_host):
    host = new_host(path=hosts.EQUIPPED)
    farcast.write(
        "log.py",
        "from tensorboard.summary import Writer\n"
        "writer = Writer('logs')\nwriter.add_scalar('loss', 0.5, 1)\nwriter.close()",
    )
    script = """python log.py
python -m tensorboard.main --logdir logs --load_fast false > tensorboard.log 2>&1 &
python -m jupyter_server --port 8888 --IdentityProvider.token=t > jupyter.log 2>&1 &
python -m IPython --no-banner --colors nocolor
"""
    farcast.job_file(ports=["0:6006", "0:8888"], grace=0, run=script)
    farcast.env["TERM"] = "xterm"
    terminal = farcast.terminal("run", "-i", "--on", f"ssh://{host.name}")
    terminal.expect(r"(?s)Port 6006: (\S+)\r.*Port 8888: (\S+)\r")
    board, jupyter = terminal.match.groups()
    terminal.expect(r"In \[", timeout=120)
    terminal.send("6 * 7 * 1000\r")
    terminal.expect("42000")
    scalars = eventually(lambda: get(f"{board}data/plugin/scalars/scalars?run=.&tag=loss"), 120)
    assert [row[1:] for row in scalars.json()] == [[1, 0.5]]
    eventually(lambda: get(f"{jupyter}api/status?token=t"), 120)
    kernel = httpx.post(f"{jupyter}api/kernels?token=t", timeout=120).json()["id"]

    def computed(code):
        link = websocket.create_connection(f"ws{jupyter[4:]}api/kernels/{kernel}/channels?token=t", timeout=120)
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "s", "version": "5.3"}
        request = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
        link.send(json.dumps(request | {"content": {"code": code, "silent": False}}))
        answers = (json.loads(link.recv()) for _ in range(100))
        return next(one["content"]["data"]["text/plain"] for one in answers if one["msg_type"] == "execute_result")

    assert computed("import socket; kept = 7; socket.gethostname()") == repr(host.name)
    host.drop_connections()
    eventually(lambda: get(f"{jupyter}api/status?token=t"))
    assert computed("kept * 6") == "42"
    farcast("cancel", "last")


def test_forward_says_what_is_wrong_and_a_stalled_connection_holds_up_no_other(farcast, ssh_target, free_port):
    farcast.write("small", "small")
    server = f"truncate -s 1G large; echo up; exec python3 -m http.server -b 127.0.0.1 {free_port}"
    job = farcast.submit("--on", ssh_target, "--", "bash", "-c", server)
    assert "has no `ports`" in farcast("forward", job, status=2).stderr
    assert "`70000` is no port" in farcast("forward", job, 70000, status=2).stderr
    assert "`9-1` is no port" in farcast("run", "ports=[9-1]", "--", "true", status=2).stderr
    with socket.create_server(("127.0.0.1", free_port)):
        said = farcast("forward", job, free_port, status=2).stderr
        assert f"port {free_port} is in use on this machine. Name another as LOCAL:{free_port}" in said
        other = farcast.start("run", "--on", ssh_target, f"ports=[{free_port}]", "--", "sleep", 600)
        assert next(line for line in other.stderr if "warning" in line).startswith(
            f"warning: port {free_port} is in use"
        )
    command = farcast.start("forward", job, free_port, "0:9")
    link, nothing = (command.stdout.readline().split()[1] for _ in range(2))
    eventually(lambda: get(f"{link}small"))
    with urllib.request.urlopen(f"{link}large") as stalled:
        assert (get(f"{link}small").text, get(nothing)) == ("small", None)
        assert stalled.read(2**25) == bytes(2**25)
    farcast("cancel", job)
    assert ("nothing listens on port 9" in command.stderr.read(), command.wait()) == (True, 0)
    assert "has ended" in farcast("forward", job, 1, status=2).stderr


def test_a_job_on_this_machine_keeps_its_own_port(farcast, free_port):
    script = f"{{ until [ -e go ]; do sleep 0.05; done; }}; exec python3 -m http.server -b 127.0.0.1 {free_port}"
    command = farcast.start("run", f"ports=[{free_port}]", "--", "bash", "-c", script)
    assert links_of(command, 1) == [f"http://127.0.0.1:{free_port}/"]
    farcast("ssh", "last", "--", "touch go")
    eventually(lambda: get(f"http://127.0.0.1:{free_port}/go"))


def test_a_cluster_is_an_ssh_host_for_ssh_rsync_sftp_and_forwarding(farcast, ssh_target, tmp_path, free_port):
    farcast.job_file(nodes=2, setup="echo $FARCAST_NODE_RANK > rank", run="true")
    farcast("up", "-c", "Dev", "--on", ssh_target)
    farcast.env["HOME"] = str(tmp_path)
    (config := tmp_path / "config").write_text(farcast("ssh", "--config").stdout)
    assert not (tmp_path / ".ssh").exists()

    def call(program, *words, **options):
        return subprocess.run(
            [program, *map(str, words)], env=farcast.env, cwd=tmp_path, capture_output=True, **options
        )

    done = call("ssh", "-F", config, "node1.Dev.farcast", "cat rank -; echo err >&2; exit 3", input=b"in")
    assert (done.stdout, done.stderr, done.returncode) == (b"1\nin", b"err\n", 3)
    assert b"is no job" in call("ssh", "-F", config, "nobody.farcast", "true").stderr
    (tmp_path / "up/deep").mkdir(parents=True)
    (tmp_path / "up/deep/large").write_bytes(data := os.urandom(5 * 2**20))
    call("rsync", "-a", "-e", f"ssh -F {config}", "up", "Dev.farcast:", check=True)
    batch = b"mkdir made\nrename up/deep/large made/large\nln -s large made/link\nchmod 700 made/large\nrmdir up/deep\n"
    assert b"-rwx------" in call("sftp", "-F", config, "-b", "-", "Dev.farcast", input=batch + b"ls -l made\n").stdout
    call("scp", "-F", config, "-rp", "Dev.farcast:made", "down", check=True)
    assert ((tmp_path / "down/large").read_bytes() == data, files_in(tmp_path / "down").keys()) == (
        True,
        {"large", "link"},
    )

    # An editor starts its server through a shell's input, and reaches it through a SOCKS port.
    words = ["ssh", "-F", config, "-T", "-D", str(free_port), "Dev.farcast", "bash"]
    with subprocess.Popen(words, env=farcast.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as editor:
        print(f"exec python3 -um http.server -b 127.0.0.1 {free_port} 2>&1", file=editor.stdin, flush=True)
        assert editor.stdout.readline().startswith("Serving")
        assert call("curl", "--socks5", f"127.0.0.1:{free_port}", f"http://127.0.0.1:{free_port}/rank").stdout == b"0\n"
        editor.terminate()
    eventually(lambda: not processes(f"http.server -b 127.0.0.1 {free_port}"))
    terminal = pexpect.spawn("ssh", ["-F", str(config), "Dev.farcast"], env=farcast.env, encoding="utf-8", timeout=60)
    terminal.sendline("echo size-$(stty size); exit 6")
    terminal.expect("size-24 80")
    assert terminal.wait() == 6


@pytest.fixture
def greeting_image():
    containers.start_registries()
    name = f"{containers.REGISTRY}/greeting:{uuid.uuid4().hex[:8]}"
    command = """CMD ["echo $FROM_IMAGE $WHO in $PWD"]"""
    containers.push(name, "ENV FROM_IMAGE=hello", "WORKDIR /app", 'ENTRYPOINT ["sh", "-c"]', command)
    return name


@pytest.mark.parametrize(
    "engine", ["podman", *(pytest.param(one, marks=pytest.mark.thorough) for one in ("docker", "apptainer"))]
)
def test_a_dstack_task_without_commands_runs_those_of_its_image(farcast, use_engine, engine, greeting_image):
    use_engine(engine)
    farcast.write("task.dstack.yml", f"type: task\nimage: {greeting_image}\nenv: [WHO=you]\n")
    assert farcast("run", "task.dstack.yml", "--on", "box").stdout == "hello you in /app\n"


@pytest.mark.thorough
def test_a_pod_runs_the_command_that_its_images_registry_names(farcast, kube, request):
    containers.start_registries()
    containers.push(f"{containers.REGISTRY}/pod:1", "WORKDIR /etc", 'ENTRYPOINT ["sh", "-c"]', 'CMD ["pwd"]')
    request.addfinalizer((relay := Relay(5000, at=hosts.INDEX_ADDRESS)).close)  # Pods reach no other address.
    name = relay.url.removeprefix("http://") + "/pod:1"
    kubernetes.containerd("images", "tag", kubernetes.IMAGE, name)  # The lab's node pulls from no registry.
    farcast.write("task.dstack.yml", f"type: task\nimage: {name}\n")
    assert farcast("run", "task.dstack.yml", "--on", "kube").stdout == "/etc\n"


def test_the_oldest_python_gives_a_terminal_a_port_a_shell_and_a_listing(farcast, new_host, tmp_path):
    farcast.add_target("old", type="ssh", hosts=[new_host().name], python=str(TOOLS / "oldest-python/bin/python3.8"))
    farcast.job_file(name="old", ports=["0:8000"], run="read -r word; echo $word > said; python3 -m http.server")
    terminal = farcast.terminal("run", "-i", "--on", "old")
    terminal.expect(r"http://127.0.0.1:\d+/")
    link = terminal.after
    terminal.sendline("hello")
    terminal.expect("Serving HTTP")
    assert get(f"{link}said").text == farcast("ssh", "old", "--", "cat said").stdout == "hello\n"
    farcast("cp", "old:said", tmp_path)
    assert ((tmp_path / "said").read_text(), farcast.jobs("--on", "old")[0]["state"]) == ("hello\n", "running")
    assert re.search(r" old +running", farcast("top", "--on", "old").stdout)
    farcast("cancel", "old")


def test_a_registry_tells_an_images_command_and_gets_no_login_unencrypted(greeting_image):
    assert registry.own_command(greeting_image, None) == "cd /app && exec sh -c 'echo $FROM_IMAGE $WHO in $PWD'"
    with pytest.raises(NodeError, match=r"401.*Give the job a command"):
        registry.own_command(containers.PRIVATE_IMAGE, list(containers.LOGIN))


@pytest.mark.parametrize(
    "text",
    [
        "type: service\nport: {port}\nreplicas: 2\ncommands: [{serve}]",
        "service: {{replicas: 2}}\nworkdir: .\nresources: {{ports: {port}}}\nrun: {serve}",
    ],
    ids=["dstack", "skypilot"],
)
def test_a_service_answers_on_this_machine(farcast, ssh_target, text, free_port):
    farcast.write("page", "served")
    farcast.write("service.yml", text.format(port=free_port, serve=f"/usr/bin/python3 -m http.server {free_port}"))
    command = farcast.start("run", "service.yml", "--on", ssh_target)
    (link,) = links_of(command, 1)
    assert eventually(lambda: get(f"{link}page")).text == "served"
    farcast("cancel", farcast.status()["id"])


def test_a_dev_environment_names_a_host_that_an_editor_can_open(farcast, ssh_target, tmp_path):
    farcast.write("dev.dstack.yml", "type: dev-environment\nide: cursor\ninit: [echo ready > made]\n")
    command = farcast.start("run", "dev.dstack.yml", "--on", ssh_target)
    link = next(line for line in command.stdout if line.startswith("cursor://"))
    host, folder = re.fullmatch(r"cursor://vscode-remote/ssh-remote\+([^/]+)(.*)\n", link).groups()
    (config := tmp_path / "config").write_text(farcast("ssh", "--config").stdout)
    assert subprocess.check_output(["ssh", "-F", config, host, "cat", f"{folder}/made"], env=farcast.env) == b"ready\n"
    farcast("cancel", farcast.status()["id"])
