"""Reads a job's `python` and `dependencies`, and the files of its snapshot that they name."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from farcast.data import scripts
from farcast.model.environments import Conda, Environment, Line, Project
from farcast.model.errors import InputError, suggest
from farcast.model.job import Job
from farcast.runner.protocol.manifest import LINK
from farcast.runner.shared.indexes import LOGIN

if TYPE_CHECKING:
    from farcast.runner.shared.blocks import Blocks

_USUAL = r"[A-Za-z][\w-]*([=>]=[\d.]+)?"
_INCLUDE = r"(-r|--requirement|-c|--constraint)[=\s]*(\S.*)"
_LOCAL = r"(?:(?:-e|--editable)[=\s]+)?(\.(?:/[^\[;\s]*)?|[\w.-]+/[^\[;:@\s]*)(?:\[([^\]]*)\])?\s*(;.*)?"
_FILE = r"(?i)([^\s\[@]+\.(?:txt|in|pip|toml|ya?ml|lock))(?:\[([^\]]*)\])?|(setup\.py)"
_REQUIREMENT = (
    r"-.*|[\w+.-]+://\S+.*|\S+\.(whl|zip|tar\.gz)|[A-Za-z0-9][\w.-]*\s*(\[[\w\s,.-]*\])?\s*"
    r"(@.+|(\(?\s*(===?|[<>]=?|[!~]=)\s*[\w.*+!-]+\s*[,)]?\s*)*(;.+)?(\s*--\S+)*)"
)
_PYTHON = r"\s*((~=|==|!=|<=|>=|<|>)?\s*3(\.\d+){0,2}(\.\*)?\s*,?\s*|<\s*4[.0]*\s*)+"
_METADATA = rb"(?:^|/)(?:pyproject\.toml|setup\.py|setup\.cfg|uv\.toml|requirements[^/]*\.(?:txt|in))\Z"
_USUAL_CAUSES = {
    "```": "This is a Markdown fence. Remove it.",
    "\xa0": "The line has a no-break space. Type a normal one.",
    "\r": "Its lines end with a bare carriage return. Save it with Unix or Windows line ends.",
    "\0": "The file is saved as UTF-16. Save it as UTF-8.",
}
_MOST_SCRIPTS = 50


class _ProjectTable(msgspec.Struct, rename="kebab"):
    requires_python: str = ""
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}


def read(
    job: Job, manifest: "Blocks", content: Callable[[bytes], bytes], places: Mapping[str, str]
) -> Environment | None:
    """Returns None for a job that needs no environment of Farcast's.

    `content` gives a file of the snapshot, and `places` where the job file has each line of its own.
    """
    reader = _Reader(manifest, content, places)
    programs = reader.programs(job)
    if job.dependencies:
        for item in job.dependencies:
            reader.add_item(item)
    else:
        reader.add_installs(job)
    if job.image and not (job.dependencies or job.python or programs):
        return None
    python = Line(job.python.strip(), places.get("python", "`python`")) if job.python else None
    if python is None and job.dependencies and not reader.conda:
        python = reader.python_version()
    if python and not re.fullmatch(_PYTHON, python.text):
        raise InputError(f"{python.place}: `{python.text}` is no version of Python 3. Write one such as `3.12`.")
    return Environment(
        python=python,
        requires_python=reader.requires_python,
        requirements=tuple(reader.requirements),
        constraints=tuple(reader.constraints),
        projects=tuple(reader.projects),
        mentions=tuple(reader.mentions),
        conda=reader.conda,
        files=reader.files,
        declared=bool(job.dependencies),
        programs=(*programs, *(["ray"] if job.ray else ())),
        in_image=job.image is not None,
    )


class _Reader:
    def __init__(self, manifest: "Blocks", content: Callable[[bytes], bytes], places: Mapping[str, str]) -> None:
        self._manifest = manifest
        self._content = content
        self._places = places
        self._clear()

    def _clear(self) -> None:
        self.requirements: list[Line] = []
        self.constraints: list[Line] = []
        self.projects: list[Project] = []
        self.mentions: list[Line] = []
        self.conda: Conda | None = None
        self.requires_python: Line | None = None
        self.files: dict[str, str] = {}
        self._included: set[str] = set()

    def programs(self, job: Job) -> list[str]:
        """Looks into the shell scripts that the job's own call, too."""
        roles = (job.ray.head, *job.ray.workers) if job.ray else ()
        texts = [text for text in (job.setup, job.prepare, job.run, job.teardown, *(r.setup for r in roles)) if text]
        seen: set[str] = set()
        for text in texts:
            for path in scripts.files_called(text):
                if path not in seen and os.fsencode(path) in self._manifest and len(seen) < _MOST_SCRIPTS:
                    seen.add(path)
                    texts.append(self._content(os.fsencode(path)).decode(errors="replace"))
        return scripts.programs_in("\n".join(texts))

    def python_version(self) -> Line | None:
        if b".python-version" not in self._manifest:
            return None
        for number, line in enumerate(self._text(".python-version", "").splitlines(), 1):
            # pyenv also takes the name of a virtual environment there, which says nothing about a version.
            if match := re.fullmatch(r"(?:c?python[-@]?)?(3\.\d+(?:\.\d+)?)", line.strip()):
                return Line(match[1], f".python-version:{number}")
        return None

    def add_item(self, item: str) -> None:
        """Adds one of `dependencies`: a file, or a line as a requirements file has it."""
        place = self._places.get(item, "`dependencies`")
        if not (match := re.fullmatch(_FILE, item.strip())):
            self._add_line(Line(item.strip(), place), "", self.requirements)
            return
        path = posixpath.normpath(match[1] or match[3])
        if path.lower().endswith((".yml", ".yaml")):
            self._add_conda(path, place)
        elif posixpath.basename(path) in ("pyproject.toml", "uv.lock", "setup.py"):
            self._require(path, place)
            self._add_project(posixpath.dirname(path) or ".", match[2], place)
        elif path.endswith((".toml", "poetry.lock", "Pipfile.lock", "pixi.lock")):
            raise InputError(
                f"{place}: {path} cannot be read. Name a requirements file, pyproject.toml or environment.yml."
            )
        else:
            self._add_file(path, place, self.requirements)

    def add_installs(self, job: Job) -> None:
        """Adds what the scripts begin by installing. If any of it is in doubt, the scripts are left to do all of it."""
        key, script = ("setup", job.setup) if job.setup and job.setup.strip() else ("run", job.run)
        try:
            for text in scripts.leading_installs(f"{job.prepare or ''}\n{script}" if key == "run" else script):
                self._add_line(Line(text, self._places.get(key, f"`{key}`")), "", self.requirements, by_pip=True)
        except InputError:
            self._clear()

    def _add_file(self, path: str, referrer: str, into: list[Line], *, by_pip: bool = False) -> None:
        if path in self._included:
            return
        self._included.add(path)
        start, pending = 0, ""
        for number, line in enumerate([*self._text(path, referrer).splitlines(), ""], 1):
            start, pending = start if pending else number, pending + re.sub(r"(^|\s)#.*", "", line).rstrip()
            if pending.endswith("\\"):
                pending = pending[:-1] + " "
            elif pending:
                whole = Line(" ".join(pending.split()), f"{path}:{start}")
                self._add_line(whole, posixpath.dirname(path), into, by_pip=by_pip)
                pending = ""

    def _add_line(self, line: Line, folder: str, into: list[Line], *, by_pip: bool = False) -> None:
        """`folder` is that of the line's own file. `by_pip`: a script's pip would read it, and that knows no lock."""
        if re.fullmatch(_USUAL, line.text):  # It saves compiling the patterns for all other forms.
            into.append(line)
            return
        text = LOGIN.sub(lambda login: login[0] if "${" in login[0] or login[0] == "git" else "***", line.text)
        if (include := re.fullmatch(_INCLUDE, text)) and "://" not in text:
            path = posixpath.normpath(posixpath.join(folder, include[2]))
            self._add_file(path, line.place, into if "-r" in include[1] else self.constraints, by_pip=by_pip)
        elif (local := re.fullmatch(_LOCAL, text)) and not text.endswith((".whl", ".zip", ".tar.gz")):
            self._add_project(posixpath.normpath(local[1]), local[2], line.place, by_pip=True)
        elif re.fullmatch(_REQUIREMENT, text):
            if links := re.fullmatch(r"(?:-f|--find-links)[=\s]+([^:]+)|(\S+\.(?:whl|zip|tar\.gz))", text):
                self._note(re.compile(b"^" + re.escape(os.fsencode(posixpath.normpath(links[1] or links[2])))))
            into.append(Line(text, line.place))
        else:
            hint = "Put each package on a line of its own, as `name` or `name==version`."
            if re.fullmatch(r"[\w.-]+=[\w.*]+(=\S+)?", text):
                hint = "One `=` is conda's spelling. Write `==`, or list it in an environment.yml."
            elif "\0" in text:
                text, hint = text.replace("\0", ""), "The file is saved as UTF-16. Save it as UTF-8."
            raise InputError(f"{line.place}: `{text[:100]}` is no requirement. {hint}")

    def _add_project(self, folder: str, extras: str | None, referrer: str, *, by_pip: bool = False) -> None:
        def has(name: str) -> bool:
            return os.fsencode(posixpath.normpath(f"{folder}/{name}")) in self._manifest

        path = posixpath.normpath(f"{folder}/pyproject.toml")
        settings = self._toml(path, referrer) if has("pyproject.toml") or not has("setup.py") else {}
        if not ({"project", "build-system"} & settings.keys() or has("setup.py")):
            raise InputError(f"{referrer}: {path} has no `[project]` table, so it lists no dependencies. Add one.")
        uv = settings.get("tool", {}).get("uv", {})
        is_locked = has("uv.lock") and not by_pip
        is_packaged = by_pip or uv.get("package", "build-system" in settings or has("setup.py"))
        names = tuple(name.strip() for name in (extras or "").split(",") if name.strip())
        self.projects.append(Project(folder=folder, extras=names, locked=is_locked, packaged=bool(is_packaged)))
        self._note(re.compile(_METADATA))
        if is_locked:
            self._require(posixpath.normpath(f"{folder}/uv.lock"), referrer)
        lines = self._text(path, referrer).splitlines() if settings else []

        def placed(text: str) -> Line:
            return Line(text, f"{path}:{next((n for n, line in enumerate(lines, 1) if text in line), 1)}")

        try:
            project = msgspec.convert(settings.get("project", {}), _ProjectTable)
        except msgspec.ValidationError as error:
            key = re.search(r"`\$\.([\w-]+)", str(error))
            raise InputError(f"{placed(key[1] if key else '').place}: in `[project]`: {error}. Mend it.") from None
        if project.requires_python and re.fullmatch(_PYTHON, project.requires_python):
            self.requires_python = self.requires_python or placed(project.requires_python)
        listed = project.dependencies + [one for name in names for one in project.optional_dependencies.get(name, ())]
        # With a lock or other sources, an index is not what decides whether these can be had.
        self.mentions += [Line(f"{one.text} @", one.place) if is_locked or uv else one for one in map(placed, listed)]

    def _add_conda(self, path: str, referrer: str) -> None:
        import yaml

        if self.conda:
            raise InputError(f"{referrer}: {path} is a second conda environment. Keep one of them.")
        try:
            root = yaml.compose(self._text(path, referrer), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            cause = getattr(error, "problem", None) or "it has a character that YAML does not allow"
            raise self._syntax_error(path, mark.line + 1 if mark else 1, f"not valid YAML: {cause}") from None

        def table(node: Any) -> dict[str, Any]:
            return {str(key.value): value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}

        def items(node: Any) -> list[Any]:
            return list(node.value) if isinstance(node, yaml.SequenceNode) else []

        def line_of(node: Any) -> Line:
            if not isinstance(node, yaml.ScalarNode) or not node.value.strip():
                raise InputError(
                    f"{path}:{node.start_mark.line + 1}: this is no package. Write `name` or `name=version`."
                )
            return Line(node.value.strip(), f"{path}:{node.start_mark.line + 1}")

        settings, packages = table(root), []
        if not items(settings.get("dependencies")):
            raise InputError(f"{path}:1: it has no list of `dependencies`, so it is no conda environment. Add one.")
        for node in items(settings["dependencies"]):
            for line in map(line_of, items(table(node).get("pip"))):
                self._add_line(line, posixpath.dirname(path), self.requirements)
            packages += [] if "pip" in table(node) else [line_of(node)]
        self.conda = Conda(
            name=str(settings["name"].value) if "name" in settings else "base",
            packages=tuple(packages),
            channels=tuple(LOGIN.sub("***", line_of(node).text) for node in items(settings.get("channels"))),
            variables={name: str(node.value) for name, node in table(settings.get("variables")).items()},
        )

    def _toml(self, path: str, referrer: str) -> dict[str, Any]:
        import tomllib

        try:
            return tomllib.loads(self._text(path, referrer))
        except tomllib.TOMLDecodeError as error:
            line = re.search(r"line (\d+)", str(error))
            raise self._syntax_error(path, int(line[1]) if line else 1, f"not valid TOML: {error}") from None

    def _syntax_error(self, path: str, number: int, cause: str) -> InputError:
        line = "".join(self._text(path, "").split("\n")[number - 1 : number])
        remedy = next((remedy for sign, remedy in _USUAL_CAUSES.items() if sign in line.rstrip("\r")), "Mend it.")
        return InputError(f"{path}:{number}: {cause}. {remedy}")

    def _text(self, path: str, referrer: str) -> str:
        return self._content(os.fsencode(self._require(path, referrer))).decode("utf-8-sig", "replace")

    def _require(self, path: str, referrer: str) -> str:
        """Returns the file's own path, which differs from `path` if that is a link."""
        if (entry := self._manifest.get(os.fsencode(path))) is None:
            names = [os.fsdecode(name) for name in self._manifest if name.count(b"/") <= path.count("/")][:2000]
            advice = suggest(path, names) or " Paths start from the workdir, and a file that git ignores is not sent."
            raise InputError(f"{referrer}: {path} is not among the job's files.{advice}")
        is_followed = entry.startswith(LINK) and path not in self.files
        self.files[path] = entry.split()[1].decode()
        if not is_followed:
            return path
        target = os.fsdecode(self._content(os.fsencode(path)))
        own = self._require(posixpath.normpath(posixpath.join(posixpath.dirname(path), target)), referrer)
        del self.files[path]
        return own

    def _note(self, pattern: re.Pattern[bytes]) -> None:
        """Makes these files part of what the environment is built from."""
        for path in filter(pattern.search, self._manifest):
            self.files[os.fsdecode(path)] = self._manifest[path].split()[1].decode()
