"""What the manual names exists, and what it shows is valid. Nothing here launches a job."""

import json
import re
import shlex
import tomllib

import click
import pages
import pytest
import reference

from farcast import Client, GroupHandle, JobHandle, plugins
from farcast.cli.arguments import file_and_overrides
from farcast.cli.main import COMMANDS
from farcast.cli.main import farcast as farcast_command
from farcast.formats.config import Config
from farcast.formats.shapes import fields_of
from farcast.model.job import Job
from farcast.model.pipeline import StepKeys
from lab import CHECKOUT

NAMES = [name for section in COMMANDS.values() for name in section]
EXAMPLES = sorted(str(path.relative_to(CHECKOUT)) for path in CHECKOUT.glob("examples/*/*.yaml"))
PLACEHOLDERS = {"SHELL": "bash"}
"""Those that the parser would not take as they stand."""

every_page = pytest.mark.parametrize("page", pages.PAGES)


def code_of(page):
    """Every line that could be typed."""
    typed = [command for block in pages.blocks(page, "console") for command in pages.typed(block)]
    units = re.findall(r"(?m)^ExecStart=\S*/(.*)", "".join(pages.blocks(page, "ini")))
    comments = re.findall(r"(?m)^# +(farcast .*)", pages.text_of(page))
    return [*typed, *pages.indented(page), *pages.spans(page), *units, *comments]


def parse(text):
    """Raises click's error for what would not be accepted. A command's name alone is only a mention of it."""
    name, *words = shlex.split(re.sub(r"…|\[(?=[A-Zk-])|(?<=[A-Z…])\]", "", text), comments=True)
    command = farcast_command.get_command(click.Context(farcast_command), name)
    if isinstance(command, click.Group) and words:
        _, command, words = command.resolve_command(click.Context(command), words)
    if words:
        context = command.make_context(name, [PLACEHOLDERS.get(word, word) for word in words])
        file_and_overrides(context.params.get("given", ()))


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", pages.text_of(page)):
        target = (CHECKOUT / page).parent / path if path else CHECKOUT / page
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_messages_that_troubleshooting_quotes_are_farcasts_own():
    source = "".join(path.read_text() for path in (CHECKOUT / "src").rglob("*.py"))
    quoted = re.findall(r"`([a-z]+(?: [a-z]+)+)`", pages.text_of("docs/troubleshooting.md"))
    messages = [text for text in quoted if not text.startswith("farcast ")]
    assert (len(messages) > 5, [text for text in messages if text not in source]) == (True, [])


def test_the_readme_lists_every_page():
    readme = pages.text_of("README.md")
    assert [
        page for page in pages.PAGES if not re.match("README|docs/formats/", page) and f"({page})" not in readme
    ] == []


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_reference_is_what_the_code_gives(page):
    assert pages.text_of(page) == reference.regenerated(pages.text_of(page)), "run scripts/reference"


def test_the_reference_has_every_command_and_every_key_once():
    assert re.findall(r"(?m)^### (.*)", pages.text_of("docs/commands.md")) == NAMES
    keys = re.findall(r"(?m)^\| `([a-z][\w.]*)` \| [^|]+ \|[^|]*\| .+ \|$", pages.text_of("docs/job-file.md"))
    assert sorted(keys) == sorted(key for struct in (Job, StepKeys) for key, _ in reference.keys_of(struct))


@pytest.mark.parametrize(
    ("kind", "page"),
    [("ssh", "targets"), ("slurm", "batch"), ("pbs", "batch"), ("kubernetes", "kubernetes"), ("ray", "ray")],
)
def test_a_targets_page_has_each_of_its_settings(kind, page):
    cells = " ".join(re.findall(r"(?m)^\|([^|]*)\|", pages.text_of(f"docs/{page}.md")))
    settings = fields_of(plugins.load("farcast.schedulers", kind).Settings)
    assert [key for key in settings if f"`{key}`" not in cells] == []


@pytest.mark.parametrize("page", pages.PAGES + EXAMPLES)
def test_every_command_is_one_that_the_parser_takes(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refused = []
    for line in code_of(page):
        for name in re.findall(r"\w+\.pem", line):
            (tmp_path / name).touch()
        whole = re.search(r"(?:^|\$\(|lab up )farcast ((?:'[^']*'|[^)])+)", line)
        # Prose often leaves `farcast` out, and with it the arguments that it is not about. `ssh` may be OpenSSH's.
        if whole or re.match(rf"(?!ssh [a-z-])({'|'.join(NAMES)}) ", line):
            try:
                parse(whole[1] if whole else line)
            except click.UsageError as error:
                if whole or not isinstance(error, click.MissingParameter):
                    refused.append((line, error.format_message()))
    assert refused == []


@pytest.mark.parametrize("text", ["job", "logs --tails 3", "cost --by day", "pull JOB DIR more", "run a.yaml b.yaml"])
def test_a_wrong_command_would_be_noticed(text):
    with pytest.raises(click.UsageError):
        parse(text)


@every_page
def test_a_block_without_a_fence_holds_commands_or_a_diagram(page):
    lines = [line for line in pages.indented(page) if not (line.startswith("farcast ") or pages.is_upkeep(line))]
    assert [line for line in lines if "─" not in line] == []


@every_page
def test_the_projects_own_scripts_exist_with_their_options(page):
    for command in [part for line in code_of(page) for part in line.split(" && ") if pages.is_upkeep(part)]:
        paths = re.findall(r"\b(?:scripts|benchmarks|tests)/[\w./]+", command)
        assert [path for path in paths if not (CHECKOUT / path).exists()] == []
        if paths and "farcast" not in command and "scripts/test" not in paths:  # Those options are another program's.
            source = pages.text_of(paths[-1].replace("scripts/faults", "tests/faults/__main__.py"))
            assert [option for option in re.findall(r" (--[\w-]+)", command) if f'"{option}"' not in source] == []
        for script, verb in re.findall(r"(scripts/(?:lab|peers)) ([a-z]+)", command):
            assert f"#   {script} {verb} " in pages.text_of(script)


@pytest.mark.parametrize("kind", [Client, JobHandle, GroupHandle])
def test_every_method_in_the_tables_of_the_python_page_exists(kind):
    (table,) = re.findall(rf"(?m)^\| `{kind.__name__}`.*\n((?:\|.*\n)+)", pages.text_of("docs/python.md"))
    cells = " ".join(row.split("|")[2 if kind is Client else 1] for row in table.splitlines())
    assert set() < set(re.findall(r"`(\w+)[`(]", cells)) - {"id"} <= set(dir(kind))


def test_the_extras_that_the_manual_names_are_the_projects():
    extras = tomllib.loads(pages.text_of("pyproject.toml"))["project"]["optional-dependencies"].keys()
    rows = re.findall(r"(?m)^\| (`.*?) \|", pages.text_of("docs/install.md").partition("## Extras")[2])
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == extras - {"dev", "lab"}
    manual = "".join(map(pages.text_of, pages.PAGES))
    assert set() < set(re.findall(r"install\.md#extras\) `(\w+)`", manual)) <= extras


@every_page
def test_no_page_asks_an_index_for_farcast(page):
    assert re.findall(r"install (?:-\S+ )*['\"]?farcast(?:\[[\w,]+\])?['\"`\s](?!@)", pages.text_of(page)) == []


def test_every_job_file_and_configuration_is_valid(farcast):
    files = list(CHECKOUT.glob("examples/*/farcast.yaml"))
    for number, text in enumerate(text for page in pages.PAGES for text in pages.blocks(page, "yaml")):
        if re.search(r"(?m)^(targets|notify):$", text):
            (farcast.home / "config.yaml").write_text(text)
            assert Client(farcast.home).targets()[1:] or Config(str(farcast.home / "config.yaml")).notify()
        elif re.search(r"(?m)^controller:", text):
            (farcast.home / "config.yaml").write_text(text)
            assert Config(str(farcast.home / "config.yaml")).controller()
        elif "scrape_configs" not in text:  # That one is Prometheus's, and is followed with its page.
            files.append(
                farcast.write(f"{number}.yaml", text if re.search(r"(?m)^(run|steps):", text) else f"{text}run: x")
            )
    checked = json.loads(farcast("check", "--json", *files, status=None).stdout)
    assert [one["errors"] for one in checked] == [[]] * len(files)
