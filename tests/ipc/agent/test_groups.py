"""A group is declared once, and is in every trace after that."""

import json

from support.rig import script, select_records, until


def groups(records):
    return [(r["commName"], r["ranks"], r.get("description")) for r in records if "ranks" in r]


def test_groups_and_peers_are_recorded_as_given(rig):
    source = """
        assert rankscope.group("tp", [6, 4, 0, 1, 2, 9], "mesh_tp")
        assert rankscope.group("tp", (6, 4, 0, 1, 2, 9), "mesh_tp")
        assert rankscope.group("dp", range(3, 800_000, 8))
        assert rankscope.group("tp", [4])
        assert not rankscope.group("empty", [])
        for name, peer in [("send", 0), ("all_reduce", None), ("recv", 99_999)]:
            with rankscope.collective(name, comm_name="dp", peer=peer): pass
        try: rankscope.group("negative", [-1])
        except ValueError as error: say(str(error))
    """
    result = rig.run(script(source))
    assert "a rank must be from 0" in json.loads(result.stdout)
    assert groups(result.records) == [
        ("tp", [6, 4, 0, 1, 2, 9], "mesh_tp"),
        ("dp", list(range(3, 800_000, 8)), None),
        ("tp", [4], None),
    ]
    calls = select_records(result.records, "Communication")
    assert [call.get("peer") for call in calls] == [0, None, 99_999]
    assert not select_records(result.records, "Gap")


def test_every_trace_has_the_groups_after_eviction_and_a_restart(rig):
    source = """
        rankscope.group("world", range(100_000), "declared with no monitor")
        say()
        hear()
        for n in range(20_000):
            rankscope.mark(f"{n} " * 20)
            assert n % 1000 or rankscope.flush(10)
        with rankscope.collective("recv", comm_name="world", peer=0):
            say()
            while True:
                time.sleep(0.01)
                rankscope.step()
    """
    expected = [("world", list(range(100_000)), "declared with no monitor")]
    trainer = rig.trainer(source)
    trainer.hear()
    monitor = rig.serve("--store-size", "1MiB")
    until(rig.ps)
    rig.trace("--steps", "1", "--timeout", "50ms")  # a window that never begins must still end
    until(lambda: groups(rig.trace("--last", "1m")))
    trainer.tell()
    trainer.hear()
    past = rig.trace("--last", "1m")
    assert select_records(past, "Gap", source="store")
    assert groups(past) == expected
    assert [r["peer"] for r in select_records(past, "Communication", unfinished=True)] == [0]
    assert groups(rig.trace("--duration", "20ms")) == expected
    assert groups(rig.trace("--last", "1m", "--kinds", "Marker")) == []

    monitor.kill()
    monitor.wait()
    rig.serve()
    until(lambda: [t for t in rig.ps() if t["step"]])
    records = rig.trace("--steps", "2")
    assert groups(records) == expected
    [group] = select_records(records, "Group")
    first_step = select_records(records, "Marker", domain="step")[0]
    assert group["startNs"] == group["endNs"] == first_step["startNs"]


def test_a_workers_groups_count_only_once_it_is_a_trainer(rig):
    source = """
        rankscope.register(rank=0)
        rankscope.group("0", [0, 1])
        if not os.fork():
            rankscope.group("0", [1])
            assert rankscope.flush(10) and rankscope.register(rank=1, timeout=10)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    found = select_records(rig.run(script(source)).records, "Group")
    assert sorted((r["rank"], r["ranks"]) for r in found) == [(0, [0, 1]), (1, [1])]


def test_groups_beyond_the_limits_are_counted_as_lost(rig):
    source = """
        import random
        scattered = random.Random(1).sample(range(100_000), 50_000)
        results = [rankscope.group("scattered", scattered)]
        results += [rankscope.group(str(n), [n]) for n in range(4098)]
        say(results.count(False))
    """
    result = rig.run(script(source))
    assert json.loads(result.stdout) == 3
    assert groups(result.records) == [(str(n), [n], None) for n in range(4096)]
    assert sum(gap["lost"] for gap in select_records(result.records, "Gap", source="agent")) == 3
