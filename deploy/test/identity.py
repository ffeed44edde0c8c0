"""deploy/base under workload identity: no keys in Secrets, and no role for the engine.

Two stand-ins take the cloud's place. `give_role` does to a pod what the EKS webhook does, and
`TokenService` trades the cluster's real tokens for keys, as STS does.
"""

import json
import secrets
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cluster
from cluster import CHECKOUT, Json, check, is_ready, kubectl, name
from network import HOST
from s3_store import Store, hashes, random_build

AUDIENCE = "sts.amazonaws.com"
TOKEN_FOLDER = "/var/run/secrets/eks.amazonaws.com/serviceaccount"

ANSWER = """<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
<AccessKeyId>{AWS_ACCESS_KEY_ID}</AccessKeyId>
<SecretAccessKey>{AWS_SECRET_ACCESS_KEY}</SecretAccessKey>
<SessionToken></SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration>
</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"""


class TokenService:
    def __init__(self, credentials: dict[str, str]) -> None:
        # The service account of each pod that asked, by the pod's name.
        self.callers: dict[str, str] = {}
        service = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                form = self.rfile.read(int(self.headers["Content-Length"])).decode()
                service.admit(urllib.parse.parse_qs(form)["WebIdentityToken"][0])
                body = ANSWER.format(**credentials).encode()
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
                pass

        server = ThreadingHTTPServer((HOST, 0), Handler)
        self.url = f"http://{HOST}:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def admit(self, token: str) -> None:
        spec = {"token": token, "audiences": [AUDIENCE]}
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec}
        answer = kubectl("create -o json -f -", stdin=json.dumps(review))
        user = json.loads(answer)["status"]["user"]
        (pod,) = user["extra"]["authentication.kubernetes.io/pod-name"]
        self.callers[pod] = user["username"].rpartition(":")[2]

    def accounts_of(self, workload: str) -> set[str]:
        return {account for pod, account in self.callers.items() if pod.startswith(workload)}


def give_role(template: Json) -> None:
    annotations = template["metadata"].get("annotations", {})
    skipped = annotations.get("eks.amazonaws.com/skip-containers", "").split(",")
    spec = template["spec"]
    source = {"serviceAccountToken": {"audience": AUDIENCE, "path": "token"}}
    spec.setdefault("volumes", []).append({"name": "token", "projected": {"sources": [source]}})
    variables = {
        "AWS_ROLE_ARN": f"arn:aws:iam::111122223333:role/{spec['serviceAccountName']}",
        "AWS_WEB_IDENTITY_TOKEN_FILE": f"{TOKEN_FOLDER}/token",
    }
    for container in spec.get("initContainers", []) + spec["containers"]:
        if container["name"] not in skipped:
            container.setdefault("env", []).extend(cluster.as_env(variables))
            mount = {"name": "token", "mountPath": TOKEN_FOLDER, "readOnly": True}
            container.setdefault("volumeMounts", []).append(mount)


def check_all(store: Store) -> None:
    work = cluster.scratch("identity")
    build = random_build(work / "build", 31, 1 << 20)
    store.push("llama/b4", build, (CHECKOUT / "deploy/workload/request.yaml").read_text())
    tokens = TokenService(store.credentials)
    settings = store.settings(
        f"AWS_ENDPOINT_URL_STS={tokens.url}",
        "AWS_REGION=us-east-1",
        "AWS_EC2_METADATA_DISABLED=true",
    )
    base = CHECKOUT / "deploy/base"
    overlay = cluster.write_overlay(work / "overlay", base, configMapGenerator=[settings])
    objects = cluster.render(overlay)
    give_role(objects["Deployment/engine"]["spec"]["template"])
    give_role(objects["DaemonSet/onggi-peer"]["spec"]["template"])
    give_role(objects["CronJob/onggi-gc"]["spec"]["jobTemplate"]["spec"]["template"])
    cluster.create_secret("onggi-peer-token", {"ONGGI_PEER_TOKEN": secrets.token_hex(16)})
    cluster.create(*objects.values())

    pod = name(cluster.wait_for_pod("engine", "an engine", is_ready))
    found = cluster.hashes_in(pod, "/models/ready", "-c", "engine")
    check(found == hashes(build), "with no keys in a Secret, the engine has its files", found)
    is_reader = tokens.accounts_of("engine") == {"onggi-store-reader"}
    check(is_reader, "its init container read them as onggi-store-reader", tokens.callers)
    script = "env; cut -d ' ' -f 2 /proc/mounts"
    seen = kubectl(f"exec {pod} -c engine -- sh -c", script)
    has_none = "/models" in seen and "AWS_" not in seen and "/secrets/" not in seen
    check(has_none, "the engine has neither a role nor a token", seen)

    kubectl("create job gc --from=cronjob/onggi-gc")
    report = cluster.finish_job("gc")
    is_collector = report["kept_artifacts"] and tokens.accounts_of("gc") == {
        "onggi-store-collector"
    }
    check(is_collector, "it collected as onggi-store-collector", tokens.callers)
