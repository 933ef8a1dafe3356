"""A disk is a bdev with its controller and its exports. These are the calls behind one."""

import os
import re
from collections.abc import Iterator

from ferrule_ctl import rates, text
from ferrule_ctl.rpc import Client, Failure, Json, UnknownMethod

PINNING_TRANSPORTS = {"PCIe", "RDMA"}
FIELD = re.compile(r"(?:[^,]|,,)+")  # two commas in a row stand for one
# The options of a source that are not its storage's, and those that only a new volume takes.
DISK_OPTION = re.compile(r"ro|serial|copy|512e|poll|no-socket|socket-.*|luks-.*")
NEW_VOLUME_OPTIONS = ("size", "reserve", "block-size")
NOT_A_PATH = re.compile(r"ram:|null:|[a-z+]+://", re.IGNORECASE)
# A PCI address, or a target as nvme-cli or SPDK prints it. The server takes these apart.
PASTED = re.compile(
    r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$|(?![^/ \n]*/)("
    r"\s*((sudo )?nvme connect |-[-a-z]+[ =].* -|nvme-subsys[0-9]+ - |Discovery Log |"
    r'(nqn|transport)=)|(.*[\s"])?(trtype|adrfam|traddr|trsvcid|subnqn)"?[:=])',
    re.IGNORECASE | re.DOTALL,
)
CEPH_OPTION = re.compile(r"( *(?:conf|keyring)=)(.+)", re.IGNORECASE | re.DOTALL)
IMAGE = re.compile(r"(qcow2:)(.*)", re.IGNORECASE | re.DOTALL)
BASE_OPTION = re.compile(r"( *base=)(?!bdev:)(.+)", re.IGNORECASE | re.DOTALL)
KEY_OPTION = re.compile(
    r"( *(?:dhchap[-_](?:ctrlr[-_])?key|psk|luks[-_]key)=)(?!DHHC-|NVMeTLSkey-)(.+)",
    re.IGNORECASE | re.DOTALL,
)


def option_name(option: str) -> str:
    return option.partition("=")[0].strip().lower().replace("_", "-")


def is_pasted(address: str) -> bool:
    return bool(PASTED.match(address)) and not os.path.exists(address)


def resolve_source(source: str) -> str:
    """Makes the paths in SOURCE[,OPTION...] absolute, for a server that runs elsewhere."""

    def absolute(path: str) -> str:
        # Neither links nor ".." are resolved: /dev/disk/by-id/ names must stay as they are.
        return os.path.join(os.getcwd().replace(",", ",,"), path.removeprefix("./"))

    def resolve_address(address: str) -> str:
        if image := IMAGE.fullmatch(address):
            return image[1] + absolute(image[2])
        return address if NOT_A_PATH.match(address) else absolute(address)

    def resolve_field(field: re.Match[str]) -> str:
        if field.start() == 0:
            return field[0] if is_pasted(field[0]) else resolve_address(field[0])
        if base := BASE_OPTION.fullmatch(field[0]):
            return base[1] + resolve_address(base[2])
        key = KEY_OPTION.fullmatch(field[0]) or CEPH_OPTION.fullmatch(field[0])
        return key[1] + absolute(key[2]) if key else field[0]

    return FIELD.sub(resolve_field, source)


def resolve(specification: str) -> str:
    """Likewise for NAME=SOURCE[,OPTION...]."""
    name, equals, source = specification.partition("=")
    return name + equals + resolve_source(source)


def uri(trid: Json) -> str:
    if trid["trtype"] == "PCIe":
        return f"pcie://{trid['traddr']}"
    host = f"[{trid['traddr']}]" if ":" in trid["traddr"] else trid["traddr"]
    return f"nvme+{trid['trtype'].lower()}://{host}:{trid['trsvcid']}/{trid['subnqn']}"


def _stack(bdevs: dict[str, Json], name: str | None) -> Iterator[tuple[str, Json]]:
    """The module and the details of a bdev, and of each one under it."""
    while name in bdevs:
        drivers: Json = bdevs[name]["driver_specific"]
        module = "nvme" if "nvme" in drivers else next(iter(drivers), "")
        details = drivers if module == "nvme" else drivers.get(module, {})
        yield module, details | {"name": name}
        bases = (details.get(key) for key in ("base_bdev", "base_bdev_name", "base_name"))
        name = next(filter(None, bases), None)


def _layer_text(module: str, details: Json) -> str:
    return f"pool://{details['pool']}/{details['volume']}" if module == "lvol" else module


def layers(bdevs: dict[str, Json], name: str | None) -> list[Json]:
    """A bdev and each one under it, with their limits."""

    def layer(module: str, details: Json) -> Json:
        bdev = bdevs[details["name"]]
        paths = [uri(path["trid"]) for path in details.get("nvme", ())]
        source = details.get("filename") or details.get("source") or " ".join(paths) or None
        return {
            "bdev": details["name"],
            "module": module,
            "source": _layer_text(module, details) if module == "lvol" else source,
            "paths": paths,
            "size": bdev["num_blocks"] * bdev["block_size"],
            "limits": rates.read(bdev),
            "group": rates.read_group(bdev),
            "burst_seconds_left": bdev.get("rate_limits", {}).get("burst_seconds_left"),
        }

    return [layer(*one) for one in _stack(bdevs, name)]


def describe(controller: Json, bdevs: dict[str, Json]) -> Json:
    block = controller["backend_specific"]["block"]
    disk = {
        "name": controller["ctrlr"],
        "state": "connected" if controller["sessions"] else "listening",
        "socket": controller["socket"],
        "bdev": block["bdev"],
        "serial": block["serial"],
        "read_only": block["readonly"],
        "size": None,
        "block_size": None,
        "source": None,
        "storage_state": None,
        "cause": None,
        "health": None,
        "remedy": None,
        "free_space": None,
        "limits": {},
        "group": None,
        "poll_mode": controller.get("poll_mode"),
    }
    may_pin = True  # the safe guess for storage that is still to come
    if bdev := bdevs.get(block["bdev"]):
        *layers, (module, bottom) = _stack(bdevs, bdev["name"])
        trids = [path["trid"] for path in bottom.get("nvme", ())]
        source = bottom.get("filename") or " ".join(map(uri, trids))
        source = f"qcow2:{source}" if module == "qcow2" else source or bottom.get("source")
        source = source or {"malloc": "ram"}.get(module, module)
        disk["source"] = " on ".join([*(_layer_text(*layer) for layer in layers), source])
        disk["size"] = bdev["num_blocks"] * bdev["block_size"]
        disk["block_size"] = bdev["block_size"]
        disk["read_only"] |= not bdev["supported_io_types"]["write"]
        disk["limits"], disk["group"] = rates.read(bdev), rates.read_group(bdev)
        if trids or module != "nvme":
            may_pin = any(trid["trtype"] in PINNING_TRANSPORTS for trid in trids)
    else:
        disk["state"] = "no-storage"
    return disk | {"pins_guest_memory": may_pin and not block["copy"]}


def list_if_known(client: Client, method: str, **params: object) -> list[Json]:
    try:
        return list(client.call(method, **params))
    except UnknownMethod:  # the package has been upgraded, and the server not yet restarted
        return []


def health(client: Client, check: bool = False) -> dict[str, Json]:
    """By the name of each bdev."""
    return {one["name"]: one for one in list_if_known(client, "ferrule_get_health", check=check)}


def _without_socket(storage: Json, bdevs: dict[str, Json]) -> Json:
    """A disk that was added with none, or whose socket has failed."""
    socket = storage.get("socket")
    bdev = storage["bdev"] if storage["bdev"] in bdevs and not socket else None
    block = {"bdev": bdev, "serial": None, "readonly": bool(storage.get("readonly"))}
    controller = {"ctrlr": storage["name"], "socket": socket, "sessions": []}
    disk = describe(
        controller | {"backend_specific": {"block": block | {"copy": not socket}}}, bdevs
    )
    return disk | {"state": "no-socket"} if socket or bdev else disk


def fetch(client: Client, names: list[str] | None = None) -> list[Json]:
    """These disks, or all."""
    bdevs = {bdev["name"]: bdev for bdev in client.call("bdev_get_bdevs")}
    controllers = client.call("vhost_get_controllers")
    disks: dict[str, Json] = {
        one["ctrlr"]: describe(one, bdevs) | {"exports": []} for one in controllers
    }
    storages = list_if_known(client, "ferrule_get_disks")
    exports = list_if_known(client, "ferrule_get_exports")
    for export in exports:
        if all(export["bdev"] != one["bdev"] for one in storages):
            name = export["bdev"] + " (bdev)" * (export["bdev"] in disks)
            storages.append(export | {"name": name, "readonly": False})
    for storage in storages:
        disk = disks.setdefault(storage["name"], _without_socket(storage, bdevs))
        disk["storage_state"], disk["cause"] = storage["state"], storage["cause"]
        disk["source"] = disk["source"] or storage["source"]
        disk["exports"] = [export for export in exports if export["bdev"] == storage["bdev"]]
        if disk["exports"] and disk["bdev"] and not disk["socket"]:
            disk["state"] = "exported"
    reports = health(client)
    for disk in disks.values():
        if report := reports.get(disk["bdev"]):
            disk["health"], disk["remedy"] = report["state"], report["remedy"]
            disk["cause"] = disk["cause"] or report["cause"]
            disk["free_space"] = report.get("space", {}).get("free")
    for name in names or ():
        if name not in disks:
            raise Failure(f"there is no disk named {name}; `ferrulectl list` shows them")
    return [disks[name] for name in dict.fromkeys(names or sorted(disks))]


def fetch_for_guest(client: Client, names: list[str]) -> list[Json]:
    chosen = fetch(client, names)
    for disk in chosen:
        if not disk["socket"]:
            raise Failure(f"disk {disk['name']} has no vhost socket; add it without ,no-socket")
    return chosen


def bdev_of(client: Client, name: str) -> str:
    [disk] = fetch(client, [name])
    if not disk["bdev"]:
        cause = disk["cause"] or "`ferrulectl doctor` says why"
        raise Failure(f"disk {name}: its storage is missing; {cause}")
    return str(disk["bdev"])


def bdevs_under(client: Client, name: str) -> list[str]:
    """The names of a disk's bdev, and of each one under it."""
    bdevs = {bdev["name"]: bdev for bdev in client.call("bdev_get_bdevs")}
    return [details["name"] for _, details in _stack(bdevs, bdev_of(client, name))]


def storage_format(client: Client, name: str) -> tuple[int, bool]:
    """The block size of what is stored for a bdev, and whether that is encrypted."""
    bdevs = {bdev["name"]: bdev for bdev in client.call("bdev_get_bdevs")}
    bases = [it["base_bdev_name"] for kind, it in _stack(bdevs, name) if kind in ("luks", "crypto")]
    return bdevs[bases[-1] if bases else name]["block_size"], bool(bases)


def _trouble(disk: Json) -> str | None:
    if disk["storage_state"] not in ("up", None):
        return f"{disk['name']}: {disk['storage_state']}: {disk['cause'] or 'it is slow'}"
    if disk["health"] not in ("ok", None):
        return f"{disk['name']}: {disk['health']}: {disk['cause']}; {disk['remedy']}"
    return None


def _exports_table(disks: list[Json]) -> list[str]:
    rows = [
        [disk["name"], "ro" if one["readonly"] else "rw", one["state"], one["clients"], url]
        for disk in disks
        for one in disk["exports"]
        for url in one["urls"] or [None]
    ]
    return ["", text.table(["EXPORT OF", "MODE", "STATE", ">CLIENTS", "URL"], rows)] if rows else []


def _export_troubles(disk: Json) -> Iterator[str]:
    for export in disk["exports"]:
        if export["cause"] not in (None, disk["cause"]):
            yield f"{disk['name']}: {' '.join(export['urls'])}: {export['cause']}"


def render(disks: list[Json], with_free_space: bool = False) -> str:
    def row(disk: Json) -> list[object]:
        return [
            disk["name"],
            text.size(disk["size"]),
            "ro" if disk["read_only"] else "rw",
            disk["state"],
            rates.render_with_group(disk),
            disk["socket"],
            disk["source"],
            *[text.size(disk["free_space"])] * with_free_space,
        ]

    heads = [
        "NAME",
        ">SIZE",
        "MODE",
        "STATE",
        "LIMITS",
        "SOCKET",
        "SOURCE",
        *[">FREE"] * with_free_space,
    ]
    troubles = [text.printable(line) for disk in disks if (line := _trouble(disk))]
    troubles += [text.printable(line) for disk in disks for line in _export_troubles(disk)]
    tables = [text.table(heads, map(row, disks)), *_exports_table(disks)]
    return "\n".join([*tables, *[""] * bool(troubles), *troubles])


def paths(client: Client) -> list[Json]:
    """Each path of each NVMe controller."""
    return [
        {"controller": controller["name"], **path}
        for controller in client.call("bdev_nvme_get_controllers")
        for path in controller["ctrlrs"]
    ]
