"""Where packages come from: the settings of the node, the job and the client, and nodes with no route."""

import contextlib
import ssl
import subprocess
import threading

import pytest

from driver import files_in
from lab import hosts, web
from lab.index import wheel

VERSION = "python -c 'import tiny; print(tiny.VERSION)'"


@pytest.fixture
def host(farcast, new_host):
    """A new host as the target `one`."""
    farcast.add_target("one", type="ssh", hosts=[(started := new_host()).name])
    return started


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (".config/pip/pip.conf", "[global]\nindex-url = {}\n"),
        (".pip/pip.conf", "[install]\nextra_index_url =\n  {}\n"),
        (".config/uv/uv.toml", '[[index]]\nurl = "{}"\ndefault = true\n'),
    ],
)
def test_the_nodes_own_settings_are_obeyed_by_the_build_and_by_the_scripts(farcast, host, index, path, text):
    host.run(f"mkdir -p $(dirname {path})")
    host.write(path, text.format(index.simple))
    index.add("third", "1.0")
    script = f"{VERSION}; pip install -q other; uv pip install -q third; python -c 'import other, third'"
    farcast.job_file(dependencies=["tiny"], run=script)
    assert farcast("run", "--on", "one").stdout == "1.0\n"


def test_a_requirements_file_chooses_its_own_index(farcast, host, new_index):
    (own := new_index(mirror=False)).add("tiny", "1.0+cpu")
    farcast.write("requirements.txt", f"--index-url {own.simple}\ntiny\n")
    farcast.job_file(dependencies="requirements.txt", run=VERSION)
    assert farcast("run", "--on", "one").stdout == "1.0+cpu\n"


def test_the_environment_is_built_while_an_input_is_copied(farcast, host, index):
    building = threading.Event()
    index.on_download = lambda name: building.set()

    class Slow(web.Server):
        def answer(self, request):
            is_clients_test = request.client_address[0] == hosts.CLIENT_ADDRESS
            return 200, {}, b"overlapped" if is_clients_test or building.wait(30) else b"one after the other"

    with contextlib.closing(Slow()) as server:
        inputs = {"weights": f"{server.url}/weights"}
        farcast.job_file(dependencies=["tiny"], env=index.variables, inputs=inputs, run=f"{VERSION}; cat weights")
        assert farcast("run", "--on", "one").stdout.split() == ["1.0", "overlapped"]


def test_wheels_in_a_copied_input_are_there_before_the_build(farcast, host):
    name, content = wheel("tiny", "9.0")
    with contextlib.closing(web.Files()) as server:
        server.files[f"/{name}"] = content
        inputs, env = {"~/wheels/": f"{server.url}/{name}"}, {"PIP_FIND_LINKS": f"{hosts.HOME}/wheels"}
        farcast.job_file(dependencies=["tiny"], env=env, inputs=inputs, run=VERSION)
        assert farcast("run", "--on", "one").stdout == "9.0\n"


def test_a_node_without_settings_gets_the_clients(farcast, new_host, index):
    farcast.add_target("one", type="ssh", hosts=[new_host(prepare="mount --bind /dev/null /etc/pip.conf").name])
    farcast.job_file(dependencies=["tiny"], run=VERSION)
    assert farcast("run", "--on", "one", env=index.variables).stdout == "1.0\n"


@pytest.mark.parametrize("place", ["variable", "list", "script", "file", "client"])
def test_a_login_in_an_address_is_a_secret(farcast, new_host, new_index, word, place):
    (index := new_index(login=f"me:{word}")).add("tiny", "1.0")
    url = index.simple.replace("://", f"://me:{word}@")
    host = new_host(prepare="mount --bind /dev/null /etc/pip.conf" if place == "client" else "")
    farcast.add_target("one", type="ssh", hosts=[host.name])
    farcast.write("requirements.txt", f"--index-url {url}\n" * (place == "file") + "tiny\n")
    job = {
        "variable": {"dependencies": ["tiny"], "env": {"PIP_INDEX_URL": url}},
        "list": {"dependencies": [f"--index-url {url}", "tiny"]},
        "script": {"dependencies": [], "setup": f"pip install -q -i '{url}' tiny"},
    }.get(place, {"dependencies": "requirements.txt"})
    farcast.job_file(**job, run=f"env; {VERSION}")
    farcast.write(".farcastignore", "farcast.yaml\n")
    client = {"PIP_INDEX_URL": url} if place == "client" else {}
    done = farcast("run", "--on", "one", env=client)
    assert done.stdout.splitlines()[-1] == "1.0"
    assert word not in done.stdout + done.stderr + farcast("jobs", "last", "--json").stdout
    # The user's own requirements file is among the job's files, and those are stored.
    assert [name for name, text in files_in(farcast.home).items() if word in text and "snapshots" not in name] == []
    on_node = host.run(f"grep -rlF {word} . || :").split()
    assert [path for path in on_node if place != "file" or not ("/objects/" in path or "/work/" in path)] == []


def test_a_tool_whose_digest_differs_from_the_published_one_is_not_run(farcast, host, index):
    index.digests |= {name: "0" * 64 for name in index.digests if name.startswith("uv-")}
    farcast.job_file(dependencies=["tiny"], env=index.variables, run=VERSION)
    assert "does not have the digest that the index publishes" in farcast("run", "--on", "one", status=125).stderr


def test_a_host_with_no_route_gets_its_packages_and_its_python_through_the_client(farcast, host, index, channel):
    host.cut_off_from_index()
    farcast.job_file(python="3.10", dependencies=["tiny"], run=f"{VERSION}; python -V | cut -c-11")
    done = farcast("run", "--on", "one", env=index.variables)
    assert (done.stdout, "through this machine" in done.stderr) == ("1.0\nPython 3.10\n", True)
    assert host.address not in {address for address, _ in index.downloads}
    assert "Building" not in farcast("run", "--on", "one", env=index.variables).stderr


def test_a_foreign_files_own_install_works_on_a_host_with_no_route(farcast, host, index):
    host.cut_off_from_index()
    farcast.write("requirements.txt", "tiny\n")
    farcast.write("sky.yaml", f"workdir: .\nsetup: pip install -q -r requirements.txt\nrun: {VERSION}\n")
    assert farcast("run", "--on", "one", env=index.variables).stdout == "1.0\n"


def test_a_proxy_in_pips_settings_is_used(farcast, host, index, request):
    host.cut_off_from_index()
    request.addfinalizer((proxy := web.Proxy()).close)
    host.run("mkdir -p .config/pip")
    host.write(".config/pip/pip.conf", f"[global]\nindex-url = {index.simple}\nproxy = {proxy.url}\n")
    farcast.job_file(dependencies=["tiny"], run=VERSION)
    done = farcast("run", "--on", "one")
    assert (done.stdout, "through this machine" in done.stderr) == ("1.0\n", False)
    assert any("tiny-1.0" in url for url in proxy.asked)


def test_a_certificate_in_pips_settings_is_trusted(farcast, host, new_index, tmp_path):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    signed = f"-CA site.pem -CAkey site.key -addext subjectAltName=IP:{hosts.INDEX_ADDRESS}"
    script = f"{request} -subj /CN=site -out site.pem -keyout site.key && {request} -subj /CN=index {signed} "
    script += "-addext basicConstraints=CA:FALSE -out index.pem -keyout index.key"
    subprocess.run(script, shell=True, cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "index.pem", tmp_path / "index.key")
    (index := new_index(tls=tls)).add("tiny", "1.0")
    index.add("other", "1.0")
    host.run("mkdir -p .config/pip")
    host.write("site.pem", (tmp_path / "site.pem").read_text())
    settings = f"[global]\nindex-url = {index.simple}\ntrusted-host =\ncert = {hosts.HOME}/site.pem\n"
    host.write(".config/pip/pip.conf", settings)
    farcast.job_file(dependencies=["tiny"], run=f"{VERSION}; uv pip install -q other")
    assert farcast("run", "--on", "one").stdout == "1.0\n"
