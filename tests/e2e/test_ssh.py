"""The user's OpenSSH, against real sshd hosts of every temper."""

import os
import re
import resource
import socket
import stat
import subprocess

import pytest

import lab
from driver import eventually, require
from lab import hosts


def configure(farcast, names, text):
    (farcast.home / "ssh_config").write_text(text + hosts.ssh_config())
    return farcast.add_target("mine", type="ssh", hosts=names, ssh_config=str(farcast.home / "ssh_config"))


def test_the_ddp_example_trains_across_two_hosts(farcast, ssh_target, shared_hosts):
    import torch

    farcast.copy_example("ddp", "ddp")
    log = farcast("run", "ddp", "--on", "lab").stdout
    assert all(f"[{rank}] rank {rank} of 2 on {host.name}\n" in log for rank, host in enumerate(shared_hosts))
    first, second = re.findall(r"weights sum to (\S+)", log)
    assert first == second
    checkpoint = torch.load(farcast.project / "ddp/results/model.pt")
    assert checkpoint["world_size"] == 2
    assert checkpoint["accuracy"] > 0.95


def test_an_address_needs_no_configuration_and_one_login(farcast, new_host):
    host = new_host()
    for _ in range(2):
        assert (
            farcast("run", "--on", f"ssh://{hosts.USER}@{host.address}:22", "--", "hostname").stdout == f"{host.name}\n"
        )
    assert host.logins() == 1


@pytest.mark.parametrize(
    ("user", "start_up"),
    [(hosts.USER, ".bashrc"), ("zsh", ".zshenv"), ("fish", ".config/fish/config.fish"), ("tcsh", ".cshrc")],
)
def test_any_login_shell_and_its_banner(farcast, new_host, user, start_up):
    host = new_host()
    host.run("mkdir -p .config/fish")
    host.write(start_up, "echo Welcome to the cluster\nprintf 'no line end'\nsh -c 'echo maintenance on Friday >&2'\n")
    farcast.add_target("odd", type="ssh", hosts=[f"{user}@{host.name}"], root="~/it's a $USER root!")
    done = farcast("run", "--on", "odd", "--", "pwd")
    assert done.stdout.startswith(f"{hosts.HOME}/it's a {user} root!/workspaces/")
    assert "Friday" not in done.stderr
    assert farcast("ssh", "last", "--", "echo", "a!b", "c'd").stdout.endswith("a!b c'd\n")


def test_aliases_jump_hosts_and_interactive_settings(farcast, new_host):
    gate, inner = new_host(), new_host()
    inner.run(f"ip route add blackhole {hosts.CLIENT_ADDRESS}", user="root")
    settings = f"Host gpu\n  HostName {inner.name}\n  ProxyJump {gate.name}\n  RequestTTY force\n  RemoteCommand tmux\n"
    assert farcast("run", "--on", configure(farcast, ["gpu"], settings), "--", "hostname").stdout == f"{inner.name}\n"


def test_a_key_that_only_an_agent_has(farcast, new_host, tmp_path):
    host = new_host()
    (farcast.home / "ssh_config").write_text(re.sub(r"IdentityFile .*", "IdentityFile none", hosts.ssh_config()))
    farcast.add_target("mine", type="ssh", hosts=[host.name], ssh_config=str(farcast.home / "ssh_config"))
    assert "Permission denied" in farcast("run", "--on", "mine", "--", "true", status=125).stderr
    farcast.env["SSH_AUTH_SOCK"] = f"/run/client/agent-{host.name}"
    with subprocess.Popen(["ssh-agent", "-D", "-a", farcast.env["SSH_AUTH_SOCK"]], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            subprocess.run(["ssh-add", "-q", lab.LAB / "user_key"], env=farcast.env, check=True)
            farcast("run", "--on", "mine", "--", "true")
        finally:
            agent.terminate()


def test_a_one_time_password_is_typed_once(farcast, new_host):
    import pexpect

    host = new_host()
    farcast.job_file(target=f"ssh://otp@{host.name}", run="echo in > $FARCAST_OUTPUT_DIR/proof")
    terminal = farcast.terminal("run")
    terminal.expect("password:")
    terminal.sendline(hosts.PASSWORD)
    assert terminal.expect(["password:", pexpect.EOF]) == 1
    assert terminal.wait() == 0
    farcast("run")
    assert farcast.outputs() == {"proof": "in\n"}
    assert host.logins() == 1


@pytest.mark.parametrize(("known", "advice"), [("", "accept its key"), ("changed", "ssh-keygen -R")])
def test_host_key_checks_stay_on(farcast, new_host, tmp_path, known, advice):
    host = new_host()
    (tmp_path / "known").write_text(known and f"{host.name} {(lab.LAB / 'user_key.pub').read_text()}")
    target = configure(farcast, [host.name], f"UserKnownHostsFile {tmp_path}/known\n")
    assert advice in farcast("run", "--on", target, "--", "true", status=125).stderr
    assert (host.logins(), farcast.jobs()) == (0, [])


def test_the_oldest_python_will_do(farcast, new_host):
    python = lab.TOOLS / "oldest-python/bin/python3.8"
    names = [new_host().name, new_host().name]
    require(python.exists(), "needs Python 3.8 from `scripts/lab install`")
    farcast.add_target("old", type="ssh", hosts=names, python=str(python))
    farcast.write("code", "x")
    farcast.job_file(
        nodes=2,
        retry=2,
        secrets=["KEY"],
        setup="true",
        teardown="true",
        outputs={"out": "./results"},
        run="mkdir -p out; cp code out; echo $KEY; (( FARCAST_ATTEMPT > 1 ))",
    )
    assert "[1] ***" in farcast("run", "--on", "old", "-c", "old", env={"KEY": "hidden"}).stdout
    assert (farcast.project / "results/code").read_text() == "x"
    assert farcast("doctor", "old").stdout.count("Python 3.8.") == 2
    farcast("down", "old", "-y", env={"KEY": "hidden"})
    assert "Deleted 2 jobs" in farcast("gc", "--older-than", "0", "-y").stderr


def test_a_node_without_python_says_so(farcast, new_host):
    host = new_host(path="/usr/bin:/bin", prepare="mount --bind /dev/null $(readlink -f /usr/bin/python3)")
    assert "has no Python 3.8 or newer" in farcast("run", "--on", f"ssh://{host.name}", "--", "true", status=2).stderr


def test_a_node_without_bash_says_so(farcast, new_host):
    host = new_host(path="/nowhere")
    (host.bin / "sh").symlink_to("/bin/sh")
    assert "has no `bash`" in farcast("run", "--on", f"ssh://{host.name}", "--", "true", status=2).stderr


def test_a_root_that_cannot_be_written_says_so(farcast, shared_hosts):
    farcast.add_target("locked", type="ssh", hosts=[shared_hosts[0].name], root="/usr/farcast")
    assert "Set the target's `root`" in farcast("run", "--on", "locked", "--", "true", status=2).stderr


def test_a_host_that_is_down_is_named_or_passed_over(farcast, own_pool):
    own_pool[0].stop_sshd()
    refusal = farcast("run", "--on", "pool", "nodes=2", "--", "true", status=125).stderr
    assert f"pool needs 2 nodes, but {own_pool[0].name} is unreachable (ssh: connect to host" in refusal
    assert farcast("run", "--on", "pool", "--", "hostname").stdout == f"{own_pool[1].name}\n"
    findings = farcast("doctor", "pool", status=125).stdout.splitlines()
    assert [line.split()[0] for line in findings][:2] == ["error", "ok"]


def test_hosts_may_share_a_home_folder(farcast, new_host):
    first = new_host()
    farcast.add_target("shared", type="ssh", hosts=[first.name, new_host(home=first.home).name])
    farcast.job_file(nodes=2, setup="mkdir built", run="hostname > $FARCAST_OUTPUT_DIR/$FARCAST_NODE_RANK")
    for _ in range(2):
        farcast("run", "--on", "shared")
        assert len(set(farcast.outputs().values())) == 2


def test_farcasts_folders_are_private(farcast, new_host):
    host = new_host()
    farcast.env["FARCAST_HOME"] = str(home := farcast.home / "fresh")
    farcast("secrets", "set", "KEY", input="value")
    farcast("run", "--on", f"ssh://{host.name}", "--", "true")
    for path in (
        home,
        home / "state.db",
        home / "secrets/KEY",
        host.home / ".farcast/node",
        host.home / ".farcast/node/jobs",
    ):
        assert stat.S_IMODE(os.stat(path).st_mode) & 0o077 == 0, path


def test_a_node_accepts_only_its_own_jobs_peers(farcast, own_pool):
    leader, follower = own_pool
    follower.run(f"ip route add blackhole {leader.address}", user="root")
    farcast.add_target("pool", type="ssh", hosts=[leader.name, follower.name], ports="21000-21001", peer_timeout=20)
    job = farcast.submit("--on", "pool", "nodes=2", "--", "echo", "ran")
    port = eventually(lambda: re.search(r":(2100\d) ", leader.run("ss -ltn")))[1]
    with socket.create_connection((leader.address, int(port)), timeout=30) as stranger:
        assert stranger.recv(30, socket.MSG_WAITALL).startswith(b"farcast-gang")
        stranger.sendall((1).to_bytes(4) + bytes(48))
        assert stranger.recv(100) == b""
    assert farcast.status(job)["state"] == "queued"
    follower.run(f"ip route del blackhole {leader.address}", user="root")
    farcast("wait", job)


def test_nodes_that_cannot_reach_each_other_say_which_ports(farcast, own_pool):
    own_pool[1].run(f"ip route add blackhole {own_pool[0].address}", user="root")
    farcast.add_target("pool", type="ssh", hosts=[host.name for host in own_pool], peer_timeout=0.5)
    assert "TCP ports 20000-29999" in farcast("run", "--on", "pool", "nodes=2", "--", "true", status=125).stderr


def test_a_pool_may_need_more_descriptors_than_the_soft_limit(farcast, ssh_target):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (12, 1024))

    client = farcast.start("run", "--on", ssh_target, "nodes=2", "--", "true", preexec_fn=lower)
    said = client.communicate()[1]
    assert client.returncode == 0, said


def test_a_mistake_in_the_job_file_costs_no_login(farcast, new_host):
    host = new_host()
    farcast("run", "--on", configure(farcast, [host.name], ""), "--", "true")
    configure(farcast, [host.name], "# An edit ends the use of the shared connection.\n")
    farcast.write("farcast.yaml", "run: [")
    farcast("run", "--on", "mine", status=2)
    assert host.logins() == 1
