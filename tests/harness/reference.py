"""Writes docs/rpc.md from the server's table of methods. Run: python3 -m harness.reference"""

import tempfile

from harness.server import ROOT, Server

PAGE = ROOT / "docs" / "rpc.md"
HEAD = """\
# RPC methods

[Configuration](configuration.md#rpc) describes the socket and its errors. Required parameters are
**bold**. *Ignored* ones have no effect. *Refused* ones ask for what Ferrule lacks, and must be 0 or
false. A *saved* method lasts in `save_config` and in the [state file](operations.md#state-file).
A method that creates bdevs returns their names, and one with nothing to tell returns `true`.

This page is made from the program's own table: `cd tests && python3 -m harness.reference`.
"""


def text(words):
    return words.replace("<", "&lt;").replace("|", "\\|")


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def section(method):
    notes = [text(method["help"])]
    notes += ["Saved."] * method["saved"]
    notes += [f"Old name: `{method['alias']}`."] * bool(method["alias"])
    lines = [f"## `{method['name']}`", "", " ".join(notes), ""]
    rows = []
    for param in method["params"]:
        name = f"**`{param['name']}`**" if param["use"] == "required" else f"`{param['name']}`"
        kind = listed(param["choices"]) if "choices" in param else param["type"]
        if param["use"] in ("required", "optional"):
            rows.append(f"| {name} | {kind} | {text(param['help'])} |")
    if rows:
        lines += ["| Parameter | Value | Meaning |", "|---|---|---|", *rows, ""]
    for use in ("ignored", "refused"):
        if names := [param["name"] for param in method["params"] if param["use"] == use]:
            lines += [f"{use.title()}: {listed(names)}.", ""]
    return "\n".join(lines)


def render(server):
    methods = sorted(server.rpc("rpc_describe_methods"), key=lambda method: method["name"])
    idle = [method["name"] for method in methods if method["help"].startswith("Tunes SPDK")]
    sections = [section(method) for method in methods if method["name"] not in idle]
    tail = f"## Accepted and ignored\n\nThese tune SPDK, and take any parameters: {listed(idle)}.\n"
    return "\n".join([HEAD, *sections, tail])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Server(directory) as running:
        PAGE.write_text(render(running))
