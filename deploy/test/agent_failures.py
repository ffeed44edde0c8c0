"""The node agent with a slow store, after kills, upgrades and reboots, and on a full disk."""

import time

import cluster
from cluster import (
    Json,
    check,
    get,
    hashes_in,
    is_ready,
    kubectl,
    run,
    scratch,
    wait_for,
)
from fleet import (
    Fleet,
    agent_on,
    inventory,
    metrics,
    mount_failure,
    pod,
    start,
    volume,
    wait_until_ready,
)
from s3_store import hashes, random_build

MIB = 1 << 20
KUBELET_DEADLINE = 120


def restarts(title: str) -> int:
    return int(get(f"pod/{title}")["status"]["containerStatuses"][0]["restartCount"])


def waiting_pods(node: str) -> set[str]:
    return {it["pod"] for it in inventory(node)["waiting"]}


def slow(fleet: Fleet) -> None:
    size = 48 * MIB
    build = random_build(scratch("slow"), 40, size)
    fleet.push("slow/cold", build)
    fleet.push("slow/warm", random_build(scratch("slow-warm"), 41, MIB))
    start(pod("first", "node1", volume(candidates="slow/warm")))
    built, before = metrics("node1")["trees_built_total"], fleet.link.downloaded

    with fleet.link.slowed_to(size // (2 * KUBELET_DEADLINE)):
        began = time.monotonic()
        cold = volume(candidates="slow/cold")
        cluster.create(pod("patient", "node1", cold), pod("deleted", "node1", cold))
        wait_for("both to wait", lambda: waiting_pods("node1") == {"patient", "deleted"})
        uid = get("pod/deleted")["metadata"]["uid"]
        kubectl("delete pod deleted --wait=false")
        start(pod("warm", "node1", volume(candidates="slow/warm")))
        check("patient" in waiting_pods("node1"), "a warm volume is mounted beside a slow one")
        time.sleep(max(0, began + KUBELET_DEADLINE + 10 - time.monotonic()))
        event = mount_failure("patient")
        check("fetching" in event and "goes on" in event, f"the event shows progress: {event}")
        check(not is_ready(get("pod/patient")), "the download outlasts the kubelet's deadline")

    wait_until_ready("patient")
    check(hashes_in("patient", "/model") == hashes(build), "it finishes")
    times = (fleet.link.downloaded - before) / size
    is_once = metrics("node1")["trees_built_total"] == built + 1 and times < 1.15
    check(is_once, f"once, reading the store {times:.2f} times")
    folder = cluster.on_disk("node1", f"/var/lib/kubelet/pods/{uid}")
    wait_for("the deleted pod's folder to go", lambda: not folder.exists())
    mounts = run("on-node", "node1", "cat", "/proc/self/mountinfo")
    check(uid not in mounts + str(inventory("node1")), "the deleted pod leaves no mount")


def kill_agent(node: str) -> None:
    status = agent_on(node)["status"]["containerStatuses"][0]
    container = status["containerID"].split("//")[1]
    run("on-node", node, "ctr", "-n", "k8s.io", "tasks", "kill", "-s", "KILL", container)


def restart(fleet: Fleet) -> None:
    served = random_build(scratch("restart"), 50, MIB)
    fleet.push("restart/served", served)
    expected = hashes(served)["./model.bin"]
    script = f"while sha256sum /model/model.bin | grep -q {expected}; do sleep 0.5; done"
    start(pod("reader", "node2", volume(candidates="restart/served"), command=["sh", "-c", script]))

    def kill() -> None:
        kill_agent("node2")

    def upgrade() -> None:
        fleet.install(agent={**fleet.values["agent"], "podAnnotations": {"upgraded": "yes"}})

    for seed, (title, interrupt) in enumerate((("killed", kill), ("upgraded", upgrade)), 51):
        build = random_build(scratch(title), seed, 32 * MIB)
        fleet.push(f"restart/{title}", build)
        trees = cluster.on_disk("node2", "/var/lib/onggi/v1/trees")
        before = set(trees.iterdir())
        with fleet.link.stalling_after(12 * MIB):
            cluster.create(pod(title, "node2", volume(candidates=f"restart/{title}")))
            wait_for("the download to be midway", fleet.link.is_stalled, pause=0.1)
            interrupt()
            mount_failure(title, "")
            is_hidden = set(trees.iterdir()) == before and not is_ready(get(f"pod/{title}"))
            check(is_hidden, f"an agent that is {title} midway exposes no tree")
        wait_until_ready(title)
        check(hashes_in(title, "/model") == hashes(build), "the next one delivers it whole")
        check(is_ready(get("pod/reader")) and not restarts("reader"), "a running pod reads on")

    kubectl("delete pod reader killed upgraded")

    def are_gone() -> bool:
        return all(it["namespace"] != "restart" for it in inventory("node2")["volumes"])

    check(wait_for("the volumes to go", are_gone), "it unmounts what earlier agents mounted")


def reboot(fleet: Fleet) -> None:
    build = random_build(scratch("reboot"), 60)
    digest = fleet.push("reboot/model", build)
    start(pod("engine", "node3", volume(candidates="reboot/model")))
    newer = random_build(scratch("reboot-newer"), 61, MIB)
    fleet.push("reboot/model", newer)
    start(pod("newer", "node3", volume(candidates="reboot/model")))
    (tree,) = [it["tree"] for it in inventory("node3")["volumes"] if it["manifest"] == digest]

    run("stop-node", "node3")
    path = f"/var/lib/onggi/v1/trees/{tree.removeprefix('sha256:')}/files/model.bin"
    with cluster.on_disk("node3", path).open("r+b") as file:
        file.seek(5 * MIB)
        file.write(b"damage")
    with fleet.link.cut():
        run("start-node", "node3")

        def is_back(title: str) -> bool:
            return restarts(title) > 0 and is_ready(get(f"pod/{title}"))

        wait_for("the pods to come back", lambda: is_back("engine") and is_back("newer"), pause=2)
        is_same = hashes_in("engine", "/model") == hashes(build)
        check(is_same, "a pod has the build it had, though the ref moved and the store is down")
        check(hashes_in("newer", "/model") == hashes(newer), "and so has a later pod")
        check(metrics("node3")["trees_damaged_total"] == 1, "the damaged tree was repaired first")


def space(fleet: Fleet) -> None:
    disk, floor = "/var/lib/onggi-small", 20 * MIB
    run("on-node", "node1", "mkdir", disk)
    run("on-node", "node1", "mount", "-t", "tmpfs", "-o", "size=100m", "none", disk)
    cache = fleet.values["cache"]
    fleet.install(stateDir=disk, cache={"minFree": "20%"})
    builds = {it: random_build(scratch(it), at, 30 * MIB) for at, it in enumerate("abcd", 70)}
    digests = {it: fleet.push(f"space/{it}", build) for it, build in builds.items()}

    def engine(title: str) -> Json:
        return pod(title, "node1", volume(candidates=f"space/{title}"))

    def held() -> set[str]:
        found = {it["manifest"] for tree in inventory("node1")["trees"] for it in tree["artifacts"]}
        return {title for title, digest in digests.items() if digest in found}

    start(engine("a"), engine("b"))
    kubectl("delete pod b")
    wait_for("an idle tree", lambda: metrics("node1")['trees{state="idle"}'])
    start(engine("c"))
    check(held() == {"a", "c"}, "the idle tree is evicted, and not the older one in use", held())
    check(metrics("node1")["free_bytes"] >= floor, "cached frames give way to the floor")
    cluster.create(engine("d"))
    event = mount_failure("d")
    check("no room" in event and "--" not in event, f"the event says why: {event}")
    check(all(hashes_in(it, "/model") == hashes(builds[it]) for it in "ac"), "no pod lost a file")
    kubectl("delete pod c")
    wait_until_ready("d")
    check(hashes_in("d", "/model") == hashes(builds["d"]), "the pod starts once there is room")
    kubectl("delete pod a d")
    fleet.install(stateDir="/var/lib/onggi", cache=cache)
