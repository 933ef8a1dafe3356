"""An RDMA network inside one guest: three Soft-RoCE devices on a bridge, which acts as a switch."""

from lab.guest import Guest

MODULES = ("loop", "veth", "bridge", "crc32_generic", "rdma_rxe", "rdma_ucm", "nvmet-rdma")
TARGET = "192.0.2.1"
HOSTS = {"host0": "192.0.2.10", "host1": "192.0.2.11"}

# Soft-RoCE knows one network namespace only, and there the kernel would deliver between its own
# addresses without a link. So what the guest sends is routed by a table ahead of the local one.
_TABLE = "table 100"


class Network:
    """The guest has loaded MODULES. The RDMA device on link host0 is rxe_host0, and so on."""

    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        addresses = {"target0": TARGET, **HOSTS}
        guest.run(
            "cd /proc/sys/net\n"
            "echo 1 >ipv4/conf/all/accept_local; echo 1 >ipv4/conf/all/arp_ignore\n"
            "echo 1 >ipv6/conf/default/disable_ipv6"
        )
        lines = ["link add switch up type bridge"]
        for name, address in addresses.items():
            lines += [
                f"link add {name} mtu 9000 type veth peer name to_{name} mtu 9000",
                f"link set to_{name} master switch up",
                f"address add {address}/32 dev {name}",
                f"link set {name} up",
            ]
        self._batch(
            "ip",
            *lines,
            *(f"route add {host} dev target0 {_TABLE}" for host in HOSTS.values()),
            # For a connection that is bound to one link.
            *(f"route append {TARGET} dev {name} metric 1 {_TABLE}" for name in HOSTS),
            f"rule add priority 1 iif lo {_TABLE}",
            f"rule add priority 1 oif target0 {_TABLE}",  # for the connection manager's check
            "rule add priority 2 table local",
            "rule delete priority 0",
        )
        self.route_through("host0")
        self._batch("rdma", *(f"link add rxe_{name} type rxe netdev {name}" for name in addresses))

    def _batch(self, program: str, *lines: str) -> None:
        self._guest.run("\n".join([f"{program} -b - <<END", *lines, "END"]))

    def route_through(self, name: str) -> None:
        """New connections to the target leave by this link."""
        self._batch("ip", f"route replace {TARGET} dev {name} src {HOSTS[name]} {_TABLE}")

    def cut(self, name: str = "target0") -> None:
        """At the switch: Soft-RoCE does not recover from having had no route."""
        self._batch("ip", f"link set to_{name} down")

    def restore(self, name: str = "target0") -> None:
        self._batch("ip", f"link set to_{name} up")
