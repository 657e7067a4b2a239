"""No files import each other in a circle. An import inside a function counts like any other."""

import graphlib
import itertools

import grimp


def circle_in(*packages):
    """The modules of one circle, each of which imports the next. Empty if there is none.

    Imports that only the type checker sees do not count, because they never run.
    """
    graph = grimp.build_graph(*packages, exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_the_source_has_no_circle():
    assert circle_in("farcast", "hydra_plugins.farcast_launcher") == []


def test_a_circle_that_hides_inside_a_function_is_found(tmp_path, monkeypatch):
    (package := tmp_path / "planted").mkdir()
    (package / "__init__.py").touch()
    (package / "first.py").write_text("from planted import second")
    (package / "second.py").write_text("import planted.third")
    (package / "third.py").write_text("def late():\n    from planted.first import second")
    monkeypatch.syspath_prepend(tmp_path)
    steps = {
        (one.removeprefix("planted."), other.removeprefix("planted."))
        for one, other in itertools.pairwise(circle_in("planted"))
    }
    assert steps == {("first", "second"), ("second", "third"), ("third", "first")}
