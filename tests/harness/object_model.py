"""What the calls that change objects should do, as the manual tells it.

Each method of Model is the call of that name. It raises Refused where the server must refuse.
"""

import copy
import dataclasses

MIB = 1 << 20
PARTS = 2  # of every split


class Refused(Exception):
    pass


def require(condition):
    if not condition:
        raise Refused


@dataclasses.dataclass
class Controller:
    bdev: str | None  # None once a call has deleted it
    readonly: bool
    serial: str
    delay: int = 0


@dataclasses.dataclass
class Model:
    sizes: dict = dataclasses.field(default_factory=dict)  # of the null bdevs
    layers: dict = dataclasses.field(default_factory=dict)  # the base of each
    splits: dict = dataclasses.field(default_factory=dict)  # the size of a part, by base
    limits: dict = dataclasses.field(default_factory=dict)
    controllers: dict = dataclasses.field(default_factory=dict)

    def after(self, method, params):
        """Returns the model after a call, or None if the call must fail."""
        model = copy.deepcopy(self)
        try:
            getattr(model, method)(**params)
        except Refused:
            return None
        return model

    def restarted(self):
        """A socket whose bdev was deleted is not made again."""
        model = copy.deepcopy(self)
        model.controllers = {name: c for name, c in model.controllers.items() if c.bdev}
        return model

    def view(self):
        names = [*self.sizes, *self.layers, *(p for base in self.splits for p in self._parts(base))]
        return {
            "bdevs": {n: (self._size(n), self.limits.get(n, 0)) for n in names if self._size(n)},
            "sockets": {
                name: (c.bdev if self._size(c.bdev) else None, c.readonly, c.serial, c.delay)
                for name, c in self.controllers.items()
            },
            "layers": self.layers,
            "splits": self.splits,
        }

    # How bdevs stand on each other.

    def _parts(self, base):
        return [f"{base}p{index}" for index in range(PARTS)] if base in self.splits else []

    def _base(self, name):
        split = next((base for base in self.splits if name in self._parts(base)), None)
        return self.layers.get(name, split)

    def _size(self, name):
        """0 if the bdev is not there."""
        base = self._base(name)
        if base is None:
            return self.sizes.get(name, 0)
        if name in self.layers:
            return self._size(base)
        return self.splits[base] if self._fits(base) else 0

    def _fits(self, base):
        return self._size(base) >= PARTS * self.splits[base]

    def _may_come(self, name):
        return name in self.sizes or (self._base(name) and self._may_come(self._base(name)))

    def _bytes(self, name):
        return self._bytes(self.layers[name]) if name in self.layers else name

    def _users(self, name):
        served = sum(controller.bdev == name for controller in self.controllers.values())
        return served + list(self.layers.values()).count(name) + (name in self.splits)

    def _check_splits(self):
        """Nothing else writes the bytes that a split divides."""
        writers = [c.bdev for c in self.controllers.values() if c.bdev and not c.readonly]
        written = [self._bytes(name) for name in [*writers, *self.splits]]
        require(all(written.count(self._bytes(base)) == 1 for base in self.splits))

    def _check_socket(self, controller):
        require(controller.readonly or controller.bdev not in self.layers.values())
        self._check_splits()

    def _lose(self, name):
        """Layers go back to waiting, with no limits; a split that never fitted is forgotten."""
        failed = name in self.splits and self._size(name) and not self._fits(name)
        for upper in self._parts(name) + [n for n, base in self.layers.items() if base == name]:
            self._lose(upper)
        if failed:
            del self.splits[name]
        self.limits.pop(name, None)
        for controller in self.controllers.values():
            if controller.bdev == name:
                controller.bdev = None

    # The calls.

    def bdev_null_create(self, name, num_blocks, block_size):
        require(name not in self.sizes)
        self.sizes[name] = num_blocks * block_size

    def bdev_null_delete(self, name):
        require(name in self.sizes)
        self._lose(name)
        del self.sizes[name]

    def bdev_passthru_create(self, name, base_bdev_name):
        require(name not in self.layers)
        self.layers[name] = base_bdev_name
        self._check_splits()

    def bdev_passthru_delete(self, name):
        require(name in self.layers)
        self._lose(name)
        del self.layers[name]

    def bdev_error_create(self, base_name):
        self.bdev_passthru_create(f"EE_{base_name}", base_name)

    bdev_error_delete = bdev_passthru_delete

    def bdev_split_create(self, base_bdev, split_count, split_size_mb):
        require(base_bdev not in self.splits)
        self.splits[base_bdev] = split_size_mb * MIB
        require(not self._size(base_bdev) or self._fits(base_bdev))
        self._check_splits()

    def bdev_split_delete(self, base_bdev):
        require(base_bdev in self.splits)
        for part in self._parts(base_bdev):
            self._lose(part)
        del self.splits[base_bdev]

    def bdev_set_qos_limit(self, name, rw_ios_per_sec):
        require(self._may_come(name))
        self.limits[name] = rw_ios_per_sec

    def vhost_create_blk_controller(self, ctrlr, dev_name, readonly=False):
        require(ctrlr not in self.controllers and self._may_come(dev_name))
        self.controllers[ctrlr] = Controller(dev_name, readonly, serial=dev_name)
        self._check_socket(self.controllers[ctrlr])

    def vhost_delete_controller(self, ctrlr):
        require(self.controllers.pop(ctrlr, None))

    def vhost_controller_set_coalescing(self, ctrlr, delay_base_us, iops_threshold):
        require(ctrlr in self.controllers)
        self.controllers[ctrlr].delay = delay_base_us

    def _add_source(self, name, source):
        self.bdev_null_create(name, int(source.removeprefix("null:").removesuffix("M")), MIB)

    def ferrule_disk_add(self, disk):
        name, source = disk.split("=")
        self._add_source(name, source)
        self.vhost_create_blk_controller(name, name)

    def ferrule_disk_remove(self, name):
        controller = self.controllers.pop(name, None)
        if not controller or (controller.bdev == name and name in self.sizes):
            require(not self._users(name))
            self.bdev_null_delete(name)

    def ferrule_disk_replace(self, name, source):
        require(name in self.controllers)
        controller = self.controllers[name]
        old, new = controller.bdev, name
        limit = self.limits.get(old)
        if old in self.sizes and self._users(old) == 1:
            self.bdev_null_delete(old)
            new = old
        self._add_source(new, source)
        controller.bdev = new
        if limit is not None:
            self.limits[new] = limit
        self._check_socket(controller)
