"""A real kube-apiserver and its etcd, on loopback. There are no controllers and no kubelet."""

import contextlib
import http.client
import json
import secrets
import socket
import ssl
import subprocess

from tests.harness.needs import need_program
from tests.harness.waiting import wait_for

_CLUSTER_WIDE = {"CustomResourceDefinition", "Namespace", "PersistentVolume"}


class Api:
    def __init__(self, port, token, certificate):
        self._port, self._token, self._certificate = port, token, certificate

    def call(self, method, path, body=None):
        """The status, and the reply's warnings and text."""
        context = ssl.create_default_context(cafile=self._certificate)
        connection = http.client.HTTPSConnection("127.0.0.1", self._port, context=context)
        headers = {"Authorization": f"Bearer {self._token}"}
        headers["Content-Type"] = "application/apply-patch+yaml"
        with contextlib.closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.getheader("Warning", ""), reply.read().decode()

    def apply(self, thing):
        """As `kubectl apply --server-side --validate=strict`. Returns any refusal or warning."""
        kind, version, metadata = thing["kind"], thing["apiVersion"], thing["metadata"]
        path = f"/{'apis' if '/' in version else 'api'}/{version}"
        if kind not in _CLUSTER_WIDE:
            path += f"/namespaces/{metadata.get('namespace', 'default')}"
        path += f"/{kind.lower()}s/{metadata['name']}?fieldManager=test&fieldValidation=Strict"
        status, warning, text = self.call("PATCH", path, thing)
        return warning if status in (200, 201) else f"{status} {text}"


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        bound = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in bound]


@contextlib.contextmanager
def api_server(folder):
    token, (port, *etcd_ports) = secrets.token_hex(16), _free_ports(3)
    clients, peers = (f"http://127.0.0.1:{number}" for number in etcd_ports)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    certify = "req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=test"
    certify += " -addext subjectAltName=IP:127.0.0.1"
    openssl = [need_program("openssl"), *certify.split()]
    subprocess.run(openssl, cwd=folder, check=True, capture_output=True, timeout=60)
    commands = {
        "etcd": f"""--data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients}
            --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}
            --initial-cluster=default={peers}""",
        "kube-apiserver": f"""--etcd-servers={clients} --bind-address=127.0.0.1 --secure-port={port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --tls-cert-file=certificate --tls-private-key-file=key --token-auth-file=tokens
            --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24
            --service-account-issuer=test --service-account-key-file=key
            --service-account-signing-key-file=key --disable-admission-plugins=ServiceAccount""",
    }
    api, processes = Api(port, token, folder / "certificate"), []

    def is_ready():
        assert all(process.poll() is None for process in processes), (folder / "log").read_text()
        with contextlib.suppress(OSError):
            return api.call("GET", "/readyz")[0] == 200

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(folder / "log", "w"))
        for program, flags in commands.items():
            command = [need_program(program), *flags.split()]
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=folder, stderr=log)))
            stack.callback(processes[-1].kill)
        wait_for(is_ready, "the API server is ready", 120)
        yield api
