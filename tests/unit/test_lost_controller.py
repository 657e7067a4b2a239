"""Taking work back from a lost controller is all or nothing."""

import pytest
from msgspec.structs import replace

from farcast.controller.remote import recovery
from farcast.lifecycle import inventory
from farcast.lifecycle.context import Context
from farcast.lifecycle.state import writer
from farcast.model.job import Job
from farcast.model.launch import Launch, RankPlacement, Target
from farcast.model.submission import Submission


def test_a_command_that_dies_before_it_has_recorded_a_later_launch_leaves_the_work_with_the_controller(
    tmp_path, monkeypatch
):
    context, seats = Context(str(tmp_path), print), (RankPlacement(host="local"),)
    first = Launch(
        job="work", attempt=1, target=Target("local", "local"), cluster="c", seats=seats, priority=0, token=""
    )
    status = writer.create(context.jobs, first, Submission(job=Job(run="true"), project="p", origin=str(tmp_path)))
    context.controllers.add("lost", "work")
    monkeypatch.setattr(inventory, "find", lambda *_: [inventory.Found(replace(first, attempt=2), status, frozenset())])

    def recover():
        recovery.recover(context, context.controllers.get("lost"), lambda: context.controllers.end("lost"))

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as dying:
        dying.setattr(writer, "apply", die)
        with pytest.raises(KeyboardInterrupt):
            recover()
    assert context.controllers.of("work") == "lost"

    recover()
    assert (context.controllers.of("work"), context.jobs.latest_launch("work").attempt) == (None, 2)
    context.close()
