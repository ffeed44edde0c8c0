"""deploy/kserve, in pods that are shaped as KServe shapes them. KServe itself does not run.

`predictor_pod` follows KServe's page "Storage Containers" and its pod webhook.
"""

import os
import urllib.parse

import cluster
from cluster import (
    CHECKOUT,
    Json,
    check,
    get,
    init_status,
    is_ready,
    kubectl,
    name,
    run,
)
from s3_store import Store, hashes, random_build, with_firmware

MODELS = "/mnt/models"
SERVER = "kserve-container"


def predictor_pod(storage: Json, service: Json, uris: dict[str, str], endpoint: str) -> Json:
    """`uris` maps destinations to sources."""
    predictor = service["spec"]["predictor"]
    (secret,) = get(f"serviceaccount/{predictor['serviceAccountName']}")["secrets"]
    keys = [
        {"name": key, "valueFrom": {"secretKeyRef": {"name": secret["name"], "key": key}}}
        for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    ]
    from_annotations = {
        "S3_ENDPOINT": endpoint,
        "S3_USE_HTTPS": "0",
        "AWS_ENDPOINT_URL": f"http://{endpoint}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "S3_USER_VIRTUAL_BUCKET": "false",
        "awsAnonymousCredential": "false",
    }
    mount = {"name": "kserve-provision-location", "mountPath": os.path.commonpath(list(uris))}
    initializer = {
        "args": [it for destination, source in uris.items() for it in (source, destination)],
        "env": keys + cluster.as_env(from_annotations),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [mount],
        # KServe merges lists by name, which comes to this while ours has none of those above.
        **storage["spec"]["container"],
    }
    server = {
        "name": SERVER,
        "image": "busybox:local",
        "securityContext": {**storage["spec"]["container"]["securityContext"], "runAsUser": 1000},
        "volumeMounts": [{**mount, "readOnly": True}],
    }
    spec = {
        "serviceAccountName": predictor["serviceAccountName"],
        "terminationGracePeriodSeconds": 0,
        "initContainers": [initializer],
        "containers": [server],
        "volumes": [{"name": mount["name"], "emptyDir": {}}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "spec": spec}


class Predictors:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.work = cluster.scratch("kserve")
        folder = CHECKOUT / "deploy/kserve"
        overlay = cluster.write_overlay(self.work / "overlay", folder)
        self.storage = cluster.render(overlay)["ClusterStorageContainer/onggi"]
        example = cluster.parse((folder / "inference-service.yaml").read_text())
        self.service = example["InferenceService/llama"]
        self.uri = self.service["spec"]["predictor"]["model"]["storageUri"]
        self.ref = self.uri.removeprefix("onggi://")

        kubectl("label namespace kserve pod-security.kubernetes.io/enforce=restricted")
        # Neither an endpoint nor a region: those have to come from KServe's variables.
        kubectl(f"create configmap onggi --from-literal=ONGGI_STORE={store.location}")
        cluster.create_secret("onggi-reader", store.credentials)
        cluster.create(example["ServiceAccount/onggi-kserve"])

    def start(self, pod: str, uris: dict[str, str]) -> None:
        shaped = predictor_pod(self.storage, self.service, uris, self.store.relay.address)
        labels = {"app.kubernetes.io/name": pod}
        cluster.create({**shaped, "metadata": {"name": pod, "labels": labels}})

    def check_files(self, pod: Json, folder: str, wanted: dict[str, str], claim: str) -> None:
        # onggi's own files are hidden, and model servers pass over those.
        script = f"cd {folder} && find ./* -type f -exec sha256sum {{}} +"
        lines = kubectl(f"exec {name(pod)} -c {SERVER} -- sh -c", script).splitlines()
        found = {path: digest for digest, path in map(str.split, lines)}
        check(found == wanted, claim, found)

    def manifests_follow_the_contract(self) -> None:
        spec = self.storage["spec"]
        container = spec["container"]
        check(container["name"] == "storage-initializer", "KServe will know the container", spec)
        clashes = {"args", "env", "volumeMounts"} & set(container)
        check(not clashes, "it leaves KServe's arguments, variables and mounts alone", clashes)
        prefixes = tuple(it["prefix"] for it in spec["supportedUriFormats"])
        check(self.uri.startswith(prefixes), "it is chosen for the example's storageUri", prefixes)

    def killed_midway(self) -> None:
        build = random_build(self.work / "build", 41, 64 << 20)
        self.store.push(self.ref, build)
        relay = self.store.relay
        with relay.stalling_after(32 << 20):
            self.start("llama", {MODELS: self.uri})
            cluster.wait_for("half of the download", relay.is_stalled)
            pod = cluster.wait_for_pod(
                "llama", "the initializer", lambda it: "running" in init_status(it)["state"]
            )
            volumes = f"/var/lib/kubelet/pods/{pod['metadata']['uid']}/volumes"
            volume = cluster.on_disk("node1", volumes) / "kubernetes.io~empty-dir"
            container = init_status(pod)["containerID"].partition("://")[2]
            run("on-node", "node1", "ctr", "-n", "k8s.io", "tasks", "kill", "-s", "KILL", container)
            entries = os.listdir(volume / "kserve-provision-location")
            is_hidden = entries and all(it.startswith(".") for it in entries)
            check(is_hidden, "killed midway, it has left only hidden files", entries)

        self.llama = cluster.wait_for_pod("llama", "the pod", is_ready)
        check(init_status(self.llama)["restartCount"] == 1, "its second run succeeds", self.llama)
        self.check_files(
            self.llama, MODELS, hashes(build), "the server, as another UID, reads them"
        )
        used = sum(it.stat().st_size for it in volume.rglob("*") if it.is_file())
        check(used < 65 << 20, "nothing of the first run takes up space", used)

    def restarts_after_the_ref_moved(self) -> None:
        build = random_build(self.work / "newer", 42, 1 << 20)
        (build / "model.bin").rename(build / "renamed.bin")
        self.store.push(self.ref, build)
        pod = cluster.restart_sandbox(self.llama)
        self.check_files(pod, MODELS, hashes(build), "after a restart it has only the newer build")

    def selects_and_fills_two_folders(self) -> None:
        profile = (CHECKOUT / "deploy/workload/request.yaml").read_text()
        builds = [random_build(self.work / f"small-{it}", it, 1 << 20) for it in (43, 44, 45)]
        right, wrong, adapter = builds
        self.store.push("qwen/new", right, profile)
        self.store.push("qwen/old", wrong, with_firmware(profile, "2026.2.0"))
        self.store.push("adapters/legal", adapter)
        fields = dict(it.split(": ") for it in profile.splitlines() if not it.startswith("#"))
        del fields["schema"]

        def uri(**changed: str) -> str:
            query = urllib.parse.urlencode(
                fields | changed, safe=":@+", quote_via=urllib.parse.quote
            )
            return f"onggi://qwen/*?{query}"

        self.start("qwen", {f"{MODELS}/base": uri(), f"{MODELS}/lora": "onggi://adapters/legal"})
        self.start("no-match", {MODELS: uri(firmware="2027.1.0")})
        pod = cluster.wait_for_pod("qwen", "the pod", is_ready)
        self.check_files(pod, f"{MODELS}/base", hashes(right), "a URI's fields select the build")
        self.check_files(pod, f"{MODELS}/lora", hashes(adapter), "a second URI fills its folder")

        pod = cluster.wait_for_pod(
            "no-match", "a failure", lambda it: init_status(it).get("lastState")
        )
        message = init_status(pod)["lastState"]["terminated"]["message"]
        check("firmware differs" in message, "with no match, the pod's status says why", message)


def check_all(store: Store) -> None:
    predictors = Predictors(store)
    predictors.manifests_follow_the_contract()
    predictors.killed_midway()
    predictors.restarts_after_the_ref_moved()
    predictors.selects_and_fills_two_folders()
