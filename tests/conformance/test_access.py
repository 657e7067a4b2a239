"""A terminal, a pipe, ports, shells and files of a running job, on every kind of target."""

import json
import re
import subprocess
import termios
import urllib.request

import pexpect

from driver import eventually, files_in

SERVER = """
import http.server, os
server = http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), http.server.SimpleHTTPRequestHandler)
print(os.environ["FARCAST_NODE_RANK"], file=open("rank" + os.environ["FARCAST_NODE_RANK"], "w"))
print("serving")
server.serve_forever()
"""
DEBUGGED = """
import os, signal, time
answer = 6
breakpoint()
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    print("sleeping"); time.sleep(600)
except KeyboardInterrupt:
    open(os.environ["FARCAST_OUTPUT_DIR"] + "/saved", "w").write(str(answer))
raise SystemExit(3)
"""


def test_a_script_stops_at_a_breakpoint_and_is_attached_to_again(farcast, target):
    farcast.write("train.py", DEBUGGED)
    first = farcast.terminal("run", "-i", "--on", target, "--", "python3", "train.py")
    usual = termios.tcgetattr(first.child_fd)
    first.expect_exact("(Pdb) ")
    first.sendline("answer *= 7; answer + 100")
    first.expect_exact("142")
    first.send("\x1d")
    first.expect(r"Detached; the job goes on. Next: farcast attach (\w+)")
    assert termios.tcgetattr(first.child_fd) == usual
    assert first.wait() == 0
    second = farcast.terminal("attach")
    second.expect_exact("142")
    second.setwinsize(33, 111)

    def size():
        second.sendline("tuple(os.get_terminal_size())")
        second.expect(r"\((\d+), (\d+)\)")
        return second.match.groups()

    eventually(lambda: size() == ("111", "33"))
    second.sendline("c")
    second.expect("sleeping")
    second.sendintr()
    second.expect(pexpect.EOF)
    assert (second.wait(), farcast.outputs()) == (3, {"saved": "42"})
    assert farcast("logs").stdout.count("142\r\n") == 1


def test_a_running_job_has_its_pipe_ports_shells_and_files_reached(farcast, target, tmp_path, free_port):
    farcast.write("serve.py", SERVER)
    script = "[ $FARCAST_NODE_RANK = 1 ] || { cat > piped; exec python3 serve.py 2>/dev/null; }; sleep 600"
    env = {"PORT": str(free_port), "MINE": "set"}
    farcast.job_file(name="live", nodes=2, env=env, secrets=["KEY"], ports=[f"0:{free_port}"], grace=0, run=script)
    data = bytes(range(256)) * 1000
    farcast.env["KEY"] = "a-secret"
    command = farcast.start("run", "-i", "--on", target, stdin=subprocess.PIPE)
    command.stdin.buffer.write(data)
    command.stdin.close()
    link = next(found[0] for line in command.stderr if (found := re.search(r"http://\S+", line)))
    assert command.stdout.readline() == "[0] serving\n"
    assert urllib.request.urlopen(f"{link}piped").read() == data

    shell = farcast(
        "ssh", "live", "--node", 1, "--", "echo $FARCAST_NODE_RANK $MINE $KEY; cat; exit 4", input="in", status=4
    )
    assert shell.stdout == "1 set a-secret\nin"
    farcast("cp", "live:piped", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == data
    eventually(
        lambda: [bool(node["sample"]) for node in json.loads(farcast("top", "live", "--json").stdout)] == [True] * 2
    )

    (config := tmp_path / "config").write_text(farcast("ssh", "--config").stdout)
    (tmp_path / "sent/deep").mkdir(parents=True)
    (tmp_path / "sent/deep/a").write_text("a\n")
    subprocess.run(["scp", "-F", config, "-r", tmp_path / "sent", "live.farcast:"], env=farcast.env, check=True)
    farcast("cp", "live:sent", tmp_path / "back")
    assert files_in(tmp_path / "back") == {"deep/a": "a\n"}
    farcast("cancel", "live")
    assert command.wait() == 130
