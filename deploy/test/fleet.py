"""Three nodes of two firmwares with deploy/chart installed, and a store whose bytes are counted."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import cluster
from cluster import CHECKOUT, Json, get, is_ready, kubectl, name, run, wait_for
from fleet_link import Link
from s3_store import S3_PORT, Store, with_firmware

FIRMWARE_LABEL = "furiosa.ai/firmware.version"
OLD, NEW = "2026.3.0", "2026.4.0"
FIRMWARES = {"node1": OLD, "node2": OLD, "node3": NEW}
PROFILE = (CHECKOUT / "deploy/workload/request.yaml").read_text()
# The chart's namespace.
SYSTEM = "onggi"
AGENTS = f"-n {SYSTEM} -l app.kubernetes.io/name=onggi-agent"


def without_firmware(profile: str) -> str:
    return re.sub(r"(?m)^.*\bfirmware\b.*\n", "", profile)


class Fleet:
    def __init__(self, binary: Path, corpus: Path | None, python: Path | None) -> None:
        self.corpus, self.python = corpus, python
        # Every node unpacks the image, so a smaller binary saves time three times over.
        stripped = cluster.scratch("bin") / "onggi"
        run("strip", "-o", stripped, binary)
        cluster.load_onggi(stripped)
        self.store = Store(stripped)
        self.store.relay = self.link = Link(S3_PORT)
        for node, firmware in FIRMWARES.items():
            kubectl(f"label node {node} {FIRMWARE_LABEL}={firmware}")
        kubectl(f"create namespace {SYSTEM}")
        cluster.create_secret("onggi-store", self.store.credentials, f"--namespace={SYSTEM}")
        self.values: Json = {
            "image": {"tag": "local"},
            "store": self.store.url,
            "credentials": {"existingSecret": "onggi-store"},
            # The test machine's disk may be full of other things.
            "cache": {"minFree": "100MiB"},
            "agent": {"maxUnavailable": "100%"},
        }

    def install(self, **values: object) -> None:
        """Installs or upgrades the chart. Each of `values` replaces a top-level value from now on."""
        self.values.update(values)
        release = ("onggi", CHECKOUT / "deploy/chart", "--namespace", SYSTEM)
        run("helm", "upgrade", "--install", *release, "--values=-", stdin=json.dumps(self.values))
        self.wait_for_agents()

    def wait_for_agents(self) -> None:
        def look() -> bool:
            agents = get(f"-n {SYSTEM} daemonset/onggi-agent")
            status = agents["status"]
            counts = {status.get(it) for it in ("updatedNumberScheduled", "numberReady")}
            is_seen = status.get("observedGeneration") == agents["metadata"]["generation"]
            return is_seen and counts == {len(FIRMWARES)}

        wait_for("every agent to be ready", look)

    def push(self, ref: str, folder: Path, firmware: str | None = None) -> str:
        """Returns the digest. Without a firmware, the artifact has no profile."""
        return self.store.push(ref, folder, firmware and with_firmware(PROFILE, firmware))


def agent_on(node: str) -> Json:
    def look() -> Json | None:
        pods = get(f"pods {AGENTS} --field-selector spec.nodeName={node}")["items"]
        running = (it for it in pods if "deletionTimestamp" not in it["metadata"])
        return next(filter(is_ready, running), None)

    return wait_for(f"the agent of {node}", look)


def metrics(node: str) -> dict[str, float]:
    """By names such as `trees_built_total` and `fetched_bytes_total{source="peer"}`."""
    url = f"http://{agent_on(node)['status']['podIP']}:7421/metrics"
    found = re.findall(r"(?m)^onggi_(?:agent_)?(\S+) (\S+)$", cluster.http(url)[1])
    return {series: float(value) for series, value in found}


def node_ls(node: str, *flags: str) -> str:
    return kubectl(f"exec -n {SYSTEM} {name(agent_on(node))} -- onggi node ls", *flags)


def inventory(node: str) -> Json:
    found: Json = json.loads(node_ls(node, "--json"))
    return found


def restrict(namespace: str) -> None:
    kubectl(f"label namespace {namespace} pod-security.kubernetes.io/enforce=restricted")


def volume(**attributes: str) -> Json:
    return {"csi": {"driver": "csi.onggi.io", "readOnly": True, "volumeAttributes": attributes}}


def pod_spec(source: Json, **container: object) -> Json:
    """A pod that passes the Restricted standard, and has the volume `source` at /model."""
    return {
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [
            {
                "name": "engine",
                "image": "busybox:local",
                "securityContext": {
                    "allowPrivilegeEscalation": False,
                    "capabilities": {"drop": ["ALL"]},
                },
                "volumeMounts": [{"name": "model", "mountPath": "/model"}],
                **container,
            }
        ],
        "volumes": [{"name": "model", **source}],
    }


def pod(title: str, node: str, source: Json, **container: object) -> Json:
    spec = {**pod_spec(source, **container), "nodeName": node}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": title}, "spec": spec}


def wait_until_ready(*titles: str) -> None:
    def look() -> bool:
        return set(titles) <= {name(it) for it in get("pods")["items"] if is_ready(it)}

    wait_for(f"{', '.join(titles)} to be ready", look)


def start(*pods: Json) -> None:
    cluster.create(*pods)
    wait_until_ready(*map(name, pods))


def mount_failure(title: str, text: str = "rpc error") -> str:
    """Waits for a FailedMount event of the pod that holds `text`, and returns its message."""

    def look() -> str | None:
        selector = f"reason=FailedMount,involvedObject.name={title}"
        events = get(f"events --field-selector {selector}")["items"]
        return next((it["message"] for it in events if text in it["message"]), None)

    return wait_for(f"an event of {title} with '{text}'", look)


def explain() -> None:
    cluster.explain()
    line = f"logs -n {SYSTEM} -l app.kubernetes.io/part-of=onggi --prefix --tail 25"
    done = cluster.attempt("kubectl", *line.split())
    print(f"$ kubectl {line}\n{done.stdout}{done.stderr}", file=sys.stderr)
    print(run("tail", "-n", "10", cluster.scratch("s3") / "log"), file=sys.stderr)


Scenario = Callable[[Fleet], None]


def main(scenarios: dict[str, Scenario], with_corpus: dict[str, Scenario], **values: object) -> None:
    """Starts a cluster, installs the chart with `values`, and runs the scenarios that are asked for.

    Each has a namespace of its own name, which may mount the refs that start with that name and `/`.
    """
    known = scenarios | with_corpus
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("binary", type=Path, help="the onggi to put into the image")
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(known)}; all by default")
    parser.add_argument("--corpus", type=Path, help=f"for {', '.join(with_corpus)}: real builds")
    parser.add_argument("--python", type=Path, help="the interpreter that made the corpus")
    args = parser.parse_intermixed_args()
    chosen = list(dict.fromkeys(args.scenarios or (known if args.corpus else scenarios)))
    if unknown := [it for it in chosen if it not in known]:
        parser.error(f"unknown scenario '{unknown[0]}': use {', '.join(known)}")
    if not os.access(args.binary, os.X_OK):
        parser.error(f"{args.binary} is not a program")
    if with_corpus.keys() & chosen and not (args.corpus and args.python):
        parser.error(f"{', '.join(with_corpus)} needs --corpus and --python")
    if "KUBE_STATE" not in os.environ:
        wrapper = [str(CHECKOUT / "scripts/with-kubernetes"), "--nodes", str(len(FIRMWARES))]
        os.execv(wrapper[0], [*wrapper, sys.executable, "-B", "-u", *sys.argv])

    os.umask(0o022)
    try:
        fleet = Fleet(args.binary, args.corpus, args.python)
        fleet.install(**{"access": {it: [f"{it}/*"] for it in known}, **values})
        for scenario in chosen:
            print(f"== {scenario}")
            with cluster.namespace(scenario):
                known[scenario](fleet)
    except cluster.Failure as failure:
        explain()
        sys.exit(f"{parser.prog}: {failure}")
    print(f"{parser.prog}: passed {', '.join(chosen)}")
