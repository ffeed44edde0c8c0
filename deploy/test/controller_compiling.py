"""A variant with no build gets one Job."""

import json

import cluster
import serving
from cluster import CHECKOUT, Json, check, get, kubectl, name, run, scratch, wait_for
from controller_sets import (
    apply_set,
    compile_template,
    engine,
    events,
    restart_controller,
    variant,
    wait_for_message,
    wait_for_variant,
)
from fleet import FIRMWARE_LABEL, NEW, OLD, Fleet, wait_until_ready
from s3_store import random_build

# Its "build" is the profile that it was asked for.
COPY_PROFILE = 'mkdir "$2" && cp "$1" "$2/model.bin"'
ONLY_NEW = {FIRMWARE_LABEL: NEW}

COMPILE_WITH_OPENVINO = """
import json, os, shutil
from pathlib import Path
import make_corpus as corpus

wanted, source, build = os.environ["ONGGI_PROFILE"], Path("/source"), Path("/work/build")
profile = json.loads(wanted)
build.mkdir()
for name in corpus.SIDECARS:
    shutil.copyfile(source / name, build / name)
config = json.loads((source / "config.json").read_bytes())
weights = corpus.read_weights((source / "model.safetensors").read_bytes())
graph = corpus.llama(config, weights, profile["batch"], profile["sequence"])
made = corpus.build_openvino(graph, build)
Path("/work/profile.json").write_text(json.dumps(profile | made))
"""


def jobs() -> dict[str, str]:
    """UIDs by name."""
    return {name(it): it["metadata"]["uid"] for it in get("jobs")["items"]}


def compiling(fleet: Fleet) -> None:
    fleet.push("compiling/llama/old", random_build(scratch("compiling"), 181, 1 << 16), OLD)
    # Held back until it is resumed below. The short life must not apply.
    held = compile_template(fleet, "llama", COPY_PROFILE, suspend=True, ttlSecondsAfterFinished=0)
    cluster.create(held, engine("waiting", "llama", "node3"))
    apply_set("llama", compile={"cronJob": "compile-llama"})
    job = wait_for_variant("llama", NEW, state="Compiling")["job"]
    before = jobs()
    check(list(before) == [job], "the variant with no match gets a Job", before)

    cluster.create(compile_template(fleet, "broken", "false", ttlSecondsAfterFinished=0))
    apply_set("broken", nodeSelector=ONLY_NEW, compile={"cronJob": "compile-broken"})
    wait_for_message("broken", NEW, "queued")
    restart_controller()
    check(jobs() == before, "it stays the only one, across a restart and under the cap", jobs())

    kubectl(f"patch job {job} -p", '{"spec": {"suspend": false}}')
    wait_until_ready("waiting")
    asked = json.loads(kubectl("exec waiting -- cat /model/model.bin"))
    is_whole = asked["firmware"] == NEW and asked["batch"] == 4
    check(is_whole, "it gets the profile, and its pod then starts by itself", asked)

    found = wait_for_variant("broken", NEW, state="Failed")
    check("BackoffLimitExceeded" in found["message"], f"a failure shows: {found['message']}")

    apply_set("astray", nodeSelector=ONLY_NEW, compile={"cronJob": "compile-astray"})
    wait_for_message("astray", NEW, "cannot read the CronJob compile-astray")
    wrong = f'sed -i s/{NEW}/1.0/g "$1" && {COPY_PROFILE}'
    cluster.create(compile_template(fleet, "astray", wrong))
    found = wait_for_message("astray", NEW, "has ended, but no match")
    check(found["state"] == "Failed", f"so does a Job without a match: {found['message']}")

    before = jobs()
    restart_controller()
    is_still = {variant(it, NEW)["state"] for it in ("broken", "astray")} == {"Failed"}
    check(len(before) == 3 and jobs() == before and is_still, "neither is launched again", jobs())
    check(events("broken") == ["NoMatch", "Compiling", "Failed"], "events tell", events("broken"))

    failed = variant("broken", NEW)["job"]
    kubectl(f"delete job {failed}")
    wait_for(
        "the Job to be made anew", lambda: jobs().get(failed, before[failed]) != before[failed]
    )
    kubectl("delete artifactsets --all")
    wait_for("the Jobs to go with their sets", lambda: not jobs())


def openvino(fleet: Fleet) -> None:
    """The Job compiles the checkpoint, and examples/worker serves what it pushed."""
    assert fleet.corpus and fleet.python
    python, corpus = fleet.python.absolute(), fleet.corpus.absolute()
    serving.load_worker(python)
    packages = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    # The worker's image cannot compile, so the Job borrows the toolchain from this machine.
    folders = {
        "packages": packages,
        "scripts": CHECKOUT / "benches/corpus",
        "source": corpus / "hf",
    }
    template = compile_template(fleet, "smol", "false")
    pod: Json = template["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    pod["volumes"] += [{"name": key, "hostPath": {"path": str(it)}} for key, it in folders.items()]
    compiler = pod["initContainers"][0]
    compiler["volumeMounts"] += [
        {"name": key, "mountPath": f"/{key}", "readOnly": True} for key in folders
    ]
    compiler["image"] = "onggi-worker:local"
    compiler["command"] = ["python3", "-B", "-c", COMPILE_WITH_OPENVINO]
    compiler["env"] = [
        {"name": "PYTHONPATH", "value": "/packages:/scripts"},
        {"name": "TMPDIR", "value": "/work"},
    ]

    worker = engine("worker", "smol")
    worker["spec"]["containers"][0] |= {
        "image": "onggi-worker:local",
        "command": ["python3", "/app/worker.py", "/model", "--host=0.0.0.0"],
        "readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}, "periodSeconds": 2},
    }
    cluster.create(template, worker)
    request = json.loads((corpus / "profiles/openvino-b4-s128.json").read_text())
    del request["firmware"]
    apply_set("smol", request=request, nodeSelector=ONLY_NEW, compile={"cronJob": "compile-smol"})
    job = wait_for_variant("smol", NEW, state="Compiling")["job"]
    wait_for("the Job to end", lambda: variant("smol", NEW)["state"] != "Compiling", pause=3)
    log = cluster.attempt("kubectl", "logs", f"job/{job}", "--all-containers")
    check("manifest" in variant("smol", NEW), "a real compile fills the gap", log)
    wait_until_ready("worker")
    serving.check_tokens(get("pod/worker"), python, corpus / "openvino/b4-s128")
