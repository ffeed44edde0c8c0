"""deploy/base and deploy/prefetch: the init container, the cache, the peer and the collector."""

import json
import re
import secrets
import shutil
from pathlib import Path

import cluster
import serving
from cluster import (
    CHECKOUT,
    Json,
    attempt,
    check,
    get,
    init_status,
    is_ready,
    kubectl,
    name,
)
from s3_store import Store, hashes, random_build, with_firmware


def create_secrets(store: Store) -> None:
    cluster.create_secret("onggi-reader", store.credentials)
    cluster.create_secret("onggi-collector", store.credentials)
    cluster.create_secret("onggi-peer-token", {"ONGGI_PEER_TOKEN": secrets.token_hex(16)})


def init_report(pod: Json) -> Json:
    return cluster.report_in(kubectl(f"logs {name(pod)} -c prepare"))


class Rollout:
    def __init__(self, store: Store, corpus: Path | None, python: Path | None) -> None:
        self.store, self.relay = store, store.relay
        self.python = python if corpus else None
        self.work = cluster.scratch("init-container")
        if corpus:
            self.base = CHECKOUT / "examples/worker"
            self.build = corpus / "openvino/b4-s128"
            self.request = (corpus / "profiles/openvino-b4-s128.json").read_text()
        else:
            self.base = CHECKOUT / "deploy/base"
            self.build = random_build(self.work / "right", 1)
            self.request = (CHECKOUT / "deploy/workload/request.yaml").read_text()
        self.size = sum(it.stat().st_size for it in self.build.rglob("*") if it.is_file())
        self.engines: set[str] = set()

    def push(self, ref: str, folder: Path, firmware: str | None) -> str:
        profile = with_firmware(self.request, firmware) if firmware else self.request
        return self.store.push(ref, folder, profile)

    def apply(self, request: str | None = None) -> None:
        maps = [self.store.settings()]
        if request:
            maps.append(cluster.merged("onggi-request", f"request.yaml={request}"))
        cluster.apply(self.work / "overlay", self.base, configMapGenerator=maps)

    def set_up(self) -> None:
        create_secrets(self.store)
        if python := self.python:
            serving.load_worker(python)
        self.right = self.push("llama/current", self.build, None)
        self.wrong = self.push("llama/old", random_build(self.work / "wrong", 2), "2026.2.0")
        self.apply(self.request if self.python else None)

    def new_engine(self) -> Json:
        """Waits for one more pod of the Deployment to turn ready."""
        pod = cluster.wait_for_pod(
            "engine", "an engine", lambda it: name(it) not in self.engines and is_ready(it)
        )
        self.engines.add(name(pod))
        return pod

    def check_files(self, pod: Json, claim: str) -> None:
        found = cluster.hashes_in(name(pod), "/models/ready", "-c", "engine")
        check(found == hashes(self.build), claim, found)

    def peer_turns_ready(self) -> None:
        kubectl(f"rollout status daemonset/onggi-peer --timeout={cluster.DEADLINE}s")
        self.peer = cluster.wait_for_pod("onggi-peer", "a peer", is_ready)["status"]["podIP"]

        def endpoints() -> list[str]:
            slices = get("endpointslices -l kubernetes.io/service-name=onggi-peers")["items"]
            ends = [end for it in slices for end in it["endpoints"] or []]
            return [end["addresses"][0] for end in ends if end["conditions"]["ready"]]

        addresses = cluster.wait_for("the Service's endpoints", endpoints)
        is_headless = get("service/onggi-peers")["spec"]["clusterIP"] == "None"
        check(is_headless and addresses == [self.peer], "the headless Service has the ready peer")

    def first_pod_gets_the_right_build(self) -> None:
        if self.python:
            pod = cluster.wait_for_pod("engine", "a pod", lambda it: it["status"].get("podIP"))
            serving.check_warm_up(pod)
        pod = self.first = self.new_engine()
        check(init_status(pod)["restartCount"] == 0, "the init container succeeds at once")
        selection = init_report(pod)["selection"]
        rejected = [(it["manifest"], it["reasons"]) for it in selection["rejected"]]
        check(
            rejected == [(self.wrong, ["firmware differs"])], "it rejects the firmware", selection
        )
        check(selection["manifest"] == self.right, "it selects the matching build", selection)
        moved = self.relay.downloaded
        check(moved > self.size / 2, f"{moved} bytes came from the store", self.size)

        engine = f"exec {name(pod)} -c engine --"
        uid = kubectl(f"{engine} id -u").strip()
        owned = kubectl(f"{engine} find /models/ready -user {uid}")
        check(uid != "0" and not owned, f"the engine runs as UID {uid}, which owns no file", owned)
        self.check_files(pod, "it reads exactly the build's files")
        # Anyone may write to the top of an emptyDir, so there only the mount can refuse.
        ready = Path("/models/ready")
        for path in (ready.parent / "new", ready / "new", ready / min(hashes(self.build))):
            done = attempt("kubectl", *engine.split(), "touch", path)
            check("Read-only file system" in done.stderr, f"it cannot write {path}", done)
        if self.python:
            serving.check_tokens(pod, self.python, self.build)

    def second_pod_reads_no_payload(self) -> None:
        before = self.relay.downloaded
        kubectl("scale deployment/engine --replicas=2")
        pod = self.new_engine()
        stats, moved = init_report(pod)["stats"], self.relay.downloaded - before
        is_cached = stats["cache_bytes"] > 0 and stats["read_bytes"] == stats["peer_bytes"] == 0
        check(is_cached, "a second pod takes all from the node's cache", stats)
        check(moved < self.size / 100, f"{moved} bytes came from the store", self.size)
        self.check_files(pod, "its engine reads the same files")

    def init_container_runs_again(self) -> None:
        pod = cluster.restart_sandbox(self.first)
        report = init_report(pod)
        fetched = sum(report["stats"][f"{it}_bytes"] for it in ("read", "cache", "peer", "base"))
        check(report["ready"] and not fetched, "a restarted init container keeps its files", report)
        self.check_files(pod, "the restarted engine reads them")

    def peer_metric(self, metric: str) -> int:
        text = cluster.http(f"http://{self.peer}:7420/metrics")[1]
        return int(re.findall(rf"(?m)^onggi_peer_{metric} (\d+)", text)[0])

    def peer_serves_a_pull(self) -> None:
        """To a pod that has no cache, as if it were on another node."""
        template = get("deployment/engine")["spec"]["template"]
        pull = template["spec"]["initContainers"][0]
        pull["args"] = ["pull", "--json", "llama/current", "/models/ready"]
        pull["volumeMounts"] = [{"name": "models", "mountPath": "/models"}]
        template["spec"].update(initContainers=[], containers=[pull], restartPolicy="Never")
        template["metadata"]["labels"]["app.kubernetes.io/name"] = "pull"
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "pull"}}
        before, sent = self.relay.downloaded, self.peer_metric("sent_bytes_total")
        cluster.create({**job, "spec": {"template": template}})

        stats = cluster.finish_job("pull")["stats"]
        sent = self.peer_metric("sent_bytes_total") - sent
        is_served = stats["read_bytes"] == 0 and sent >= stats["peer_bytes"] > self.size / 2
        check(is_served, f"the peer sent it {sent} bytes", stats)
        moved = self.relay.downloaded - before
        check(moved < self.size / 100, f"{moved} bytes came from the store", self.size)

    def prefetch_warms_the_node(self) -> None:
        digest = self.push("llama/next", random_build(self.work / "next", 3), "2026.6.0")
        cluster.apply(self.work / "prefetch", CHECKOUT / "deploy/prefetch")
        report = cluster.finish_job("onggi-prefetch")
        check(
            report["manifests"] == [digest] and report["complete"], "it has the next build", report
        )
        check(report["stats"]["read_bytes"] == 0, "the peer read it through", report)
        # A copy, so that root leaves nothing in the node's cache.
        on_node = cluster.on_disk("node1", "/var/cache/onggi/shared")
        cache = shutil.copytree(on_node, self.work / "cache-copy")
        pulled = self.store.onggi("pull", "--json", "--cache", cache, digest, self.work / "pulled")
        check(json.loads(pulled)["stats"]["read_bytes"] == 0, "the node's cache holds it", pulled)

    def policy_admits_the_clients(self) -> None:
        """This cluster enforces no NetworkPolicy, so only its selectors can be checked."""

        def selected(selector: Json) -> set[str]:
            labels = ",".join(map("=".join, selector["matchLabels"].items()))
            pods = get(f"pods -l {labels}")["items"]
            return {pod["metadata"]["labels"]["app.kubernetes.io/name"] for pod in pods}

        policy = get("networkpolicy/onggi-peer")["spec"]
        found = (
            selected(policy["podSelector"]),
            selected(policy["ingress"][0]["from"][0]["podSelector"]),
        )
        wanted = {"onggi-peer"}, {"engine", "pull", "onggi-prefetch"}
        check(found == wanted, "the NetworkPolicy selects the peers and their clients", found)

    def collector_keeps_what_is_named(self) -> None:
        kubectl("create job gc --from=cronjob/onggi-gc")
        report = cluster.finish_job("gc")
        check(report["kept_artifacts"] == 3 and not report["removed"], "it kept all three", report)
        done = attempt(self.store.binary, "--store", self.store.location, "verify", self.right)
        check(done.returncode == 0, "the store still holds the build whole", done)

    def no_match_keeps_the_engine_down(self) -> None:
        self.apply(with_firmware(self.request, "2027.1.0"))
        pod = cluster.wait_for_pod(
            "engine",
            "an init container to fail",
            lambda it: name(it) not in self.engines and init_status(it).get("lastState"),
        )
        code = init_status(pod)["lastState"]["terminated"]["exitCode"]
        engine = pod["status"]["containerStatuses"][0]
        never_ran = "waiting" in engine["state"] and not engine.get("containerID")
        check(code == 1 and never_ran, "with no match, the engine does not start", pod["status"])
        shown = kubectl(f"describe pod/{name(pod)}")
        reason = re.search(r"error: no match.*firmware differs \(wanted 2027\.1\.0, found.*", shown)
        check(reason, "kubectl describe says why", shown)
        print(reason and reason[0])


def check_all(store: Store, corpus: Path | None, python: Path | None) -> None:
    rollout = Rollout(store, corpus, python)
    rollout.set_up()
    rollout.peer_turns_ready()
    rollout.first_pod_gets_the_right_build()
    rollout.second_pod_reads_no_payload()
    rollout.init_container_runs_again()
    rollout.peer_serves_a_pull()
    rollout.prefetch_warms_the_node()
    rollout.policy_admits_the_clients()
    rollout.collector_keeps_what_is_named()
    rollout.no_match_keeps_the_engine_down()
