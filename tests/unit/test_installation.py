"""The command that adds an extra, for each way that Farcast may have been installed."""

import json
import shlex
from importlib import metadata

import pytest

from farcast import installation
from farcast.model.errors import missing_extra

REQUIRES = ["click>=8.2", "fastapi>=0.115; extra == 'console'", "uvicorn; extra == 'console'", "boto3; extra == 'aws'"]
PACKAGES = "'fastapi>=0.115' uvicorn"
GIT = {"url": "ssh://git@example.org/farcast.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
FROM_GIT = "git+ssh://git@example.org/farcast.git@abc"


@pytest.fixture
def advice(tmp_path):
    """The command for a copy with that record, in which HERE is a folder with a checkout and a wheel."""
    (info := tmp_path / "farcast/farcast-1.dist-info").mkdir(parents=True)
    (tmp_path / "my code").mkdir()
    (tmp_path / "f.whl").touch()
    (info / "METADATA").write_text("Name: farcast\n" + "".join(f"Requires-Dist: {line}\n" for line in REQUIRES))

    def advise(origin, installer="pip", files=()):
        (info / "INSTALLER").write_text(f"{installer}\n")
        if origin:
            (info / "direct_url.json").write_text(json.dumps(origin).replace("/HERE", str(tmp_path)))
        for name, text in files:
            (info.parent / name).write_text(text)
        words = installation.command("console", metadata.Distribution.at(info), info.parent, "python")
        return shlex.join(words).replace(str(tmp_path), "/HERE")

    return advise


@pytest.mark.parametrize(
    ("origin", "arguments"),
    [
        ({"url": "file:///HERE/my%20code", "dir_info": {}}, "'/HERE/my code[console]'"),
        ({"url": "file:///HERE/my%20code", "dir_info": {"editable": True}}, "--editable '/HERE/my code[console]'"),
        ({"url": "file:///HERE/f.whl", "archive_info": {}}, "'/HERE/f.whl[console]'"),
        ({"url": "https://example.org/f.whl"}, "'farcast[console] @ https://example.org/f.whl'"),
        (GIT, f"'farcast[console] @ {FROM_GIT}'"),
        (GIT | {"subdirectory": "tools"}, f"'farcast[console] @ {FROM_GIT}#subdirectory=tools'"),
        ({"url": "file:///HERE/deleted.whl", "archive_info": {}}, PACKAGES),
        (None, PACKAGES),
    ],
)
def test_pip_is_given_the_same_source_or_else_the_extras_own_packages(advice, origin, arguments):
    assert advice(origin) == f"python -m pip install {arguments}"


def test_an_environment_that_uv_made_has_no_pip(advice):
    assert advice(GIT, "uv") == f"uv pip install --python python 'farcast[console] @ {FROM_GIT}'"


def test_pipx_injects_the_packages(advice):
    assert advice(GIT, files=[("pipx_metadata.json", "{}")]) == f"pipx inject farcast {PACKAGES}"


RECEIPT = """[tool]
python = "3.12"
requirements = [
    { name = "farcast", extras = ["ssh"] },
    { name = "plugin", specifier = ">=2" },
    { name = "mine", editable = "/code/mine" },
    { name = "ours", git = "https://example.org/ours?rev=v1" },
]
"""


def test_a_uv_tool_keeps_its_extras_its_other_packages_and_its_python(advice):
    assert advice(GIT, "uv", [("uv-receipt.toml", RECEIPT)]) == (
        "uv tool install --with 'plugin>=2' --with-editable /code/mine --with 'ours @ git+https://example.org/ours@v1' "
        f"--python 3.12 'farcast[console,ssh] @ {FROM_GIT}'"
    )


def test_a_uv_tool_whose_wheel_is_gone_gets_the_packages(advice):
    gone = {"url": "file:///HERE/deleted.whl", "archive_info": {}}
    assert advice(gone, "uv", [("uv-receipt.toml", RECEIPT)]) == f"uv pip install --python python {PACKAGES}"


def test_a_copy_that_was_never_installed_points_at_its_checkout(monkeypatch):
    monkeypatch.setattr(installation, "_NAME", "not-installed")
    assert str(missing_extra("the console", "console")).endswith("checkout, run: pip install '.[console]'")
