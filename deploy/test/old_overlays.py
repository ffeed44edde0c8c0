"""Overlays that were written for deploy/ of 0.1 keep their meaning, and upgrade in place."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import cluster
from cluster import CHECKOUT, check, is_ready, kubectl, name, run
from init_container import create_secrets
from s3_store import Store, hashes, random_build

RELEASED = "4826a62"
OVERLAYS = Path("deploy/test/overlays-0.1")


def released_checkout(folder: Path) -> Path:
    """With the overlays beside the manifests that they were written for."""
    run("git", "-C", CHECKOUT, "archive", "-o", folder / "deploy.tar", RELEASED, "deploy")
    run("tar", "-C", folder, "-xf", folder / "deploy.tar")
    shutil.copytree(CHECKOUT / OVERLAYS, folder / OVERLAYS)
    return folder


def changes(old: object, new: object, path: str = "") -> Iterator[str]:
    """What `new` has lost or altered. It may add anything but arguments, and a later image."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from changes(value, new.get(key), f"{path}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and not path.endswith("/args"):
        for at, value in enumerate(old):
            yield from changes(value, new[at] if at < len(new) else None, f"{path}/{at}")
    elif old != new and not (old == "onggi:0.1.0" and str(new).startswith("onggi:")):
        yield f"{path}: {old} became {new}"


def overlays_keep_their_meaning(released: Path) -> None:
    for overlay in sorted((CHECKOUT / OVERLAYS).iterdir()):
        old, new = cluster.render(released / OVERLAYS / overlay.name), cluster.render(overlay)
        changed = list(changes(old, new))
        check(old and not changed, f"the overlay '{overlay.name}' gives all that it gave", changed)


def installation_upgrades(store: Store, released: Path, work: Path) -> None:
    build = random_build(work / "build", 21, 1 << 20)
    store.push("prod/llama/b4", build, (released / "deploy/base/request.yaml").read_text())
    create_secrets(store)
    maps = [store.settings()]
    for checkout, account in ((released, "default"), (CHECKOUT, "onggi-store-reader")):
        cluster.apply(work / "overlay", checkout / OVERLAYS / "manual", configMapGenerator=maps)
        for workload in ("daemonset/onggi-peer", "deployment/engine"):
            kubectl(f"rollout status {workload} --timeout={cluster.DEADLINE}s")
        pods = cluster.get(f"pods --field-selector spec.serviceAccountName={account}")["items"]
        (pod,) = (it for it in pods if name(it).startswith("engine") and is_ready(it))
        found = cluster.hashes_in(name(pod), "/models/ready", "-c", "engine")
        check(found == hashes(build), f"an engine that runs as '{account}' has the files", found)


def check_all(store: Store) -> None:
    released = released_checkout(cluster.scratch("old-overlays/released"))
    overlays_keep_their_meaning(released)
    installation_upgrades(store, released, cluster.scratch("old-overlays"))
