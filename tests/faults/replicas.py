"""Three hosts in network namespaces, each with a member of etcd and a replica.

Clients reach the replicas over a front network. All else goes over a back network, which a
partition cuts. Both etcd and the replicas use TLS and credentials.
"""

import base64
import functools
import ssl
from pathlib import Path

from conftest import BINARY, Daemon, MakeDaemon, eventually, shell
from history import Api, Json

HOSTS = [1, 2, 3]
NETWORKS = {"front": "10.1.0", "back": "10.2.0"}


def encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


@functools.cache
def lay_out_network() -> None:
    """Makes the hosts, once for all tests."""
    for network, prefix in NETWORKS.items():
        shell(f"""
            ip link add {network} type bridge
            ip address add {prefix}.254/24 dev {network}
            ip link set {network} up""")
    for host in HOSTS:
        shell(f"ip netns add host{host} && ip -n host{host} link set lo up")
        for network, prefix in NETWORKS.items():
            shell(f"""
                ip link add {network}{host} type veth peer name {network} netns host{host}
                ip link set {network}{host} master {network} up
                ip -n host{host} address add {prefix}.{host}/24 dev {network}
                ip -n host{host} link set {network} up""")


def make_certificates(folder: Path) -> None:
    """etcd's gateway refuses a client's certificate that has a common name, so none has one."""
    addresses = ",".join(f"IP:{prefix}.{host}" for prefix in NETWORKS.values() for host in HOSTS)
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    shell(
        f"""
        {new} -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
        {new} -subj /O=hosts -keyout host.key -out host.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName={addresses} -addext basicConstraints=CA:FALSE
        echo secret >password""",
        cwd=folder,
    )


class Cluster:
    def __init__(self, daemon: MakeDaemon, folder: Path) -> None:
        make_certificates(folder)
        ca = folder / "ca.pem"
        cert = folder / "host.pem"
        key = folder / "host.key"
        self.tls = ssl.create_default_context(cafile=ca)
        self.tls.load_cert_chain(cert, key)
        self.token = shell(f"{BINARY} token root --role admin --file {folder}/tokens").strip()
        peers = ",".join(f"{host}=http://10.2.0.{host}:2380" for host in HOSTS)
        members = ",".join(f"10.2.0.{host}:2379" for host in HOSTS)
        self.store = f"""--store etcd://{members}/gpus --etcd-ca {ca} --etcd-cert {cert}
            --etcd-key {key} --etcd-user tightknit --etcd-password-file {folder}/password""".split()
        self.members: dict[int, Daemon] = {}
        self.replicas: dict[int, Daemon] = {}
        for host in HOSTS:
            inside = f"ip netns exec host{host}"
            back = f"10.2.0.{host}"
            member = f"""{inside} etcd --name {host} --data-dir {folder}/etcd{host}
                --initial-cluster {peers} --listen-peer-urls http://{back}:2380
                --initial-advertise-peer-urls http://{back}:2380
                --listen-client-urls https://{back}:2379 --advertise-client-urls https://{back}:2379
                --cert-file {cert} --key-file {key} --trusted-ca-file {ca} --client-cert-auth
                --pre-vote --bcrypt-cost 4"""
            replica = f"""{inside} {BINARY} serve --listen 0.0.0.0:7450 --tokens {folder}/tokens
                --peer-url https://{back}:7450 --tls-cert {cert} --tls-key {key} --client-ca {ca}"""
            self.members[host] = daemon(f"etcd{host}", *member.split()).start()
            self.replicas[host] = daemon(
                f"replica{host}", *replica.split(), *self.store, "--etcd-compact-seconds", 2
            )
        self.environment = {
            "TIGHTKNIT_URL": ",".join(self.urls()),
            "TIGHTKNIT_TOKEN": self.token,
            "TIGHTKNIT_CA_FILE": str(ca),
            "TIGHTKNIT_CERT_FILE": str(cert),
            "TIGHTKNIT_KEY_FILE": str(key),
        }
        self.turn_on_authentication()
        for each in self.replicas.values():
            each.start()

    def turn_on_authentication(self) -> None:
        """Gives the replicas' user the store's prefix, and no other keys."""
        keys = {"permType": "READWRITE", "key": encoded("/gpus/"), "range_end": encoded("/gpus0")}
        calls: list[tuple[str, Json]]
        calls = [("role/add", {"name": name}) for name in ["root", "tightknit"]]
        calls += [("role/grant", {"name": "tightknit", "perm": keys})]
        for name in ["root", "tightknit"]:
            calls += [("user/add", {"name": name, "password": "secret"})]
            calls += [("user/grant", {"user": name, "role": name})]
        for path, body in [*calls, ("enable", {})]:
            status, reply = self.etcd().call("POST", f"/v3/auth/{path}", body)
            assert status == 200, reply

    def etcd(self, hosts: list[int] = HOSTS, as_root: bool = False) -> Api:
        api = Api([f"https://10.2.0.{host}:2379" for host in hosts], tls=self.tls)
        if as_root:
            login = {"name": "root", "password": "secret"}
            _, reply = api.call("POST", "/v3/auth/authenticate", login)
            api.headers["Authorization"] = reply["token"]
        return api

    def urls(self, first: int = 1) -> list[str]:
        return [f"https://10.1.0.{host}:7450" for host in HOSTS[first - 1 :] + HOSTS[: first - 1]]

    def api(self, first: int = 1, timeout: float = 60.0) -> Api:
        return Api(self.urls(first), timeout, self.token, self.tls)

    def leader(self) -> int:
        """The host of the leading replica, once all replicas are ready."""

        def find() -> int | None:
            roles = [self.api(host, 1).attempt("GET", "/readyz")[1] for host in HOSTS]
            if roles.count("leader\n") == 1 and roles.count("follower\n") == 2:
                return HOSTS[roles.index("leader\n")]
            return None

        return eventually(find)

    def etcd_leader(self) -> int:
        def leads(host: int) -> bool:
            status = self.etcd([host], as_root=True).call("POST", "/v3/maintenance/status", {})[1]
            return bool(status.get("leader") == status["header"]["member_id"])

        return eventually(lambda: next(filter(leads, HOSTS), None))
