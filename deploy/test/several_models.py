"""The parts of deploy/ applied separately: one node cache, and models in three namespaces."""

import os
from pathlib import Path

import cluster
from cluster import CHECKOUT, Json, check, get, is_ready, kubectl, name
from init_container import create_secrets, init_report
from s3_store import Store, hashes, random_build

DEPLOY = CHECKOUT / "deploy"
INSTANCE = "app.kubernetes.io/instance"
# The manual's patch for a model's size.
SIZE = """
- op: replace
  path: /spec/template/spec/initContainers/0/resources/requests/ephemeral-storage
  value: {}
"""


class Models:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.work = cluster.scratch("several-models")
        self.builds: dict[str, Path] = {}
        for model in ("llama", "qwen"):
            self.push(model)

    def push(self, model: str) -> None:
        seed = 11 + len(self.builds)
        self.builds[model] = random_build(self.work / f"{model}-build", seed, 2 << 20)
        request = (DEPLOY / "workload/request.yaml").read_text()
        self.store.push(f"{model}/b4", self.builds[model], request)

    def install(self, part: str, *settings: str) -> None:
        maps = [self.store.settings(*settings)]
        cluster.apply(self.work / part, DEPLOY / part, configMapGenerator=maps)

    def deploy(self, model: str, size: str = "1Gi", **fields: object) -> None:
        cluster.apply(
            self.work / model,
            DEPLOY / "workload",
            namePrefix=f"{model}-",
            labels=[{"pairs": {INSTANCE: model}, "includeSelectors": True}],
            configMapGenerator=[cluster.merged("onggi-request", f"candidates={model}/*")],
            patches=[{"target": {"kind": "Deployment"}, "patch": SIZE.format(size)}],
            **fields,
        )

    def engine(self, model: str) -> Json:
        """Waits for it, and checks its files."""
        pod = cluster.wait_for_pod(
            "engine", model, lambda it: it["metadata"]["labels"][INSTANCE] == model and is_ready(it)
        )
        found = cluster.hashes_in(name(pod), "/models/ready", "-c", "engine")
        check(found == hashes(self.builds[model]), f"the engine of {model} has its files", found)
        return pod

    def two_share_a_namespace(self) -> None:
        create_secrets(self.store)
        self.install("node")
        kubectl(f"rollout status daemonset/onggi-peer --timeout={cluster.DEADLINE}s")
        for model in self.builds:
            self.deploy(model)
        for model in self.builds:
            pod = self.engine(model)
            selector = get(f"deployment/{model}-engine")["spec"]["selector"]["matchLabels"]
            pods = get(f"pods -l {','.join(map('='.join, selector.items()))}")["items"]
            check(list(map(name, pods)) == [name(pod)], "its Deployment selects no other pod", pods)

    def model_too_large_is_not_scheduled(self) -> None:
        self.deploy("huge", size="1Pi")

        def refusal(pod: Json) -> bool:
            return "Insufficient ephemeral-storage" in str(pod["status"].get("conditions"))

        pod = cluster.wait_for_pod("engine", "the scheduler to refuse", refusal)
        check(name(pod).startswith("huge"), "a model that no disk fits is not scheduled", pod)
        kubectl("delete -k", self.work / "huge")

    def removing_one_leaves_the_other(self) -> None:
        kubectl("delete --cascade=foreground -k", self.work / "llama")
        kubectl("delete pods -l", f"{INSTANCE}=qwen")
        stats = init_report(self.engine("qwen"))["stats"]
        check(stats["cache_bytes"] > 0, "without llama, qwen still starts from the cache", stats)
        kubectl("delete --cascade=foreground -k", self.work / "qwen")

    def another_namespace_uses_the_peers(self) -> None:
        peers = get("service/onggi-peers")["metadata"]["namespace"]
        token = get("secret/onggi-peer-token")
        with cluster.namespace("team-b"):
            cluster.create({**token, "metadata": {"name": name(token)}})
            cluster.create_secret("onggi-reader", self.store.credentials)
            self.install("client", f"ONGGI_PEERS=http://onggi-peers.{peers}:7420")
            # A build that the node's cache lacks, so that it has to come through the peer.
            self.push("gemma")
            self.deploy("gemma")
            stats = init_report(self.engine("gemma"))["stats"]
            check(stats["peer_bytes"] > 0 == stats["read_bytes"], "they came from the peer", stats)

    def cache_leaves_the_disk_free(self) -> None:
        shipped = cluster.render(DEPLOY / "node")["ConfigMap/onggi"]["data"]
        check(shipped["ONGGI_CACHE_MIN_FREE"] == "20%", "the cache has a floor of 20%", shipped)
        with cluster.namespace("full-disk"):
            create_secrets(self.store)
            # More than any disk in use has free.
            self.install("client", "ONGGI_CACHE_MIN_FREE=99%", "ONGGI_PEERS=")
            self.push("phi")
            self.deploy("phi")
            self.engine("phi")
            kubectl("delete pods -l", f"{INSTANCE}=phi")
            stats = init_report(self.engine("phi"))["stats"]
            is_uncached = stats["read_bytes"] >= 2 << 20
            check(is_uncached, "below the floor, pods start and the cache keeps nothing", stats)

    def restricted_namespace_reads_the_store(self) -> None:
        with cluster.namespace("restricted"):
            kubectl("label namespace restricted pod-security.kubernetes.io/enforce=restricted")
            cluster.create_secret("onggi-reader", self.store.credentials)
            self.install("client")
            component = os.path.relpath(DEPLOY / "no-node-cache", self.work / "llama")
            self.deploy("llama", components=[component])
            pod = self.engine("llama")
            log = kubectl(f"logs {name(pod)} -c prepare")
            is_direct = init_report(pod)["stats"]["read_bytes"] > 0 and "warning" not in log
            check(is_direct, "under the Restricted standard they came from the store", log)


def check_all(store: Store) -> None:
    models = Models(store)
    models.two_share_a_namespace()
    models.model_too_large_is_not_scheduled()
    models.removing_one_leaves_the_other()
    models.another_namespace_uses_the_peers()
    models.cache_leaves_the_disk_free()
    models.restricted_namespace_reads_the_store()
