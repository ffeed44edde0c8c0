"""Driving the cluster that scripts/with-kubernetes started."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Json = dict[str, Any]

CHECKOUT = Path(__file__).resolve().parents[2]
# Only against hanging: a step takes seconds.
DEADLINE = 300
STARTED = time.monotonic()


class Failure(Exception):
    pass


def check(holds: object, claim: str, seen: object = "") -> None:
    if not holds:
        raise Failure(f"not so: {claim}\n{seen}")
    print(f"[{time.monotonic() - STARTED:4.0f} s] ok: {claim}")


def attempt(*command: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=3 * DEADLINE, check=False
    )


def run(*command: str | Path, stdin: str = "") -> str:
    done = attempt(*command, stdin=stdin)
    if done.returncode:
        raise Failure(f"{command} exited {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


def kubectl(line: str, *more: str | Path, stdin: str = "") -> str:
    return run("kubectl", *line.split(), *more, stdin=stdin)


def get(what: str) -> Json:
    found: Json = json.loads(kubectl(f"get -o json {what}"))
    return found


def create(*objects: Json) -> None:
    kubectl("create -f -", stdin="".join(map(json.dumps, objects)))


def as_env(variables: dict[str, str]) -> list[Json]:
    return [{"name": key, "value": value} for key, value in variables.items()]


def create_secret(secret: str, values: dict[str, str], *flags: str) -> None:
    literals = [f"--from-literal={key}={value}" for key, value in values.items()]
    kubectl(f"create secret generic {secret}", *literals, *flags)


@contextlib.contextmanager
def namespace(title: str) -> Iterator[None]:
    """Makes a namespace the default. Unless the block fails, its workloads end with it."""
    kubectl(f"create namespace {title}")
    wait_for("a service account", lambda: get(f"serviceaccounts -n {title}")["items"], pause=0.2)
    kubectl(f"config set-context --current --namespace={title}")
    yield
    kubectl(f"delete namespace {title} --wait=false")
    kubectl("config set-context --current --namespace=default")


def scratch(folder: str) -> Path:
    """A folder that goes with the cluster."""
    path = Path(os.environ["KUBE_STATE"], "scratch", folder)
    path.mkdir(parents=True, exist_ok=True)
    return path


def on_disk(node: str, path: str) -> Path:
    """Where the checks find what a node has at `path`, which is below /var."""
    return Path(os.environ["KUBE_STATE"], node, "disk", path.lstrip("/"))


def load_image(image: str, lay_out: Callable[[Path], object], config: Json | None = None) -> None:
    """Gives every node `image:local`, with what `lay_out` puts into a folder."""
    root = scratch(f"images/{image}")
    lay_out(root)
    run("load-image", f"{image}:local", root, *([json.dumps(config)] if config else []))
    shutil.rmtree(root)


def load_onggi(binary: Path) -> None:
    """With the user, the variables and the entry point that the Dockerfile gives the image."""
    last_stage = (CHECKOUT / "deploy/Dockerfile").read_text().rpartition("\nFROM ")[2]
    said = dict(re.findall(r"(?m)^([A-Z]+) (.*)", last_stage))
    entry_point = json.loads(said["ENTRYPOINT"])
    config = {"User": said["USER"], "Env": said["ENV"].split(), "Entrypoint": entry_point}
    load_image("onggi", lambda root: run(CHECKOUT / "deploy/rootfs", binary, root), config)


def wait_for(what: str, look: Callable[[], T | None], pause: float = 1) -> T:
    end = time.monotonic() + DEADLINE
    while not (found := look()):
        if time.monotonic() > end:
            raise Failure(f"timed out waiting for {what}")
        time.sleep(pause)
    return found


def http(url: str, body: Json | None = None) -> tuple[int, str]:
    """The status and the body. Status 0 means that nothing answered."""
    data = None if body is None else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, data, timeout=DEADLINE) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()
    except OSError as error:
        return 0, str(error)


def name(pod: Json) -> str:
    return str(pod["metadata"]["name"])


def is_ready(pod: Json) -> bool:
    conditions = pod["status"].get("conditions", [])
    return any(it["type"] == "Ready" and it["status"] == "True" for it in conditions)


def wait_for_pod(app: str, what: str, test: Callable[[Json], object]) -> Json:
    def look() -> Json | None:
        pods = get(f"pods -l app.kubernetes.io/name={app}")["items"]
        return next((pod for pod in pods if test(pod)), None)

    return wait_for(what, look)


def hashes_in(pod: str, folder: str, *flags: str) -> dict[str, str]:
    """The SHA-256 of each file that a container with a shell finds in `folder`."""
    script = f"cd {folder} && find . -type f -exec sha256sum {{}} +"
    lines = kubectl(f"exec {pod}", *flags, "--", "sh", "-c", script).splitlines()
    return {path: digest for digest, path in (line.split(maxsplit=1) for line in lines)}


def init_status(pod: Json) -> Json:
    """Of its first init container."""
    status: Json = pod["status"].get("initContainerStatuses", [{}])[0]
    return status


def restart_sandbox(pod: Json) -> Json:
    """Waits until the pod has run its init containers again, and is ready."""
    kill_sandbox(pod)

    def look() -> Json | None:
        now = get(f"pod/{name(pod)}")
        before, after = (
            it["status"]["containerStatuses"][0].get("containerID") for it in (pod, now)
        )
        has_run_again = init_status(now).get("containerID") != init_status(pod)["containerID"]
        return now if has_run_again and before != after and is_ready(now) else None

    return wait_for("the pod to restart", look)


def report_in(log: str) -> Json:
    """The JSON object among the lines that onggi printed."""
    found: Json = json.loads(next(line for line in log.splitlines() if line.startswith("{")))
    return found


def finish_job(job: str) -> Json:
    """Waits for a Job to complete at its first try, and returns its report."""

    def look() -> Json | None:
        status: Json = get(f"job/{job}")["status"]
        return status if status.get("completionTime") or status.get("failed") else None

    status = wait_for(f"the Job {job}", look)
    log = kubectl(f"logs job/{job}")
    check(not status.get("failed"), f"the Job {job} completes", log)
    return report_in(log)


def write_overlay(overlay: Path, base: Path, **fields: object) -> Path:
    """An overlay of `base` that names the local images and has `fields`."""
    overlay.mkdir(exist_ok=True)
    names = ("onggi", "onggi-worker", "onggi-compile-cache", "busybox")
    images = [{"name": it, "newTag": "local"} for it in names]
    content = {"resources": [os.path.relpath(base, overlay)], "images": images, **fields}
    (overlay / "kustomization.yaml").write_text(json.dumps(content))
    return overlay


def apply(overlay: Path, base: Path, **fields: object) -> None:
    kubectl("apply -k", write_overlay(overlay, base, **fields))


def merged(config_map: str, *literals: str) -> Json:
    """An entry of an overlay's `configMapGenerator`."""
    return {"name": config_map, "behavior": "merge", "literals": literals}


def parse(manifests: str) -> dict[str, Json]:
    """The objects of a YAML stream by `Kind/name`, whether or not the cluster knows their kinds."""
    text = kubectl("patch --local --type merge -p {} -o json -f -", stdin=manifests).strip()
    objects = {}
    while text:
        found, end = json.JSONDecoder().raw_decode(text)
        objects[f"{found['kind']}/{name(found)}"] = found
        text = text[end:].lstrip()
    return objects


def render(overlay: Path) -> dict[str, Json]:
    return parse(kubectl("kustomize", overlay))


def kill_sandbox(pod: Json) -> None:
    """As a reboot would: the kubelet keeps the volumes, and runs the init containers again."""
    ctr = ("on-node", pod["spec"]["nodeName"], "ctr", "-n", "k8s.io")
    labels = (
        f'labels."io.kubernetes.pod.uid"=="{pod["metadata"]["uid"]}",'
        'labels."io.cri-containerd.kind"==sandbox'
    )
    (sandbox,) = run(*ctr, "containers", "ls", "-q", labels).split()
    run(*ctr, "tasks", "kill", "-s", "KILL", sandbox)


def explain() -> None:
    """Prints what the cluster knows about a failure."""
    for line in (
        "get pods,jobs --all-namespaces -o wide",
        "get events --all-namespaces --field-selector type=Warning",
        "logs -l app.kubernetes.io/name --all-containers --prefix --ignore-errors --tail 20",
    ):
        done = attempt("kubectl", *line.split())
        print(f"$ kubectl {line}\n{done.stdout}{done.stderr}", file=sys.stderr)
    if (log := scratch("s3") / "log").exists():
        lines = log.read_text(errors="replace").splitlines()[-15:]
        print("The end of the S3 server's log:", *lines, sep="\n", file=sys.stderr)
