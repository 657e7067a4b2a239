"""Where a retry goes when one of its nodes was silent."""

import pytest

from farcast.lifecycle.actions import placing, relaunch
from farcast.lifecycle.context import Context
from farcast.lifecycle.state.assess import Assessment
from farcast.model.job import Job
from farcast.model.launch import Launch, RankPlacement, Target
from farcast.model.submission import Submission, TrialWorker

TARGET = Target("lab", "ssh", {"hosts": [{"host": host} for host in "abcd"]})


def on(hosts):
    return tuple(RankPlacement(host=host) for host in hosts)


@pytest.mark.parametrize(
    ("worker", "silent", "chosen", "hosts"),
    [
        (TrialWorker(), 1, "cd", "ad"),
        (TrialWorker(), 1, "ca", "ac"),
        (TrialWorker(), 0, "cb", "cb"),
        (None, 1, "cd", "cd"),
    ],
)
def test_a_trial_worker_stays_with_its_queue_unless_that_host_is_lost(
    tmp_path, monkeypatch, worker, silent, chosen, hosts
):
    launch = Launch(job="j", attempt=1, target=TARGET, cluster="c", seats=on("ab"), priority=0, token="")
    submission = Submission(job=Job(run="true", nodes=2), project="p", origin=str(tmp_path), lane=worker)
    ended = Assessment(state="failed", attempt=1, cause="node_failure", blamed=silent, silent=(silent,))
    monkeypatch.setattr(placing, "place", lambda _, job, clusters, *rest: (clusters[0], on(chosen)))
    context = Context(str(tmp_path), print)
    assert relaunch._place(context, launch, ended, submission)[1] == on(hosts)
    context.close()
