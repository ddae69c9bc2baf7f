"""A real S3 server, on loopback, with one bucket."""

import contextlib
import json
import socket
import subprocess
from pathlib import Path

from tests.harness.waiting import wait_for

KEY, SECRET = "dummy-key", "dummy-secret"
_PORTS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]


class S3:
    def __init__(self, folder):
        import s3fs

        with contextlib.ExitStack() as stack:
            bound = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
            ports = [one.getsockname()[1] for one in bound]
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
        self._folder, self._ports = folder, ports
        self._command = [
            *["weed", "-logdir=.", "server", "-s3", "-dir=.", "-s3.config=s3.json"],
            "-master.telemetry=false",
            *["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"],
            *["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.max=100"],
            *["-master.volumeSizeLimitMB=256", "-master.electionTimeout=1s"],
            "-volume.minFreeSpace=0",
            *(f"-{name}={port}" for name, port in zip(_PORTS, ports, strict=True)),
        ]
        # By name, since looking a host up is what fails while Python exits.
        self.options = {
            "key": KEY,
            "secret": SECRET,
            "endpoint_url": f"http://localhost:{ports[0]}",
        }
        self.options["config_kwargs"] = {"retries": {"max_attempts": 0}}
        self.fs = s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def start(self):
        def ready():
            with contextlib.suppress(Exception):
                if not self.fs.exists("bucket"):
                    self.fs.mkdir("bucket")
                self.fs.pipe_file("bucket/ready", bytes(5000))
                return self.fs.cat_file("bucket/ready")

        with open(self._folder / "log", "a") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._folder, stdout=log, stderr=log
            )
        wait_for(ready, "the S3 server", 120)

    def kill(self):
        self._process.kill()
        self._process.wait(20)
        for port in self._ports:  # it has no option that moves these
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()

    def objects(self, url):
        return [name.removeprefix(f"{url[5:]}/") for name in self.fs.find(url)]

    def uploads(self):
        return [upload["Key"] for upload in self.fs.list_multipart_uploads("bucket")]
