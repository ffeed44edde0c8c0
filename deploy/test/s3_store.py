"""An S3 store that both the checks and the pods reach, and builds to put into it."""

import copy
import fcntl
import hashlib
import json
import os
import random
import re
from pathlib import Path

import cluster
from cluster import CHECKOUT, Json, run
from network import Relay


def claim_port() -> int:
    """One that no other run on this machine gets until this process ends.

    Any port is free in our network namespace. But SeaweedFS's parts talk through sockets in the
    machine's /tmp that are named after their ports, and two servers that share those mix their data.
    """
    for port in range(11000, 12000, 10):
        claim = os.open(f"/tmp/onggi-test-port-{port}.lock", os.O_RDONLY | os.O_CREAT, 0o644)
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(claim)
        else:
            return port
    raise cluster.Failure("other runs hold every port")


S3_PORT = claim_port()


class Store:
    """Starts SeaweedFS, and gives this process the variables with which onggi reaches it.

    The checks talk to it directly and pods through `relay`, so only the pods' bytes are counted.
    """

    def __init__(self, binary: Path) -> None:
        self.binary = binary
        for variable in [it for it in os.environ if it.startswith(("AWS_", "ONGGI_"))]:
            del os.environ[variable]
        server = ("seaweedfs", cluster.scratch("s3"), str(S3_PORT))
        exports = run(CHECKOUT / "scripts/s3-server", *server)
        self.credentials: dict[str, str] = dict(re.findall(r"export (\w+)=(.*)", exports))
        os.environ.update(self.credentials)
        del self.credentials["AWS_ENDPOINT_URL"]
        self.relay = Relay(S3_PORT)
        self.location = "s3://onggi/models"

    def below(self, prefix: str) -> "Store":
        """Another store on the same server."""
        other = copy.copy(self)
        other.location = f"s3://onggi/{prefix}"
        return other

    @property
    def url(self) -> str:
        """The store's address for pods."""
        return f"{self.location}?endpoint={self.relay.address}&insecure=1"

    def settings(self, *more: str) -> Json:
        """For an overlay: the ConfigMap `onggi`, with this store and `more`."""
        # However full this machine's disk is, the node's cache must be allowed to keep builds.
        floor = "ONGGI_CACHE_MIN_FREE=64MiB"
        literals = {it.partition("=")[0]: it for it in (f"ONGGI_STORE={self.url}", floor, *more)}
        return cluster.merged("onggi", *literals.values())

    def onggi(self, *arguments: str | Path, stdin: str = "") -> str:
        return run(self.binary, "--store", self.location, *arguments, stdin=stdin)

    def push(self, ref: str, folder: Path, profile: str | None = None) -> str:
        """Returns the digest."""
        flags = ["--profile", "-"] if profile else []
        arguments = ("push", "--normalize-modes", "--ref", ref, *flags, str(folder))
        return self.onggi(*arguments, stdin=profile or "").strip()


def random_build(folder: Path, seed: int, size: int = 16 << 20) -> Path:
    (folder / "tokenizer").mkdir(parents=True)
    (folder / "tokenizer/config.json").write_text(json.dumps({"seed": seed}))
    (folder / "model.bin").write_bytes(random.Random(seed).randbytes(size))
    return folder


def hashes(folder: Path) -> dict[str, str]:
    """In the form of `cluster.hashes_in`."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {
        f"./{it.relative_to(folder)}": hashlib.sha256(it.read_bytes()).hexdigest() for it in files
    }


def with_firmware(profile: str, firmware: str) -> str:
    return re.sub(r'(firmware"?: )[^,\n]+', rf'\1"{firmware}"', profile)
