"""How fast a Ray cluster is ready: scripts/lab run python benchmarks/ray_clusters.py"""

import subprocess

from harness import FARCAST, Report, in_turns, main, scratch, shell
from lab import hosts


def four_nodes(report: Report) -> None:
    head, *workers = started = hosts.start(4, path=hosts.EQUIPPED)
    with scratch() as top:
        target = "ssh://" + ",".join(host.name for host in started)
        following: list[subprocess.Popen[bytes]] = []
        ssh = f"ssh -o ControlMaster=auto -o ControlPersist=600 -o ControlPath={top}/%h"
        start = "RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token RAY_AUTH_TOKEN=by-hand ray start"
        joining = "".join(f"{ssh} {host.name} {start} --address {head.address}:6379 & all+=($!); " for host in workers)
        by_hand = shell(
            f"{ssh} {head.name} {start} --head --node-ip-address {head.address}; "
            f'{joining} for one in "${{all[@]}}"; do wait $one; done'
        )

        def ours() -> None:
            run = [FARCAST, "run", "--on", target, "nodes=4", "ray={}", "--", "echo", "ready"]
            following.append(subprocess.Popen(run, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
            assert following[-1].stdout is not None
            assert following[-1].stdout.readline() == b"[0] ready\n"

        def clear() -> None:
            while following:
                following.pop().communicate()
            for host in started:  # Each has process ids of its own, and nothing else of this name.
                host.run("pkill -KILL -f '[r]ay/|[r]ay::|[r]ay-dashboard'; rm -rf /tmp/ray", check=False)

        farcast, plain = in_turns(5, ours, by_hand, before=clear)
    report.ratio("`run` to its first line, on four nodes", farcast, "`ray start` over open SSH connections", plain, 1.2)


if __name__ == "__main__":
    main({"four_nodes": four_nodes})
