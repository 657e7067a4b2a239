"""Keeps the import paths that plugins were given in a release working after their modules have moved."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

MOVED = {
    "farcast.runner.errands": "farcast.runner.job.prefetch",
    "farcast.runner.keeper": "farcast.runner.pods.init",
    "farcast.runner.outputs": "farcast.runner.storage.outputs",
    "farcast.runner.protocol.excerpts": "farcast.runner.shared.excerpts",
    "farcast.runner.protocol.files": "farcast.runner.shared.files",
    "farcast.runner.protocol.filters": "farcast.runner.shared.filters",
    "farcast.runner.protocol.messages": "farcast.runner.shared.messages",
    "farcast.runner.protocol.objects": "farcast.runner.shared.objects",
    "farcast.runner.protocol.programs": "farcast.runner.shared.programs",
    "farcast.runner.protocol.rclone": "farcast.runner.shared.rclone",
    "farcast.runner.protocol.releases": "farcast.runner.shared.releases",
    "farcast.runner.protocol.web": "farcast.runner.shared.web",
    "farcast.runner.root": "farcast.runner.storage.root",
    "farcast.runner.sampling": "farcast.runner.resources.sampling",
    "farcast.schedulers.ray.specs": "farcast.schedulers.ray_specs",
    "farcast.schedulers.spreading": "farcast.schedulers.broadcast",
}


class MovedModules:
    """A finder and loader for the end of `sys.meta_path`, where it is asked only about modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in MOVED:
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        """The old name becomes the same module as the new one."""
        import importlib

        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
