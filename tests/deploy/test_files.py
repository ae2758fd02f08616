"""Each file for an engine: valid by that engine's own check, and true to the server."""

import json
import subprocess
import sys
from dataclasses import fields

import kubernetes_validate
import pytest
import typer
import yaml

from primserve.cli import app
from primserve.serving.settings import Settings
from tests.deploy.support import ROOT, program
from tests.harness import Server, save, times
from tests.support import DIGITS


def documents(name):
    return {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy" / name).read_text())}


KUBERNETES, KSERVE = documents("kubernetes.yaml"), documents("kserve.yaml")["ServingRuntime"]
POD = KUBERNETES["Deployment"]["spec"]["template"]


def compose(*profile):
    command = [program("docker-compose"), *profile, "config", "--format", "json"]
    env = {"PRIMSERVE_API_KEY": "k", "PRIMSERVE_ADMIN_KEY": "a"}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=env))["services"]


def test_compose_serves_the_models_folder_on_loopback():
    ((name, service),) = compose().items()
    assert name == "primserve"
    volumes = {volume["target"]: volume for volume in service["volumes"]}
    assert service["command"] == ["serve", "/models", "/uploads"]
    assert volumes["/models"]["source"] == str(ROOT / "models")
    assert (volumes["/uploads"]["type"], volumes["/uploads"].get("read_only")) == ("volume", None)
    assert ("127.0.0.1", "8000") in [(p["host_ip"], p["published"]) for p in service["ports"]]


def test_the_scale_profile():
    services = compose("--profile", "scale")
    assert services.keys() == {"primserve", "replica", "proxy", "prometheus"}
    assert services["replica"]["deploy"]["replicas"] == 2
    assert "PRIMSERVE_ADMIN_KEY" not in services["replica"]["environment"]
    variables = {f"PRIMSERVE_{setting.name.upper()}" for setting in fields(Settings)}
    for service in services.values():
        assert service.get("environment", {}).keys() <= variables
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert all((ROOT / v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")


def test_prometheus():
    check = [program("promtool"), "check", "config", "--syntax-only"]
    subprocess.run([*check, ROOT / "deploy/prometheus.yml"], check=True)


@pytest.mark.parametrize("kind", KUBERNETES)
def test_kubernetes_schemas(kind):
    kubernetes_validate.validate(KUBERNETES[kind], "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            KUBERNETES[kind] | {"spec": {"misspelt": 1}}, "1.33", strict=True
        )


def test_kserve_schema():
    misspelt = KSERVE | {"spec": KSERVE["spec"] | {"misspelt": 1}}
    lines = "\n".join(map(json.dumps, (KSERVE, misspelt)))
    command = [sys.executable, ROOT / "tests/deploy/kserve_types.py"]
    verdicts = subprocess.check_output(command, input=lines, text=True)
    assert verdicts.splitlines() == ["ok", "unknown field 'misspelt'"]


@pytest.mark.parametrize("pod", [POD["spec"], KSERVE["spec"]], ids=["kubernetes", "kserve"])
def test_a_pods_flags_and_probes_are_the_servers(pod, tmp_path):
    (container,) = pod["containers"]
    command, _, *flags = container["args"]
    parsed = typer.main.get_command(app).commands[command].make_context(command, flags).params
    ports = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
    (tmp_path / "broken.onnx").write_text("not a model")
    with Server(DIGITS, tmp_path) as unready:
        for probe in container.keys() & {"startupProbe", "livenessProbe", "readinessProbe"}:
            get = container[probe]["httpGet"]
            assert ports.get(get["port"], get["port"]) == parsed["port"]
            expected = 503 if probe == "readinessProbe" else 200
            assert unready.http.get(get["path"]).status_code == expected


@pytest.mark.parametrize("pod", [POD["spec"], KSERVE["spec"]], ids=["kubernetes", "kserve"])
def test_a_pod_asks_for_the_memory_that_its_budget_assumes(pod):
    resources = pod["containers"][0]["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"]


def test_kserve_serves_the_model_under_the_name_of_its_service(tmp_path):
    (flag,) = [each for each in KSERVE["spec"]["containers"][0]["args"] if "{{.Name}}" in each]
    save(tmp_path / "models" / "1", times(2))
    with Server(tmp_path / "models", flag.replace("{{.Name}}", "doubler")) as server:
        assert server.infer("doubler", x=[[4]]).json()["outputs"]["y"] == [[8]]


def test_the_kubernetes_objects_name_each_other():
    deployment, service, scaler = KUBERNETES.values()
    assert service["spec"]["selector"] == POD["metadata"]["labels"]
    assert scaler["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    targets = [port["targetPort"] for port in service["spec"]["ports"]]
    assert targets == [port["name"] for port in POD["spec"]["containers"][0]["ports"]]


def test_no_engine_kills_a_server_that_is_still_draining():
    server = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["primserve"]
    graces = (
        server["stop_grace_period"].removesuffix("s"),
        POD["spec"]["terminationGracePeriodSeconds"],
    )
    assert min(map(int, graces)) > Settings.shutdown_delay + 2 * Settings.shutdown_timeout
