"""Lists, a line each, the facts that programs and stored files depend on.

PYTHONPATH=tests build/venv/bin/python -m support.interface > tests/released/interface.txt
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from support.needs import ROOT

# Besides those that start with their size, these may grow: callers only get a pointer to one.
OURS_TO_ALLOCATE = {
    f"rankscope_{name}"
    for name in (
        "activity",
        "analysis",
        "double_report",
        "feature",
        "interval",
        "page",
        "shard",
        "trainer",
        "trainer_status",
    )
}
SIGNATURES = """
import inspect, rankscope, rankscope.client
def walk(path, thing):
    print("python", path)
    if inspect.isfunction(thing):
        for at, p in enumerate(inspect.signature(thing).parameters.values()):
            if p.name == "self": continue
            print("python", path, "takes", p.name)
            if p.kind is p.POSITIONAL_OR_KEYWORD: print("python", path, "takes", p.name, "at", at)
            if p.default is not p.empty: print("python", path, "does without", p.name)
    elif inspect.ismodule(thing) or inspect.isclass(thing):
        for name in getattr(thing, "__all__", vars(thing)):
            member = getattr(thing, name, None)
            home = getattr(member, "__module__", None) or getattr(member, "__name__", "rankscope")
            is_public = name in ("__init__", "__enter__") or not name.startswith("_")
            is_imported = inspect.ismodule(thing) and not hasattr(thing, "__all__") and (
                getattr(member, "__module__", None) != thing.__name__)
            if is_public and not is_imported and home.startswith("rankscope"):
                walk(f"{path}.{name}", member)
for module in rankscope, rankscope.client: walk(module.__name__, module)
"""


def output(*argv, **options):
    return subprocess.check_output([str(word) for word in argv], text=True, **options)


def printers(node):
    """Pairs of a line with one %lld, and the C expression that fills it."""
    name, members = node.get("name", ""), node.get("inner", [])
    if node["kind"] == "EnumDecl":
        for member in members:
            if member.get("name", "").startswith(("RANKSCOPE_", "RING_")):
                yield f"enum {member['name']} = %lld", member["name"]
    elif not name.startswith(("rankscope_", "ring", "kept_")):
        return
    elif node["kind"] == "RecordDecl" and members:
        fields = [m for m in members if m["kind"] == "FieldDecl" and "name" in m]
        for field in fields:
            place = f"offsetof(struct {name}, {field['name']})"
            if not field["name"].startswith(("reserved", "unused", "spare")):
                yield f"struct {name} at %lld: {field['name']}, {field['type']['qualType']}", place
        if fields[0]["name"] != "size" and name not in OURS_TO_ALLOCATE:
            yield f"struct {name} takes %lld bytes", f"sizeof(struct {name})"
    elif name.startswith("rankscope_") and "type" in node:
        yield f"declared {name}: {node['type']['qualType']}%.0lld", "0"


def c_facts(prefix, folder):
    """The public headers, and the ring that agents of earlier releases write."""
    headers = [*sorted(prefix.glob("include/rankscope/*.h")), ROOT / "ipc/ring/ring.h"]
    source = "#include <stdio.h>\n" + "".join(f'#include "{path}"\n' for path in headers)
    clang = ["clang", "-D_GNU_SOURCE", f"-I{prefix}/include", f"-I{ROOT}", "-w", "-xc", "-"]
    tree = json.loads(output(*clang, "-fsyntax-only", "-Xclang", "-ast-dump=json", input=source))
    pairs = [pair for node in tree["inner"] for pair in printers(node)]
    calls = "".join(f'printf("{line}\\n", (long long){value});' for line, value in pairs)
    output(*clang, "-o", folder / "facts", input=f"{source}int main(void) {{ {calls} }}")
    yield from output(folder / "facts").splitlines()
    for library in prefix.glob("lib/librankscope-*.so.[0-9]"):
        for line in output("nm", "-D", "--defined-only", library).splitlines():
            if re.search(r" (rankscope_|Msprof|prof)", line):
                yield f"{library.name} exports {line.split()[-1].replace('@@', '@')}"


def message_facts(scope, messages, enums):
    for enum in enums:
        yield from (f"proto {scope}.{enum.name} {v.number}: {v.name}" for v in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        for field in message.field:
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)[5:].lower()
            many = "repeated " * (field.label == field.LABEL_REPEATED)
            yield f"proto {name} {field.number}: {many}{kind.split('.')[-1]} {field.name}"
        yield from message_facts(name, message.nested_type, message.enum_type)


def protobuf_facts(folder):
    output("protoc", f"-I{ROOT}/proto", "-o", folder / "set", *ROOT.glob("proto/*.proto"))
    for file in FileDescriptorSet.FromString((folder / "set").read_bytes()).file:
        yield from message_facts(file.package, file.message_type, file.enum_type)


def command_facts(command):
    for name in re.findall(r"^  ([a-z]+)  ", output(command, "--help"), re.M):
        for flags in re.findall(
            r"^  (-\w, |    )(--[\w-]+)", output(command, name, "--help"), re.M
        ):
            yield from (f"command {name} {flag.strip(', ')}" for flag in flags if flag.strip())


def facts(prefix, python_path):
    with tempfile.TemporaryDirectory() as name:
        found = {*c_facts(prefix, Path(name)), *protobuf_facts(Path(name))}
    python = output(sys.executable, "-Bc", SIGNATURES, env={"PYTHONPATH": str(python_path)})
    return found | {*command_facts(prefix / "bin/rankscope"), *python.splitlines()}


if __name__ == "__main__":
    print(*sorted(facts(ROOT / "build", ROOT / "build/python")), sep="\n")
