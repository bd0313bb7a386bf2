"""Finds and decodes the real Ascend captures."""

import json
from collections import Counter

from support.needs import capture

CAPTURES = ["310b-addcmul", "910b-div-nodeinfo", "910b-pypto-ffts", "910b-torch-relu"]
DEVICE_KINDS = {"API", "Kernel", "DeviceTask", "DeviceBlock", "Marker", "Gap"}


def prof(name):
    return next(capture(name).glob("PROF_*"))


def decode(rig, folder):
    path = rig.path()
    said = rig.cli("decode", folder, "-o", path).stderr
    return rig.records(path), said


def as_set(records):
    return Counter(json.dumps(r) for r in records if r["kind"] in DEVICE_KINDS)
