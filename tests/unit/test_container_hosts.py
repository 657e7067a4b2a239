"""What a node's scheduler and registries hand to a container engine, where the lab has no such hardware or service."""

from farcast.runner.containers import base, docker, engines, pyxis


def test_slices_of_a_gpu_and_amds_assignment_reach_the_container(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1a,MIG-2b")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5")
    assert engines.gpus_for(None, None).uuids == ["MIG-1a", "MIG-2b"]
    assert base.login_variables()["ROCR_VISIBLE_DEVICES"] == "4,5"


def install(monkeypatch, folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:/usr/bin:/bin")


def test_enroot_finds_docker_hubs_login_under_the_host_that_it_asks_for(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, "enroot", 'cp "$ENROOT_CONFIG_PATH/.credentials" "$3"')
    pyxis._import("me/private", str(tmp_path / "image"), ["me", "pw"], str(tmp_path / "settings"), lambda: None)
    assert "machine registry-1.docker.io login me password pw\n" in (tmp_path / "image").read_text()


def test_the_nodes_own_role_logs_in_to_amazons_registry_and_to_no_other(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, "aws", 'echo "$*"')
    login = docker._ecr_login("123456789012.dkr.ecr.eu-west-1.amazonaws.com", lambda: None)
    assert login == ["AWS", "ecr get-login-password --region eu-west-1"]
    assert docker._ecr_login("123456789012.dkr.ecr.eu-west-1.amazonaws.com.example.org", lambda: None) is None
