"""A set resolves, warms and labels, and follows the nodes and its own scale."""

import json

import cluster
from cluster import check, get, hashes_in, kubectl, name, scratch, wait_for
from controller_sets import (
    BUILD_BYTES,
    apply_set,
    condition,
    engine,
    events,
    labels,
    wait_for_labels,
    wait_for_variant,
)
from fleet import (
    FIRMWARE_LABEL,
    NEW,
    OLD,
    Fleet,
    metrics,
    restrict,
    start,
    wait_until_ready,
)
from s3_store import hashes, random_build


def fetched(node: str) -> float:
    """From any source, the node's own cache included."""
    return sum(it for series, it in metrics(node).items() if series.startswith("fetched_bytes"))


def warming(fleet: Fleet) -> None:
    restrict("warming")
    old, new = (random_build(scratch(f"warming-{it}"), it, BUILD_BYTES) for it in (101, 102))
    digest = fleet.push("warming/llama/old", old, OLD)
    apply_set("llama")
    found = wait_for_variant("llama", OLD, state="Ready", manifest=digest)
    placed = labels("llama")
    is_right = sorted(placed.values()) == ["compatible", "warm"] and "node3" not in placed
    check(is_right and found["nodes"] == 2, "one of the two nodes that fit is warm", placed)
    table = kubectl("get artifactsets")
    says_why = "NoMatch" in table and f"firmware={NEW}: no match" in table
    check(says_why, f"`kubectl get` says why the fleet is not ready:\n{table}")
    check(sorted(events("llama")) == ["NoMatch", "Resolved"], "so do its events", events("llama"))

    (warm,) = (node for node, value in placed.items() if value == "warm")
    before, on_wire = fetched(warm), fleet.link.downloaded
    start(engine("first", "llama"))
    check(get("pod/first")["spec"]["nodeName"] == warm, "a pod prefers the warm node")
    on_wire = fleet.link.downloaded - on_wire
    is_free = fetched(warm) == before > 0 and on_wire < BUILD_BYTES / 4
    check(is_free, "its mount reads no payload", (before, fetched(warm), on_wire))
    check(hashes_in("first", "/model") == hashes(old), "it has the build for its firmware")
    wait_for_labels("llama", node1="warm", node2="warm")
    check(True, "with the spare in use, another node is warmed")

    cluster.create(engine("waiting", "llama", "node3"))
    more = [engine(f"more-{it}", "llama") for it in range(3)]
    start(*more)
    nodes = {name(it): it["spec"].get("nodeName") for it in get("pods")["items"]}
    check(
        set(nodes.values()) <= {"node1", "node2", None}, "no pod lands where no build fits", nodes
    )
    fleet.push("warming/llama/new", new, NEW)
    wait_until_ready("waiting")
    check(hashes_in("waiting", "/model") == hashes(new), "the other firmware gets its own build")
    wait_for("the set to be ready", lambda: condition("llama", "Ready") == "True")

    kubectl("delete artifactset llama")
    wait_for_labels("llama")
    pods = get("pods")["items"]
    is_calm = all(it["status"]["containerStatuses"][0]["restartCount"] == 0 for it in pods)
    is_intact = len(pods) == 5 and hashes_in("first", "/model") == hashes(old)
    check(is_calm and is_intact, "deleting the set removes its labels and disturbs no pod")


def scaling(fleet: Fleet) -> None:
    old, new = (random_build(scratch(f"scaling-{it}"), it, BUILD_BYTES) for it in (111, 112))
    fleet.push("scaling/llama/old", old, OLD)
    digest = fleet.push("scaling/llama/new", new, NEW)
    apply_set("llama", warmNodes=0)
    wait_for_labels("llama", node1="compatible", node2="compatible", node3="compatible")

    kubectl("scale artifactset llama --replicas 2")
    wait_for_labels("llama", node1="warm", node2="warm", node3="warm")
    wait_for_variant("llama", OLD, state="Ready", warm=2)
    path = "/apis/onggi.io/v1alpha1/namespaces/scaling/artifactsets/llama/scale"
    scale = json.loads(kubectl(f"get --raw {path}"))
    is_whole = scale["spec"]["replicas"] == 2 and scale["status"]["replicas"] == 1
    check(is_whole and scale["status"]["selector"], "`kubectl scale` warms more nodes", scale)

    kubectl(f"label --overwrite node node2 {FIRMWARE_LABEL}={NEW}")
    wait_for_variant("llama", NEW, state="Ready", manifest=digest, nodes=2, warm=2)
    start(engine("upgraded", "llama", "node2"))
    check(hashes_in("upgraded", "/model") == hashes(new), "a node follows its firmware label")
    kubectl(f"label --overwrite node node2 {FIRMWARE_LABEL}=2027.1.0")
    wait_for_labels("llama", node1="warm", node3="warm")
    check(True, "and loses the set's label when no build fits that")
    kubectl(f"label --overwrite node node2 {FIRMWARE_LABEL}={OLD}")
