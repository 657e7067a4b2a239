"""Each launcher's settings. Those of the Ray launchers have the names of Hydra's `ray` and `ray_aws`."""

from typing import Any

JOB_KEYS = (
    *("name", "cluster", "workdir", "image", "nodes", "dependencies", "setup", "secrets", "timeout", "retry"),
    *("resources", "env", "inputs", "outputs", "slurm", "pbs", "kubernetes"),
)

_OWN = {"target": None, "python": None, "confirm": True}
_RAY = {"init": {"address": None}, "remote": {}}
_SYNC: dict[str, Any] = {"source_dir": None, "target_dir": None, "include": [], "exclude": []}
_MACHINE = {"InstanceType": "m5.large", "ImageId": None}
_COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")

DEFAULTS: dict[str, dict[str, Any]] = {
    "farcast": {
        **_OWN,
        "parallel": None,
        "file": None,
        **dict.fromkeys(JOB_KEYS),
        "resources": dict.fromkeys(("gpus", "cpus", "memory", "disk", "clouds", "regions", "spot")),
        "slurm": dict.fromkeys(("partition", "account", "qos", "constraint")),
        "pbs": dict.fromkeys(("queue", "account")),
        **{key: {} for key in ("env", "inputs", "outputs", "kubernetes", "job")},
    },
    "farcast_ray": {**_OWN, "ray": _RAY},
    "farcast_ray_aws": {
        **_OWN,
        "env_setup": {
            "pip_packages": {
                **{name: f"${{ray_pkg_version:{name}}}" for name in ("omegaconf", "ray")},
                "hydra_core": "${ray_pkg_version:hydra}",
                **dict.fromkeys(("cloudpickle", "pickle5", "hydra_ray_launcher")),
            },
            "commands": [],
        },
        "ray": {
            **_RAY,
            "run_env": "auto",
            "cluster": {
                "cluster_name": "default",
                "min_workers": 0,
                "max_workers": 1,
                "initial_workers": 0,
                "autoscaling_mode": "default",
                "target_utilization_fraction": 0.8,
                "upscaling_speed": 1.0,
                "idle_timeout_minutes": 5,
                "docker": {"image": "", "container_name": "", "pull_before_run": True, "run_options": []},
                "provider": {
                    "type": "aws",
                    "region": "us-west-2",
                    "availability_zone": None,
                    "cache_stopped_nodes": False,
                    "key_pair": {"key_name": None},
                },
                "auth": {"ssh_user": "ubuntu"},
                "head_node": _MACHINE,
                "worker_nodes": _MACHINE,
                "file_mounts": {},
                **{f"{name}_commands": [] for name in _COMMANDS},
            },
        },
        "stop_cluster": True,
        "sync_up": _SYNC,
        "sync_down": _SYNC,
        "logging": {"log_style": "auto", "color_mode": "auto", "verbosity": 0},
        "create_update_cluster": dict.fromkeys(("no_restart", "restart_only", "no_config_cache"), False),
        "teardown_cluster": dict.fromkeys(("workers_only", "keep_min_workers"), False),
    },
}
