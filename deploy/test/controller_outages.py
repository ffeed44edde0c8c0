"""The controller or the store is down, or there are two controllers."""

import cluster
from cluster import Json, check, get, hashes_in, name, run, scratch, wait_for
from controller_sets import (
    BUILD_BYTES,
    apply_set,
    compile_template,
    condition,
    controller_metric,
    controllers,
    engine,
    events,
    labels,
    leader,
    restart_controller,
    scale_controller,
    variant,
    wait_for_labels,
    wait_for_polls,
    wait_for_variant,
)
from fleet import NEW, OLD, Fleet, start
from s3_store import hashes, random_build


def outages(fleet: Fleet) -> None:
    one, two = (random_build(scratch(f"outages-{it}"), it, BUILD_BYTES) for it in (151, 152))
    first = fleet.push("outages/llama/old", one, OLD)
    apply_set("llama", warmNodes=0)
    wait_for_variant("llama", OLD, manifest=first)

    scale_controller(0)
    fleet.push("outages/llama/old", two, OLD)
    start(engine("no-controller", "llama", "node1"))
    is_last = hashes_in("no-controller", "/model") == hashes(one)
    check(is_last, "without the controller, a cold node mounts what the last status names")

    with fleet.link.cut():
        scale_controller(1)
        cluster.create(compile_template(fleet, "gap", "false"))
        apply_set("gap", compile={"cronJob": "compile-gap"})
        start(engine("no-store", "llama", "node1"))
        is_last = hashes_in("no-store", "/model") == hashes(one)
        check(is_last, "without the store, a warm node does")
        wait_for("the outage to show", lambda: condition("llama", "StoreReachable") == "False")
        wait_for("it to show on the new set", lambda: condition("gap", "StoreReachable") == "False")
        is_kept = variant("llama", OLD)["manifest"] == first and len(labels("llama")) == 2
        check(is_kept, "a controller that starts in the outage keeps the builds and the labels")
        is_no_miss = variant("gap", NEW)["state"] == "Warming" and not get("jobs")["items"]
        check(is_no_miss, "and takes it for no miss", variant("gap", NEW))
    wait_for("a Job once the store answers", lambda: get("jobs")["items"])
    wait_for("the switch", lambda: variant("llama", OLD)["manifest"] != first)
    check(condition("llama", "StoreReachable") == "True", "afterwards it carries on")


def task(verb: str, pod: Json) -> None:
    container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    run("on-node", pod["spec"]["nodeName"], "ctr", "-n", "k8s.io", "tasks", verb, container)


def two_controllers(fleet: Fleet) -> None:
    builds = [random_build(scratch(f"two-{it}"), it, BUILD_BYTES) for it in (161, 162)]
    ref = "two-controllers/llama/old"
    fleet.push(ref, builds[0], OLD)
    apply_set("llama", warmNodes=2)
    wait_for_labels("llama", node1="warm", node2="warm")
    wait_for_variant("llama", OLD, state="Ready")

    def version() -> str:
        return str(get("artifactset/llama")["metadata"]["resourceVersion"])

    before = version()
    restart_controller()
    check(version() == before, "an upgrade's new controller finds nothing to change in the set")

    scale_controller(2)
    old = leader()
    (standby,) = (it for it in controllers() if name(it) != name(old))
    wait_for_polls()
    is_idle = not any(controller_metric(standby, it) for it in ("leading", "api_writes_total"))
    check(is_idle, "of two controllers, one leads and the other writes nothing")

    task("pause", old)
    second = fleet.push(ref, builds[1], OLD)
    wait_for_variant("llama", OLD, manifest=second, state="Ready")
    check(controller_metric(standby, "leading"), "the other takes over from a frozen leader")
    before = version()
    task("resume", old)
    wait_for("the old leader to stand down", lambda: not controller_metric(old, "leading"))
    is_once = events("llama").count("Switched") == 1
    check(version() == before and is_once, "which does no harm when it wakes", events("llama"))
    scale_controller(1)
    leader()
