"""Farcast's reading of ignore files, against git's own."""

import itertools
import os
import random
import subprocess

from farcast.data.rules import IgnoreFiles

NAMES = ("a", "b.py", "c 1", "[x]")
PARTS = ("*", "**", "a", "*.py", "?", "b.*", "c\\ 1", "c*[0-9]", "[!a]*", "*[[:digit:]]", "\\[x]", "[]a]", "[")


def test_seeded_ignore_files_leave_what_git_leaves(tmp_path):
    folders = ["", "a", "c 1", "a/a", "a/c 1"]
    files = {os.path.join(*pair) for pair in itertools.product(folders, NAMES)} - set(folders)
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    dice = random.Random(1)

    def line():
        start, end = dice.choice(("", "", "!", "!", "/", "!/", "#")), dice.choice(("", "", "", "/", "  ", "\r"))
        return start + "/".join(dice.choices(PARTS, k=dice.choice((1, 1, 2, 3)))) + end + "\n"

    for _ in range(300):
        texts = {folder: "".join(line() for _ in range(dice.randint(0, 5))) for folder in ("", "a")}
        for folder, text in texts.items():
            (tmp_path / folder / ".rules").write_text(text)
        command = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.rules"]
        listed = subprocess.check_output(command, cwd=tmp_path, text=True).split("\0")
        rules = IgnoreFiles(bytes(tmp_path), [".rules"])
        assert {name for name in files if not rules.ignores(name.encode())} == files & set(listed), texts
