"""What pods get from the node agent when all is well."""

import json
import random
import shutil

import cluster
import serving
from cluster import (
    CHECKOUT,
    Json,
    check,
    get,
    hashes_in,
    is_ready,
    kubectl,
    name,
    scratch,
)
from fleet import (
    AGENTS,
    FIRMWARE_LABEL,
    FIRMWARES,
    NEW,
    OLD,
    PROFILE,
    SYSTEM,
    Fleet,
    agent_on,
    inventory,
    metrics,
    node_ls,
    pod,
    pod_spec,
    restrict,
    start,
    volume,
    without_firmware,
)
from s3_store import hashes, random_build, with_firmware

MIB = 1 << 20


def matching(candidates: str, profile: str = PROFILE) -> Json:
    request = without_firmware(profile)
    labels = f"firmware={FIRMWARE_LABEL}"
    return volume(candidates=candidates, request=request, fromNodeLabels=labels)


def one_on_each_node(source: Json) -> list[Json]:
    labels = {"app.kubernetes.io/name": "engine"}
    selector = {"matchLabels": labels}
    apart = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    template = {"metadata": {"labels": labels}, "spec": {**pod_spec(source), "affinity": affinity}}
    spec = {"replicas": len(FIRMWARES), "selector": selector, "template": template}
    metadata = {"name": "engine"}
    cluster.create(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}
    )

    def look() -> list[Json] | None:
        pods = list(filter(is_ready, get("pods")["items"]))
        return pods if len(pods) == len(FIRMWARES) else None

    return cluster.wait_for("a replica on each node", look)


def claim(title: str, source: Json) -> None:
    common = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    size = {"storage": "1Gi"}
    held = {**common, "capacity": size, "csi": {**source["csi"], "volumeHandle": title}}
    wanted = {**common, "resources": {"requests": size}, "volumeName": title}
    cluster.create(
        *(
            {"apiVersion": "v1", "kind": kind, "metadata": {"name": title}, "spec": spec}
            for kind, spec in (("PersistentVolume", held), ("PersistentVolumeClaim", wanted))
        )
    )


def firmwares(fleet: Fleet) -> None:
    restrict("firmwares")
    builds = {}
    for seed, firmware in enumerate((OLD, NEW)):
        builds[firmware] = random_build(scratch(firmware), seed, 8 * MIB)
        (builds[firmware] / "weights.bin").write_bytes(random.Random(9).randbytes(40 * MIB))
        fleet.push(f"firmwares/{firmware}", builds[firmware], firmware)
    before = fleet.link.downloaded
    for replica in one_on_each_node(matching("firmwares/*")):
        node = replica["spec"]["nodeName"]
        is_right = hashes_in(name(replica), "/model") == hashes(builds[FIRMWARES[node]])
        check(is_right, f"the Restricted pod on {node} has the build for {FIRMWARES[node]}")
    times = (fleet.link.downloaded - before) / (56 * MIB)
    check(1 <= times < 1.15, f"three nodes read the store {times:.2f} times")

    claim("firmwares", matching("firmwares/*"))
    for node, is_read_only in (("node1", True), ("node3", False)):
        source = {"persistentVolumeClaim": {"claimName": "firmwares", "readOnly": is_read_only}}
        start(pod(f"claim-{node}", node, source))
        is_right = hashes_in(f"claim-{node}", "/model") == hashes(builds[FIRMWARES[node]])
        check(is_right, f"one PersistentVolume gives {node} its own build")


def inode(title: str, path: str = "/model/model.bin") -> str:
    return kubectl(f"exec {title} -- stat -c %d:%i {path}").strip()


def sharing(fleet: Fleet) -> None:
    build = random_build(scratch("sharing"), 10)
    digest = fleet.push("sharing/a", build)
    start(pod("replica-0", "node1", volume(candidates="sharing/a")))

    def work() -> list[float]:
        wanted = ("fetched_bytes", "rehashed_bytes", "trees_built")
        return [it for key, it in sorted(metrics("node1").items()) if key.startswith(wanted)]

    done, before = work(), fleet.link.downloaded
    names = [f"replica-{number}" for number in range(8)]
    sources = [volume(candidates="sharing/a"), volume(candidates=digest)]
    start(*(pod(it, "node1", sources[at % 2]) for at, it in enumerate(names[1:])))
    inodes = set(map(inode, names))
    check(len(inodes) == 1, "eight pods share one inode", inodes)
    read = fleet.link.downloaded - before
    check(read < 32 << 10, f"the seven later mounts read {read} bytes of the store")
    check(any(done) and work() == done, "they fetch nothing and hash nothing", (done, work()))

    (build / "tokenizer/config.json").write_text("{}")
    fleet.push("sharing/b", build)
    start(
        pod("other", "node1", volume(candidates="sharing/b")),
        pod("part", "node1", volume(candidates="sharing/b", include="*.json")),
    )
    is_shared = hashes_in("other", "/model") == hashes(build) and inode("other") in inodes
    check(is_shared, "another artifact with the same large file has that inode too")
    files = list(hashes_in("part", "/model"))
    check(files == ["./tokenizer/config.json"], "include gives only those paths", files)
    listing = node_ls("node1")
    is_listed = all(f"sharing/{it} " in listing for it in names) and digest[:19] in listing
    check(is_listed, f"onggi node ls names the artifact and its pods\n{listing}")


def memory(fleet: Fleet) -> None:
    build = random_build(scratch("memory"), 20)
    with (build / "weights.bin").open("wb") as file:
        for seed in range(24):
            file.write(random.Random(f"memory {seed}").randbytes(16 * MIB))
    fleet.push("memory/large", build)

    def restarts() -> list[int]:
        pods = get(f"pods {AGENTS}")["items"]
        return [it["status"]["containerStatuses"][0]["restartCount"] for it in pods]

    before = restarts()
    start(pod("large", "node2", volume(candidates="memory/large")))
    limit = agent_on("node2")["spec"]["containers"][0]["resources"]["limits"]["memory"]
    check(hashes_in("large", "/model") == hashes(build), "a build of 400 MiB arrives")
    check(limit == "256Mi" and restarts() == before, "no agent is killed for its 256 MiB limit")
    shutil.rmtree(build)


def chart(fleet: Fleet) -> None:
    render = ("helm", "template", CHECKOUT / "deploy/chart", "--set")
    for values, fault in (("acess.a=b", "acess"), ("access.a=b", "array"), ("store=", "store")):
        done = cluster.attempt(*render, f"store=s3://a/b,{values}")
        check(done.returncode and fault in done.stderr, f"the schema refuses {values}", done)

    account = f"--as=system:serviceaccount:{SYSTEM}:onggi-agent"
    for action in ("get nodes", "patch nodes", "get secrets", "list pods"):
        answer = cluster.attempt("kubectl", "auth", "can-i", account, *action.split()).stdout
        check(answer == ("yes\n" if action == "get nodes" else "no\n"), f"{action}: {answer[:-1]}")

    def token() -> object:
        return get(f"-n {SYSTEM} secret/onggi-agent-token")["data"]

    before = token()
    fleet.push("chart/a", random_build(scratch("chart"), 30, MIB))
    fleet.install(gc={"enabled": True, "existingSecret": "onggi-store", "keepLast": 2})
    check(token() == before, "an upgrade keeps the peers' token")
    address = agent_on("node1")["status"]["podIP"]
    status, _ = cluster.http(f"http://{address}:7420/v1/frames", {})
    check(status == 401, "a peer refuses a request without it", status)
    kubectl(f"create job -n {SYSTEM} gc --from cronjob/onggi-gc")
    kubectl(f"wait -n {SYSTEM} --for condition=Complete job/gc --timeout {cluster.DEADLINE}s")
    report = cluster.report_in(kubectl(f"logs -n {SYSTEM} job/gc"))
    check("error" not in report, "the collector's Job runs", report)
    lines = kubectl(f"logs {AGENTS} --tail=-1").splitlines()
    check(lines and all("message" in json.loads(it) for it in lines), "each log line is JSON")
    check(inventory("node2")["node"] == "node2", "an agent lists its own node")


def engine(fleet: Fleet) -> None:
    """A real OpenVINO build, served by examples/worker from its mount."""
    assert fleet.corpus and fleet.python
    python, build = fleet.python, fleet.corpus / "openvino/b4-s128"
    restrict("engine")
    serving.load_worker(python)
    profile = (fleet.corpus / "profiles/openvino-b4-s128.json").read_text()
    profile = with_firmware(json.dumps(json.loads(profile), indent=1, sort_keys=True), OLD)
    fleet.store.push("engine/b4-s128", build, profile)
    worker = pod(
        "worker",
        "node1",
        matching("engine/*", profile),
        image="onggi-worker:local",
        command=["python3", "/app/worker.py", "/model", "--host=0.0.0.0"],
        readinessProbe={"httpGet": {"path": "/ready", "port": 8080}, "periodSeconds": 2},
    )
    start(worker)
    serving.check_tokens(get("pod/worker"), python, build)
