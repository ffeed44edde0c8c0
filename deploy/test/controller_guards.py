"""What the API server, `access` and the trusted keys refuse."""

import json
import os

import cluster
from cluster import Json, check, hashes_in, kubectl, name, run, scratch
from controller_sets import (
    apply_set,
    artifact_set,
    engine,
    labels,
    wait_for_message,
    wait_for_variant,
)
from fleet import OLD, SYSTEM, Fleet, agent_on, mount_failure, start
from s3_store import hashes, random_build

SMALL = 1 << 16


def refusal(line: str, *more: str, stdin: str = "") -> str:
    done = cluster.attempt("kubectl", *line.split(), *more, stdin=stdin)
    return done.stderr if done.returncode else ""


def check_validation() -> None:
    request = artifact_set("bad")["spec"]["request"]
    cases: list[tuple[Json, str]] = [
        ({"candidates": []}, "spec.candidates"),
        ({"warmNodes": -1}, "spec.warmNodes"),
        ({"warmnodes": 1}, "unknown field"),
        ({"prefer": "best"}, "spec.prefer"),
        ({"request": {**request, "sdk": 2.10}}, "spec.request.sdk"),
        ({"request": {**request, "options": "abc"}}, "spec.request.options"),
        ({"request": None, "fromNodeLabels": None}, "a request is needed"),
        ({"fromNodeLabels": {}}, "firmware must be in request or in fromNodeLabels"),
        ({"fromNodeLabels": {"firmware": "a", "firmwear": "b"}}, "the keys of fromNodeLabels"),
    ]
    for spec, text in cases:
        said = refusal("apply -f -", stdin=json.dumps(artifact_set("bad", **spec)))
        check(text in said, f"`kubectl apply` refuses a bad set: {text}", said)


def check_writers() -> None:
    bound = f"--bound-object-kind Pod --bound-object-name {name(agent_on('node1'))}"
    token = kubectl(f"create token onggi-agent -n {SYSTEM} {bound}").strip()

    def report(node: str) -> int:
        """Not by kubectl, which would first read the object. An agent may not."""
        (server,) = json.loads(kubectl("config view --minify -o json"))["clusters"]
        path = f"apis/onggi.io/v1alpha1/artifactnodes/{node}/status?dryRun=All"
        headers = (f"Authorization: Bearer {token}", "Content-Type: application/merge-patch+json")
        flags = ["-sS", "-o", "/dev/null", "-w", "%{http_code}", "-X", "PATCH"]
        flags += ["--cacert", f"{os.environ['KUBE_STATE']}/certs/apiserver.crt"]
        flags += ["-H", headers[0], "-H", headers[1], "-d", '{"status": {"inUse": ["a/b"]}}']
        return int(run("curl", *flags, f"{server['cluster']['server']}/{path}"))

    codes = report("node1"), report("node2")
    check(codes == (200, 403), "an agent's token reports for its own node and no other", codes)
    said = refusal(f"--token {token} label --dry-run=server node node1 onggi.io/a.b=warm")
    check("forbidden" in said, "it cannot label a node", said)
    patch = "patch artifactset llama --dry-run=server --type merge --subresource status -p"
    said = refusal(patch, '{"status":{"warmNodes":9}}')
    check("only onggi's controller" in said, "nobody else can write a set's status", said)

    # In the group of administrators, so that only the admission policies can refuse.
    acting = f"--as system:serviceaccount:{SYSTEM}:onggi-controller --as-group system:masters"
    for line, text in {
        "label node node1 pool=a": "only a node's labels",
        "taint node node1 a=b:NoSchedule": "only a node's labels",
        "create job any --image busybox:local -n default": "only in namespaces that have access",
    }.items():
        said = refusal(f"{line} {acting} --dry-run=server")
        check(text in said, f"the controller's account may not {line}", said)


def guards(fleet: Fleet) -> None:
    check_validation()
    own, theirs, unsigned = (
        random_build(scratch(f"guards-{it}"), it, SMALL) for it in (171, 172, 173)
    )
    secret = fleet.push("elsewhere/secret", theirs, OLD)
    for title, candidate in {"by-ref": "elsewhere/secret", "by-digest": secret}.items():
        apply_set(title, candidates=[candidate])
        found = wait_for_message(title, OLD, "has no access")
        check("manifest" not in found and not labels(title), f"a set is refused {title}", found)
    unguided = engine("unguided", "by-ref")
    del unguided["spec"]["affinity"]
    cluster.create(unguided)
    check("has no access" in mount_failure("unguided"), "and a pod's event says so")

    apply_set("llama", candidates=["*"])
    found = wait_for_variant("llama", OLD, state="NoMatch")
    check(
        "elsewhere" not in json.dumps(found), "a wide pattern learns nothing of other refs", found
    )
    digest = fleet.push("guards/llama/old", own, OLD)
    wait_for_variant("llama", OLD, manifest=digest, state="Ready")
    check_writers()

    key = scratch("guards") / "key.pem"
    run("openssl", "genpkey", "-algorithm=EC", "-pkeyopt=ec_paramgen_curve:P-256", "-out", key)
    fleet.install(trust={"keys": [run("openssl", "pkey", "-pubout", "-in", key)]})
    found = wait_for_variant("llama", OLD, state="Failed", manifest=None)
    check(not labels("llama"), f"with trusted keys it is withdrawn: {found['message']}")
    fleet.store.onggi("sign", "--key", key, digest)
    wait_for_variant("llama", OLD, manifest=digest, state="Ready")
    fleet.push("guards/llama/old", unsigned, OLD)
    wait_for_variant("llama", OLD, manifest=digest, state="Failed")
    start(engine("signed", "llama"))
    check(hashes_in("signed", "/model") == hashes(own), "an unsigned push leaves the signed build")
    fleet.install(trust={"keys": []})
