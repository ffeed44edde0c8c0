"""What the node agent refuses, and what a pod cannot do to its volume."""

import cluster
from cluster import check, hashes_in, kubectl, run, scratch
from fleet import (
    OLD,
    PROFILE,
    Fleet,
    mount_failure,
    pod,
    start,
    volume,
    wait_until_ready,
)
from s3_store import hashes, random_build, with_firmware

MIB = 1 << 20


def check_refusals(digest: str) -> None:
    request = with_firmware(PROFILE, OLD)
    claimed = {"csi.storage.k8s.io/pod.namespace": "access"}
    refused = {
        "ref": volume(candidates="access/unannounced"),
        "absent-ref": volume(candidates="access/absent"),
        "pattern": volume(candidates="access/*", request=request),
        "everything": volume(candidates="*", request=request),
        "digest": volume(candidates=digest),
        "short-digest": volume(candidates=digest[:19]),
        "claimed-namespace": volume(candidates="access/unannounced", **claimed),
    }
    cluster.create(*(pod(title, "node1", source) for title, source in refused.items()))
    for title, source in refused.items():
        event, asked = mount_failure(title), source["csi"]["volumeAttributes"]["candidates"]
        is_silent = "unannounced" not in event.replace(asked, "")
        is_refused = f"namespace outsider has no access to {asked};" in event
        check(is_refused and is_silent, f"another namespace is refused by {title}", event)


def access(fleet: Fleet) -> None:
    build = random_build(scratch("access"), 80, MIB)
    (build / "tokenizer/top").symlink_to("..")
    digest = fleet.push("access/unannounced", build, OLD)
    source = volume(candidates="access/unannounced")
    start(pod("owner", "node1", source))

    # As root, and with neither the volume nor its mount marked read-only.
    root = pod("root", "node1", {"csi": {**source["csi"], "readOnly": False}}, securityContext={})
    root["spec"]["securityContext"] = {"runAsUser": 0}
    # The kubelet resolves a subPath on the node.
    linked = [{"name": "model", "mountPath": "/model", "subPath": "tokenizer/top"}]
    start(root, pod("linked", "node1", source, volumeMounts=linked))
    listing = kubectl("exec linked -- ls /model").split()
    check(listing == ["model.bin", "tokenizer"], "a subPath through a link stays inside", listing)
    for command in ("touch new", "rm model.bin", "chmod 666 model.bin", "echo >> model.bin"):
        done = cluster.attempt("kubectl", "exec", "root", "--", "sh", "-c", f"cd /model; {command}")
        check("Read-only" in done.stderr, f"root cannot {command}", done)
    above = kubectl("exec root -- ls /model/tokenizer/top/..")
    check(above == kubectl("exec root -- ls /"), "above a link to the top is the pod's own root")
    mounts = run("on-node", "node1", "grep", "io~csi/model/mount", "/proc/mounts").splitlines()
    are_restricted = len(mounts) >= 2 and all(" ro,nosuid,nodev" in it for it in mounts)
    check(are_restricted, "the node's mounts are ro, nosuid and nodev", mounts)
    expected = {path: it for path, it in hashes(build).items() if "/top/" not in path}
    check(hashes_in("owner", "/model") == expected, "the other pod's files are as they were")

    cluster.create(
        pod("odd", "node1", volume(candidates="access/unannounced", store="/var/lib")),
        pod("typo", "node1", volume(candidates="access/unanounced")),
    )
    event = mount_failure("odd")
    check("`store` is unknown" in event, "an unknown attribute is an error", event)
    event = mount_failure("typo")
    is_in_terms = "`candidates`" in event and "onggi ls" not in event and "--" not in event
    check(is_in_terms and "unannounced" not in event, f"an event names the attribute: {event}")
    with cluster.namespace("outsider"):
        check_refusals(digest)


def trust(fleet: Fleet) -> None:
    key = scratch("trust") / "key.pem"
    run("openssl", "genpkey", "-algorithm=EC", "-pkeyopt=ec_paramgen_curve:P-256", "-out", key)
    build = random_build(scratch("trust-build"), 90, MIB)
    fleet.push("trust/model", build)
    source = volume(candidates="trust/model")
    start(pod("before", "node1", source))

    fleet.install(trust={"keys": [run("openssl", "pkey", "-pubout", "-in", key)]})
    cluster.create(pod("after", "node1", source))
    event = mount_failure("after")
    is_refused = "is not signed" in event and "`trust.keys`" in event
    check(is_refused, f"an unsigned build is refused on a warm node: {event}")
    fleet.store.onggi("sign", "--key", key, "trust/model")
    wait_until_ready("after")
    check(hashes_in("after", "/model") == hashes(build), "once it is signed, the pod starts")
    fleet.install(trust={"keys": []})
