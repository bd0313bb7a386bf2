"""The table of vendors, with made-up ones that implement only what they must."""

from support.rig import select_records


def test_auto_starts_the_source_of_the_first_vendor_whose_runtime_is_loaded(rig):
    records = rig.run([rig.prefix / "tests/programs/minimal_vendor"], "--device").records
    assert {record["name"] for record in select_records(records, "Kernel")} == {"gemm"}


def test_with_no_runtime_loaded_every_vendor_is_named(rig):
    rig.serve()
    rig.start([rig.prefix / "tests/programs/minimal_vendor", "without"]).hear()
    said = rig.cli("trace", "--duration", "1ms", "--device", "-o", rig.path()).stderr
    assert "the Absent runtime (libabsent.so) or the Gone runtime (libgone.so)" in said
