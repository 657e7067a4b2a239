"""Fetches the packages that the lab's index and channel serve. `scripts/lab install` runs this, outside the lab."""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = Path(__file__).with_name("packages")


def rows(path):
    return [words for line in path.read_text().splitlines() if (words := line.partition("#")[0].split())]


def fetch_wheels(listing, folder):
    host = subprocess.check_output(["/usr/bin/python3", "-V"], text=True).split()[1]
    for version, *names in rows(listing):
        if version == "source":
            command = ["wheel", "--no-deps", f"--wheel-dir={folder}"]
        else:
            python = f"--python-version={host if version == 'host' else version}"
            command = ["download", "--only-binary=:all:", python, f"--find-links={folder}", f"--dest={folder}"]
        subprocess.run(
            [sys.executable, "-m", "pip", "-qq", "--disable-pip-version-check", *command, *names], check=True
        )
    digests = {wheel.name: hashlib.sha256(wheel.read_bytes()).hexdigest() for wheel in folder.glob("*.whl")}
    (folder / "digests.json").write_text(json.dumps(digests))


def fetch_channel(listing, folder):
    indexes = {"noarch": {}}
    with tempfile.TemporaryDirectory() as scratch:
        for number, specs in enumerate(rows(listing)):
            places = [f"--root-prefix={scratch}", f"--prefix={scratch}/{number}"]
            options = ["--yes", "--quiet", "--download-only", "--override-channels", "--channel=conda-forge"]
            subprocess.run(["micromamba", "create", *places, *options, *specs], check=True, stdout=subprocess.DEVNULL)
        for path in Path(scratch).glob("pkgs/**/info/repodata_record.json"):
            record = json.loads(path.read_text())
            subdir, name = record["subdir"], record.pop("fn")
            (folder / subdir).mkdir(exist_ok=True)
            shutil.copy(path.parents[2] / name, folder / subdir)
            kind = "packages.conda" if name.endswith(".conda") else "packages"
            entry = {key: value for key, value in record.items() if key not in ("url", "channel") and value != ""}
            indexes.setdefault(subdir, {}).setdefault(kind, {})[name] = entry
    for subdir, index in indexes.items():
        (folder / subdir / "repodata.json").write_text(json.dumps({"info": {"subdir": subdir}, "packages": {}} | index))


def main(tools):
    for name, fetch in (("wheels", fetch_wheels), ("channel", fetch_channel)):
        listing, folder = PACKAGES / f"index.{name}", tools / name
        if fetch is fetch_channel and not shutil.which("micromamba"):
            print("Without micromamba, the tests that need a conda channel skip.", file=sys.stderr)
        elif not (folder / "installed").exists() or (folder / "installed").read_text() != listing.read_text():
            print(f"Fetching the lab's {name}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            fetch(listing, folder)
            shutil.copy(listing, folder / "installed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
