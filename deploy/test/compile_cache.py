"""examples/compile-cache: the first pod compiles and saves, and the second compiles nothing."""

import json
from pathlib import Path

import cluster
import python_image
from cluster import CHECKOUT, Json, check, init_status, is_ready, kubectl, name
from s3_store import Store

EXAMPLE = CHECKOUT / "examples/compile-cache"


class Pod:
    """What each container of a ready pod reported."""

    def __init__(self, pod: Json) -> None:
        self.name = name(pod)
        self.restore, self.warm_up, self.save, self.engine = (
            self.report(it) for it in ("restore", "warm-up", "save", "engine")
        )
        self.files = cluster.hashes_in(self.name, "/cache/openvino", "-c", "engine")

    def report(self, container: str) -> Json:
        logs = f"logs {self.name} -c {container}"
        cluster.wait_for(f"the report of {container}", lambda: "}\n" in kubectl(logs))
        return cluster.report_in(kubectl(logs))

    def __str__(self) -> str:
        return json.dumps(vars(self))


def caches(store: Store) -> list[str]:
    refs = json.loads(store.onggi("ls", "--json"))["refs"]
    return [it["manifest"] for it in refs if it["name"].startswith("compile-cache/")]


def refusal_is_no_miss(store: Store) -> None:
    wrong = {**store.credentials, "AWS_SECRET_ACCESS_KEY": "wrong"}
    cluster.create_secret("onggi-writer", wrong)
    pod = cluster.wait_for_pod(
        "compile-cache", "restore to fail", lambda it: init_status(it).get("lastState")
    )
    restore, warm_up, _ = pod["status"]["initContainerStatuses"]
    is_denied = '"error_kind":"denied"' in restore["lastState"]["terminated"]["message"]
    check(is_denied and "waiting" in warm_up["state"], "a refused pod compiles nothing", restore)
    kubectl("delete secret onggi-writer")
    cluster.create_secret("onggi-writer", store.credentials)


def check_all(store: Store, python: Path) -> None:
    packages = ("numpy", "numpy.libs", "openvino", "packaging")
    python_image.load("onggi-compile-cache", python, EXAMPLE / "engine.py", packages)
    store.onggi("push", "--ref", "about", EXAMPLE / "request.yaml")
    settings = cluster.merged("compile-cache-settings", f"ONGGI_STORE={store.url}")
    cluster.apply(cluster.scratch("compile-cache"), EXAMPLE, configMapGenerator=[settings])
    refusal_is_no_miss(store)

    ready = cluster.wait_for_pod("compile-cache", "a first pod", is_ready)
    first = Pod(ready)
    check(first.restore["miss"] and first.warm_up["compiled"], "the first pod compiles", first)
    saved = [first.save["manifest"]]
    check(first.files and caches(store) == saved, "it saves its cache", first)

    kubectl("scale deployment/compile-cache --replicas=2")
    second = Pod(
        cluster.wait_for_pod(
            "compile-cache", "a second pod", lambda it: name(it) != first.name and is_ready(it)
        )
    )
    check(second.restore["ready"] and second.files == first.files, "the second restores it", second)
    has_compiled = second.warm_up["compiled"] or second.engine["compiled"]
    check(not has_compiled, "it compiles nothing", second)
    check(second.engine["output"] == first.warm_up["output"], "it computes the same", second)
    is_idle = second.save["stats"]["written_bytes"] == 0 and caches(store) == saved
    check(is_idle, "it uploads nothing", second)

    again = Pod(cluster.restart_sandbox(ready))
    is_warm = again.restore["ready"] and not again.warm_up["compiled"]
    check(is_warm, "the first pod restarts over the cache that it compiled", again)
